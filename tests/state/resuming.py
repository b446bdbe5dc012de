"""Compare a resumed run with one that never stopped."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from mmweights import CheckpointError, load_flat, save_flat
from tests.support import frozen, state_of


def assert_exact(run, build, step, before=3, after=3, warm=0, **saving):
    """`build(seed)` gives a model, an optimizer and a dict for `extra`; `step` takes the three."""

    def carry_on(model, opt, extra):
        results = [frozen(step(model, opt, extra)) for _ in range(after)]
        things = [model, opt, *extra.values()]
        return results, state_of(*(t for t in things if hasattr(t, "state_dict")))

    model, opt, extra = first = build(0)
    for _ in range(before):
        step(*first)
    save_flat(model, opt, run, step=before, extra=extra, **saving)
    expected = carry_on(*first)

    model, opt, extra = second = build(1)
    for _ in range(warm):
        step(*second)
    loaded = load_flat(model, opt, run, extra=extra)
    assert (loaded.step, loaded.missing, loaded.unexpected) == (before, [], [])
    assert held_from(run) == []
    assert carry_on(*second) == expected
    return second


def held_from(run, process="self"):
    """A process's mappings and descriptors of a run's files."""
    files = map(os.path.realpath, Path(f"/proc/{process}/fd").glob("*"))
    return mapped_from(run, process) + [file for file in files if str(run) in file]


def mapped_from(run, process="self"):
    maps = Path(f"/proc/{process}/maps")
    lines = maps.read_text().splitlines() if maps.exists() else []
    return [line for line in lines if str(run) in line]


@contextmanager
def refused(match, *things):
    before = state_of(*things)
    with pytest.raises(CheckpointError, match=match) as caught:
        yield
    assert "nothing was changed" in str(caught.value)
    assert state_of(*things) == before
