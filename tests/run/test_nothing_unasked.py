"""A run loses only what its caller gave up, and never goes on from NaN."""

import errno
import json

import pytest
import torch
from torch import nn

import mmweights
from mmweights import Checkpointer, CheckpointError, CheckpointWarning, load_flat, save_flat
from mmweights.cli.main import main
from mmweights.store import fs
from tests.support import flip, state_of, steps_in, tiny_run


def test_without_keep_every_checkpoint_stays(run):
    both = tiny_run()
    for _ in range(6):
        save_flat(*both, run)
    assert steps_in(run) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("blocking", [True, False])
def test_a_full_disk_says_what_the_run_holds(run, monkeypatch, blocking):
    both = tiny_run()
    save_flat(*both, run), save_flat(*both, run)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(fs, "sync_file", full)
    with pytest.raises(OSError, match=r"holds 2 checkpoints\. To keep fewer, pass keep=N") as error:
        save_flat(*both, run, blocking=blocking).wait()
    assert (error.value.errno, str(error.value).count("keep=N")) == (errno.ENOSPC, 1)


def test_the_newest_checkpoint_that_can_resume_stays(run):
    model, opt = tiny_run(steps=1)
    save_flat(model, opt, run, step=1)
    flip(next(save_flat(model, opt, run, step=2).path.glob("optimizer-*")))
    for step in (3, 4):
        save_flat(model, None, run, step=step, keep=1)
    assert steps_in(run) == [1, 2, 4]
    save_flat(model, opt, run, step=5, keep=1)
    assert steps_in(run) == [5]


def test_prune_keeps_as_many_of_the_best_as_the_saves_did_and_says_why(run, capsys):
    model, opt = tiny_run()
    for step in range(1, 8):
        given = opt if step < 6 else None
        save_flat(model, given, run, step=step, metric=step, keep_best=2, keep_every=4)
    assert main(["prune", str(run), "--keep", "1"]) == 0
    assert steps_in(run) == [1, 2, 4, 5, 7]
    kept = [line for line in capsys.readouterr().out.splitlines() if line.startswith("kept")]
    assert [line.partition(": ")[2] for line in kept] == [
        "it is among the best",
        "it is among the best",
        "it is a milestone",
        "no later one can resume training",
        "",
    ]
    assert main(["prune", str(run), "--keep", "1", "--keep-best", "0", "--json"]) == 0
    assert steps_in(run) == [4, 5, 7]
    assert len(json.loads(capsys.readouterr().out)["reasons"]) == 2


def test_prune_leaves_something_intact(run, capsys):
    both = tiny_run()
    flip(next(save_flat(*both, run, step=1).path.glob("model-*")))
    save_flat(*both, run, step=2)
    flip(next(save_flat(*both, run, step=3).path.glob("model-*")))
    assert main(["prune", str(run), "--after", "1"]) == 1
    assert "nothing intact" in capsys.readouterr().err
    assert main(["prune", str(run), "--keep", "1"]) == 0
    assert "damaged ones do not count" in capsys.readouterr().out
    assert steps_in(run) == [2, 3]


def diverge(run, value=torch.nan, last=3):
    model, opt = tiny_run(steps=1)
    save_flat(model, opt, run, step=1, metric=0.5)
    model[1].weight.data[0, 0] = value
    for step in range(2, last + 1):
        with pytest.warns(CheckpointWarning, match="NaN or infinity"):
            save_flat(model, opt, run, step=step, metric=0.1)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_diverged_weights_are_read_only_by_name(run, tmp_path, value, capsys):
    diverge(run, value)
    model, opt = tiny_run(1)
    before = state_of(model, opt)
    for read in (
        lambda: load_flat(model, opt, run, missing_ok=True),
        lambda: load_flat(model, None, run),
        lambda: mmweights.load(run),
        Checkpointer(model, opt, run).__enter__,
    ):
        with pytest.raises(CheckpointError, match=r"last finite step is 1\..*--after 1"):
            read()
    assert state_of(model, opt) == before
    assert main(["convert", str(run), str(tmp_path / "out.pt")]) == 1
    assert "last finite step is 1" in capsys.readouterr().err
    assert load_flat(model, opt, run, step="best").step == 1
    assert load_flat(model, opt, run, step=3).step == 3
    assert load_flat(model, opt, run / "step-00000002").step == 2
    assert main(["convert", str(run), str(tmp_path / "out.pt"), "--step", "3"]) == 0
    assert main(["inspect", str(run)]) == 0
    assert not all(tensor.isfinite().all() for tensor in mmweights.open_flat(run).values())


def test_the_last_finite_step_is_found_behind_many_that_are_not(run):
    diverge(run, torch.inf, last=20)
    with pytest.raises(CheckpointError, match="last finite step is 1"):
        load_flat(*tiny_run(), run)


@pytest.mark.parametrize("step", [None, "best"])
def test_a_run_that_was_never_finite_is_refused_for_nan_and_not_for_infinity(tmp_path, step):
    for value in (torch.nan, -torch.inf):
        model = nn.Linear(2, 2)
        model.weight.data[0, 0] = value  # As in a CRF, for a transition that is forbidden.
        with pytest.warns(CheckpointWarning):
            save_flat(model, None, tmp_path / str(value), metric=1)
    assert load_flat(nn.Linear(2, 2), None, tmp_path / "-inf", step=step).step == 1
    with pytest.raises(CheckpointError, match="no finite step"):
        load_flat(nn.Linear(2, 2), None, tmp_path / "nan", step=step)
