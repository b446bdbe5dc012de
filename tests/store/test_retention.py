"""Which saves a run accepts, and what it keeps."""

import os
import shutil

import pytest
import torch
from torch import nn

from mmweights import CheckpointError, load_flat, save, save_flat
from mmweights.store import listing
from tests.store.scenarios import contents, get, leftovers, put, state
from tests.support import steps_in, tiny_run


def test_the_newest_three_and_the_oldest_best_stay_as_the_step_gains_a_digit(run):
    for step in (600, 700, 800, 900, 1000, 10**9):
        put(run, step, value=1, metric=step, keep=3)
    assert steps_in(run) == [600, 900, 1000, 10**9]
    assert get(run)[0] == 10**9
    assert get(run, step="best")[0] == 600


@pytest.mark.parametrize(("mode", "kept", "best"), [("min", [2, 4, 6], 2), ("max", [3, 4, 6], 3)])
def test_nan_is_never_best(run, mode, kept, best):
    for step, metric in enumerate([float("nan"), 1, 3, 2, float("nan"), None], 1):
        metric = None if metric is None else torch.tensor(float(metric), requires_grad=True)
        put(run, step, metric=metric, mode=mode, keep=1, keep_best=2)
    assert steps_in(run) == kept
    assert get(run, step="best")[0] == best


def test_best_needs_a_metric_and_one_mode(run):
    put(run, 1)
    with pytest.raises(CheckpointError, match="metric="):
        get(run, step="best")
    put(run, 2, metric=1)
    with pytest.raises(CheckpointError, match="mode='min'"):
        put(run, 3, metric=1, mode="max")


def test_order_does_not_come_from_file_times(run):
    put(run, 1)
    for path in (newest := put(run, 2).path, *newest.iterdir()):
        os.utime(path, (0, 0))
    assert get(run) == (2, 2)
    assert put(run, None, value=3).step == 3


def test_a_lower_step_is_refused_until_overwrite_drops_the_later_ones(run):
    for step in (1, 5, 6):
        put(run, step)
    with pytest.raises(CheckpointError, match=r"another directory.*overwrite=True"):
        put(run, 2)
    assert contents(run) == {1: 1, 5: 5, 6: 6}
    put(run, 2, overwrite=True)
    assert contents(run) == {1: 1, 2: 2}


def test_the_final_save_of_a_step_replaces_the_periodic_one_and_keeps_its_metric(run):
    put(run, 1, metric=2)
    put(run, 2, metric=1)
    periodic = listing.scan(run)[0].header.id
    put(run, 2, again=True)
    assert listing.scan(run)[0].header.id != periodic
    assert get(run, step="best") == (2, 2)
    assert not leftovers(run)


def test_a_second_model_at_one_step_is_refused(run):
    put(run, 1)
    with pytest.raises(CheckpointError, match=r"different model.*\{'gen'"):
        save_flat(nn.Linear(2, 2), None, run, step=1)
    assert contents(run) == {1: 1}


@pytest.mark.parametrize("assign", [False, True])
def test_saving_to_the_place_just_resumed_from_leaves_the_model_alone(run, assign):
    put(run, 1)
    model, opt = state(0)
    load_flat(model, opt, run, assign=assign)
    save_flat(model, opt, run, step=1, keep=1, extra={"value": 1})
    for step in (2, 3, 4):
        put(run, step, keep=1)
    assert (model.weight == 1).all()


@pytest.mark.parametrize("options", [{"step": 9, "keep": 1}, {"step": 0, "overwrite": True}])
def test_only_what_mmweights_wrote_is_deleted(run, options):
    put(run, 1)
    theirs = [
        run / name
        for name in (
            "log.txt",
            "step-00000001/config.json",
            "step-00000001/samples/model-00000000-0.bin",
            "step-00000002/model.pt",
            "step-00000003",
            ".new-ideas/manifest.msgpack",
        )
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    put(run, **options)
    assert [path.read_text() for path in theirs] == ["mine"] * len(theirs)
    assert contents(run) == {options["step"]: options["step"]}


@pytest.mark.parametrize("options", [{"step": 9, "keep": 1}, {"step": 0, "overwrite": True}])
def test_no_link_is_followed_out_of_the_run(tmp_path, run, options):
    outside = put(tmp_path / "other", 1).path
    inside = put(run, 2).path
    for name in ("step-00000001", ".spare", ".new-00000000-00000000-1"):
        (run / name).symlink_to(outside)
    data = next(inside.glob("optimizer-*"))
    data.symlink_to(moved := shutil.move(data, tmp_path / "moved"))
    before = moved.read_bytes()
    put(run, **options)
    put(run, 10, keep=1)
    assert get(outside) == (1, 1)
    assert moved.read_bytes() == before


def test_a_save_goes_only_where_it_belongs(tmp_path, run):
    checkpoint = put(run, 1).path
    (file := tmp_path / "file").write_text("mine")
    for wrong in (run, checkpoint, file):
        with pytest.raises(CheckpointError, match="cannot save"):
            save({}, wrong)
    for wrong in (checkpoint, file):
        with pytest.raises(CheckpointError, match="cannot save"):
            put(wrong, 2)
    assert contents(run) == {1: 1}
    assert file.read_text() == "mine"


@pytest.mark.parametrize("step", [5, 10])
def test_weights_whose_optimizer_files_were_deleted_are_still_protected(run, step):
    for file in put(run, 10).path.glob("optimizer-*"):
        file.unlink()
    with pytest.raises(CheckpointError, match="overwrite=True"):
        put(run, step, size=30)
    assert load_flat(state(0)[0], None, run).step == 10


def test_a_save_that_would_cost_another_model_or_the_optimizer_is_refused(run):
    put(run, 10)
    with pytest.raises(CheckpointError, match="other parameters"):
        save_flat(*tiny_run(), run, step=11, keep=1)
    load_flat(model := state(1)[0], None, run)
    with pytest.raises(CheckpointError, match="optimizer, which this save lacks"):
        save_flat(model, None, run, step=10)
    assert (contents(run), leftovers(run)) == ({10: 10}, [])
    save_flat(*tiny_run(), run, step=11)
    assert steps_in(run) == [10, 11]


def test_a_model_may_grow_under_the_same_names_but_not_within_a_step(run):
    put(run, 10)
    put(run, 11, size=30)
    with pytest.raises(CheckpointError, match="different model"):
        put(run, 11, size=40)
    assert steps_in(run) == [10, 11]


def test_the_step_goes_on_from_a_renamed_checkpoint_that_a_load_would_use(run):
    put(run, 300).path.rename(run / "final")
    assert put(run, None, value=1).step == 301
