"""A call does the same work on the disk, however many checkpoints a run has."""

from collections import Counter

import pytest

from mmweights import CheckpointError, CheckpointWarning
from mmweights.store import listing
from mmweights.store.checkpoint import RECENT, best_first, directory_name
from tests.store.calls import intercepted
from tests.store.scenarios import get, put
from tests.support import flip, steps_in

pytestmark = [pytest.mark.usefixtures("quick"), pytest.mark.once]


def grow(run, count, **options):
    for step in range(1, count + 1):
        put(run, step, keep=None, **options)


def test_the_calls_are_the_same_for_40_checkpoints_as_for_160(tmp_path):
    def calls(count):
        made = Counter()
        grow(run := tmp_path / str(count), count, metric=1)
        put(run, count + 1, keep=count)  # This one reads every header, to find the best.
        with intercepted(lambda name, site, real, *args: made.update([name]) or real(*args)):
            put(run, count + 2, keep=count, metric=2)
            put(run, count + 3, keep=None)
            assert (get(run)[0], get(run, step=9)[0]) == (count + 3, 9)
        return made

    assert calls(40) == calls(160)


def test_the_older_checkpoints_of_a_long_run_still_count(run):
    put(run, 0, metric=1)
    grow(run, count := RECENT + 3)
    with pytest.raises(CheckpointError, match="mode='min'"):
        put(run, 99, metric=1, mode="max")
    assert get(run, step="best")[0] == 0
    for step in range(2, count + 1):
        flip(run / directory_name(step) / "manifest.msgpack", 200)
    with pytest.warns(CheckpointWarning, match="damaged"):
        assert get(run)[0] == 1


def test_what_another_process_did_to_the_older_ones_is_noticed(run):
    grow(run, count := RECENT + 3, metric=5)
    assert len((history := listing.History()).scan(run)) == count
    put(run, 2, metric=1, overwrite=True)
    for step in range(3, count + 1):
        put(run, step, keep=None)
    assert best_first(history.scan(run))[0].step == 2
    assert steps_in(run) == [*range(1, count + 1)]
