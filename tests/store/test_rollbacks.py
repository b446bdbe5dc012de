"""What was rolled back stays so, wherever a copy of it turns up."""

import shutil
import time

import pytest

from mmweights import checkpoints
from mmweights.cli.main import main
from mmweights.store import rollbacks
from mmweights.store.checkpoint import RECENT
from tests.store.scenarios import get, put

pytestmark = pytest.mark.usefixtures("quick")


def steps(run):
    return [checkpoint.step for checkpoint in checkpoints(run)]


def go_back(run, step, how):
    if how == "prune":
        assert main(["prune", str(run), "--after", str(step)]) == 0
    else:
        put(run, step, overwrite=True)


@pytest.mark.parametrize("how", ["prune", "overwrite"])
@pytest.mark.parametrize("place", ["run", "mirror"])
def test_more_later_folders_than_a_load_looks_at(run, tmp_path, how, place):
    for step in range(1, RECENT + 5):
        put(run, step, metric=-step)
    mirror = shutil.copytree(run, tmp_path / "mirror")
    go_back(run, 2, how)
    if place == "run":
        for folder in sorted(mirror.glob("step-*"))[2:]:
            shutil.move(folder, run)
    assert get(run, mirror=mirror) == get(run) == (2, 2)
    assert steps(run) == [1, 2]
    put(run, None, value=30, metric=-3, mirror=mirror).wait()
    assert get(mirror) == get(run, mirror=mirror, step="best") == (3, 30)
    assert steps(mirror) == [1, 2, 3]


def test_more_roll_backs_than_a_header_holds(run, tmp_path):
    for step in (1, 2):
        put(run, step, metric=1 / step, mirror=tmp_path / "mirror").wait()
    go_back(run, 1, "overwrite")
    for step in range(10, 130, 10):
        put(run, step + 1, keep=1)
        put(run, step, keep=1, overwrite=True)
    put(run, 200, keep=1, metric=0.7)
    assert get(run, mirror=tmp_path / "mirror", step="best") == (200, 200)


def test_going_back_to_one_step_again_and_again_leaves_one_mark(run, tmp_path):
    for _ in range(5):
        for step in (1, 2):
            put(run, step, overwrite=True, mirror=tmp_path / "mirror").wait()
    for place in (run, tmp_path / "mirror"):
        assert len(list(place.glob(".rollback-*"))) == 1


def test_a_machine_whose_clock_is_behind_saves_what_no_mark_drops(run, monkeypatch):
    for step in (1, 2):
        put(run, step)
    for step in range(1, 12):
        put(run, step + 5, overwrite=True)
        go_back(run, step, "prune")
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    put(run, 50)
    assert get(run) == (50, 50)


def test_a_roll_back_covers_earlier_ones_to_later_steps():
    recorded = [(5, 1.0), (3, 2.0), (9, 3.0), (9, 4.0), (12, 4.0)]
    assert rollbacks.essential(recorded) == [(3, 2.0), (9, 4.0)]
