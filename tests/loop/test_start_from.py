"""A Checkpointer that starts from another run, or from another tool's file."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from mmweights import Checkpointer, CheckpointError, CheckpointWarning, checkpoints, save_flat
from tests.support import state_of, tiny_model, tiny_run, train


def train_to(last, path, seed=0, **options):
    """Return the step at which the loop began, and the state at its end."""
    model, opt = tiny_run(seed)
    sched = torch.optim.lr_scheduler.StepLR(opt, 2)
    with Checkpointer(model, opt, path, extra={"sched": sched}, every=1, **options) as loop:
        first = loop.step
        for step in range(first + 1, last + 1):
            train(model, opt)
            sched.step()
            loop.after_step(step)
    return first, state_of(model, opt, sched)


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_a_fork_goes_on_exactly_and_leaves_its_source_alone(run, tmp_path):
    _, expected = train_to(6, run)
    before = files_of(run)
    options = {"seed": 1, "start_from": run / "step-00000003"}
    assert train_to(4, tmp_path / "fork", **options)[0] == 3
    assert files_of(run) == before
    shutil.rmtree(run)
    assert train_to(6, tmp_path / "fork", **options) == (4, expected)


def test_a_run_that_only_its_mirror_has_is_not_empty(run, tmp_path, bucket):
    train_to(2, tmp_path / "base", mirror=bucket)
    options = {"start_from": bucket, "mirror": tmp_path / "mirror"}
    assert train_to(4, run, **options)[0] == 2
    shutil.rmtree(run)
    assert train_to(5, run, **options) == (4, train_to(5, tmp_path / "unbroken")[1])


@pytest.mark.parametrize("source", ["ckpt.pt", "step-5"])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_run_moves_over_from_another_tool_in_the_same_directory(run, source):
    old = tiny_run(steps=5)
    run.mkdir()
    weights, moments = get_state_dict(*old)
    if source == "ckpt.pt":
        state = {"model": weights, "optimizer": old[1].state_dict(), "iter_num": 5}
        torch.save(state, run / source)
    else:
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=run / source)
    for first in (5, 6):
        new = tiny_run(seed=1)
        with Checkpointer(*new, run, start_from=run / source) as loop:
            assert (loop.step, state_of(*new)) == (first, state_of(*old))
            loop.after_step(first + 1)
    assert (run / source).exists()


def test_weights_alone_start_at_step_0_with_fresh_objects(run, tmp_path):
    save_flat(tiny_model(1), None, tmp_path / "base", step=900, extra={"epoch": 9})
    model, opt = tiny_run()
    extra = {"sched": torch.optim.lr_scheduler.StepLR(opt, 2), "epoch": 0}
    with Checkpointer(model, opt, run, extra=extra, start_from=tmp_path / "base") as loop:
        assert (loop.step, loop.extra["epoch"], opt.state) == (0, 0, {})
        assert state_of(model) == state_of(tiny_model(1))


@pytest.mark.filterwarnings("ignore:.*base.pt has nothing that fits head.weight, head.bias")
def test_rename_applies_to_the_source_alone(run, tmp_path):
    torch.save(tiny_model(1).state_dict(), tmp_path / "base.pt")
    options = {"start_from": tmp_path / "base.pt", "rename": {"": "body."}, "strict": False}
    for first in (0, 1):
        model = nn.ModuleDict({"body": tiny_model(), "head": nn.Linear(2, 2)})
        with Checkpointer(model, torch.optim.AdamW(model.parameters()), run, **options) as loop:
            assert (loop.step, state_of(model.body)) == (first, state_of(tiny_model(1)))
            loop.after_step(1)


def test_a_source_that_is_not_there_or_is_empty_is_an_error(run, tmp_path):
    with pytest.raises(CheckpointError, match=r"start_from is .*absent\.pt, which does not exist"):
        train_to(1, run, start_from=tmp_path / "absent.pt")
    (tmp_path / "empty").mkdir()
    with pytest.raises(CheckpointError, match="no mmweights checkpoint"):
        train_to(1, run, start_from=tmp_path / "empty")
    assert checkpoints(run) == []


def test_a_thinned_source_does_not_give_a_fresh_optimizer(run, tmp_path):
    train_to(2, run, keep_optimizer=1)
    with pytest.raises(CheckpointError, match="keep_optimizer has dropped"):
        train_to(3, tmp_path / "fork", start_from=run / "step-00000001")


def test_arguments_that_cannot_be_meant_are_refused(run, tmp_path):
    for options in ({"start_from": run}, {"start_from": tmp_path / "m", "mirror": tmp_path / "m"}):
        with pytest.raises(ValueError, match="never written to"):
            Checkpointer(tiny_model(), None, run, **options)
    with pytest.raises(ValueError, match="rename applies to start_from"):
        Checkpointer(tiny_model(), None, run, rename={"a": "b"})


def test_state_that_the_source_has_is_not_left_out_unnoticed(run, tmp_path):
    model, opt = tiny_run(steps=1)
    scaler = torch.amp.GradScaler("cpu").state_dict()
    state = {"model": model.state_dict(), "opt": opt.state_dict(), "amp": scaler}
    torch.save(state, tmp_path / "old.pt")
    save_flat(model, None, tmp_path / "plain", extra={"opt": opt.state_dict()}).wait()
    for source, words in (("old.pt", "state for 'amp'"), ("plain", "not in the checkpoint")):
        checkpointer = Checkpointer(*tiny_run(), run, start_from=tmp_path / source)
        with pytest.raises(CheckpointError, match=words), checkpointer:
            pass


def test_a_lenient_start_says_what_it_did_not_load(run, tmp_path):
    save_flat(*tiny_run(steps=1), tmp_path / "source").wait()
    model, opt = tiny_run()
    extra = {"sched": torch.optim.lr_scheduler.StepLR(opt, 2)}
    options = {"extra": extra, "start_from": tmp_path / "source", "strict": False}
    with (
        pytest.warns(CheckpointWarning, match=r"nothing that fits extra\.sched"),
        Checkpointer(model, opt, run, **options),
    ):
        pass
