"""A step is replaced only by the model that saved or loaded it, and never by less."""

import copy
import shutil

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

from mmweights import CheckpointError, checkpoints, load_flat, open_flat, save_flat
from tests.ranks.launch import launch
from tests.support import flip, state_of, steps_in, tiny_run, train

BLOCKING, OVERLAPPED = {}, {"blocking": False, "overlap": True}


def listing(run):
    return {path: path.read_bytes() for path in run.glob("step-*/*")}


@pytest.mark.parametrize("twin", ["built again", "copied", "on the same trunk"])
def test_a_model_that_never_had_the_step_is_refused(run, twin):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    save_flat(model, None, run, step=1)
    other = {
        "built again": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)),
        "copied": copy.deepcopy(model),
        "on the same trunk": nn.Sequential(model[0], nn.Linear(2, 2)),
    }[twin]
    before = listing(run)
    with pytest.raises(CheckpointError, match=r"neither saved nor loaded.*overwrite=True"):
        save_flat(other, None, run, step=1)
    assert listing(run) == before
    save_flat(other, None, run, step=1, overwrite=True)
    assert torch.equal(open_flat(run)["1.bias"], other[1].bias)


def test_the_model_that_loaded_it_may_replace_it_under_any_wrapper(run):
    save_flat(*tiny_run(steps=1), run, step=1)
    model, opt = tiny_run(1)
    load_flat(model, opt, run)
    for wrapped in (nn.DataParallel(model), nn.Sequential(*model)):
        train(model, opt)
        save_flat(wrapped, opt, run, step=1)
        assert torch.equal(open_flat(run)["1.bias"], model[1].bias)


def test_a_damaged_step_is_replaced_by_the_job_that_passed_it_over(run):
    saved = save_flat(*tiny_run(steps=1), run, step=1)
    flip(next(saved.path.glob("optimizer-*")))
    save_flat(*(again := tiny_run(1, steps=1)), run, step=1)
    load_flat(*(third := tiny_run(2)), run)
    assert state_of(*third) == state_of(*again)


@pytest.mark.parametrize("lacking", ["optimizer", "sched", "epoch"])
def test_less_is_refused(run, lacking):
    model, opt = tiny_run(steps=1)
    extra = {"sched": StepLR(opt, 1), "epoch": 3}
    save_flat(model, opt, run, step=1, extra=extra)
    before = listing(run)
    fewer = {key: value for key, value in extra.items() if key != lacking}
    with pytest.raises(CheckpointError, match=f"{lacking}, which this save lacks"):
        save_flat(model, None if lacking == "optimizer" else opt, run, step=1, extra=fewer)
    assert listing(run) == before
    save_flat(model, opt, run, step=1, extra={**extra, "more": 1})


@pytest.mark.parametrize("how", [BLOCKING, {"blocking": False}, OVERLAPPED])
def test_nan_does_not_replace_finite_weights(run, how):
    model, opt = tiny_run(steps=1)
    save_flat(model, opt, run, step=1)
    before = listing(run)
    model[1].weight.data[3, 3] = torch.nan
    with pytest.raises(CheckpointError, match="are finite"):
        save_flat(model, opt, run, step=1, **how).wait()
    assert listing(run) == before


@pytest.mark.parametrize("first", [BLOCKING, OVERLAPPED, {"safetensors": True}])
def test_only_the_same_weights_inherit_a_metric(run, first):
    # With a weight of several windows, whose checksums depend on where in its file it lies.
    model = nn.Sequential(nn.Embedding(9, 9, max_norm=1), nn.Linear(1200, 1200))
    save_flat(model, None, run, step=1, metric=0.25, mode="max", **first).wait()
    save_flat(model, None, run, step=1)
    assert load_flat(model, None, run, step="best").step == 1
    assert checkpoints(run)[0].metric == 0.25
    model[1].weight.data[1199, 5] += 1
    save_flat(model, None, run, step=1, **first).wait()
    assert checkpoints(run)[0].metric is None


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_milestone_stays_one(run, overwrite):
    both = tiny_run()
    save_flat(*both, run, step=5, keep_every=5)
    save_flat(*both, run, step=5, overwrite=overwrite)
    save_flat(*both, run, step=6, keep=1)
    assert steps_in(run) == [5, 6]


def test_a_stranger_retires_nothing_of_another_model(run):
    for step in (1, 2):
        save_flat(nn.Linear(2, 2), None, run, step=step)
    wider = nn.Linear(2, 3)
    with pytest.raises(CheckpointError, match="would retire"):
        save_flat(wider, None, run, keep=1)
    assert steps_in(run) == [1, 2]
    grown = nn.Linear(2, 2)
    load_flat(grown, None, run)
    grown.scale = nn.Parameter(torch.ones(1))
    save_flat(grown, None, run, keep=1)
    assert steps_in(run) == [3]


def test_a_copy_of_a_run_is_still_the_models_own(run, tmp_path):
    save_flat(*(both := tiny_run()), run, step=1)
    shutil.copytree(run, tmp_path / "copy")
    assert save_flat(*both, tmp_path / "copy", step=1).step == 1


def _save_a_step_three_times(rank, run):
    everyone = {"step": 1, "group": torch.distributed.group.WORLD}
    save_flat(*(both := tiny_run()), run, metric=0.5, **everyone)
    save_flat(*both, run, **everyone)
    with pytest.raises(CheckpointError, match="neither saved nor loaded"):
        save_flat(*tiny_run(), run, **everyone)
    with pytest.raises(CheckpointError, match="optimizer, which this save lacks"):
        save_flat(both[0], None, run, **everyone)
    return checkpoints(run)[0].metric


def test_the_rules_hold_for_ranks_that_save_together(run):
    assert launch(2, _save_a_step_three_times, run) == [0.5, 0.5]
