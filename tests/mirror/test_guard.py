"""The rules for a run's steps protect its mirror too, when the disk no longer has those steps."""

import json
import shutil
from unittest import mock

import pytest
import torch

from mmweights import CheckpointError, checkpoints, load_flat, save_flat
from mmweights.cli.main import main
from mmweights.mirror.remote import Mirror
from tests.mirror.places import keys, restart, steps
from tests.support import tiny_run


@pytest.fixture
def lost(run, mirror):
    """A run of which only the mirror is left. Its step 10 is the best and a milestone."""
    save_flat(*tiny_run(steps=1), run, step=10, metric=0.1, keep_every=10, mirror=mirror).wait()
    shutil.rmtree(run)
    restart()
    return keys(mirror)


@pytest.mark.parametrize("is_silent", [False, True])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("no load", "neither saved nor loaded|did not know of"),
        ("no optimizer", "which this save lacks|did not know of"),
        ("another model", "model with other parameters"),
    ],
)
def test_a_save_that_would_cost_the_mirror_something_is_refused(
    run, mirror, lost, mistake, words, is_silent
):
    model, opt = tiny_run()
    step = 10
    if mistake == "no optimizer":
        load_flat(model, opt, f"{mirror}/step-00000010")
        opt = None
    if mistake == "another model":
        model, opt, step = torch.nn.Linear(2, 2), None, 11
    answer = (lambda *_: None) if is_silent else Mirror.if_answered
    with (
        mock.patch.object(Mirror, "if_answered", answer),
        pytest.raises(CheckpointError, match=words),
    ):
        save_flat(model, opt, run, step=step, keep=1, mirror=mirror).wait()
    assert keys(mirror) == lost
    assert bool(checkpoints(run)) == is_silent


def test_nan_does_not_replace_the_mirrors_finite_step(run, mirror, lost):
    model, opt = tiny_run()
    load_flat(model, opt, run, mirror=mirror)
    model[1].bias.data.fill_(float("nan"))
    with pytest.raises(CheckpointError, match="are finite"):
        save_flat(model, opt, run, step=10, mirror=mirror)
    assert keys(mirror) == lost


@pytest.mark.parametrize("safetensors", [False, True])
def test_a_step_that_is_saved_again_keeps_its_metric_and_stays_a_milestone(
    run, mirror, lost, safetensors
):
    model, opt = tiny_run()
    load_flat(model, opt, run, mirror=mirror)
    for step in (10, 10, 11):
        options = {"keep": 1, "keep_best": 0, "safetensors": safetensors}
        save_flat(model, opt, run, step=step, mirror=mirror, **options).wait()
    assert [(c.step, c.metric) for c in checkpoints(mirror)] == [(10, 0.1), (11, None)]
    assert not set(lost) & set(keys(mirror)) - {"step-00000010/manifest.msgpack"}


@pytest.mark.parametrize("step", [3, 10])
def test_overwrite_holds_though_the_mirror_did_not_answer_the_save(run, mirror, lost, step):
    with mock.patch.object(Mirror, "if_answered", return_value=None):
        saved = save_flat(
            torch.nn.Linear(2, 2), None, run, step=step, overwrite=True, mirror=mirror
        )
    saved.wait()
    assert steps(mirror) == [step]
    assert load_flat(torch.nn.Linear(2, 2), None, mirror).step == step


def test_a_step_that_was_loaded_is_saved_again_with_no_answer_from_the_mirror(run, mirror, lost):
    model, opt = tiny_run()
    load_flat(model, opt, run, mirror=mirror)
    with mock.patch.object(Mirror, "if_answered", return_value=None):
        saved = save_flat(model, opt, run, step=10, metric=0.05, mirror=mirror)
    saved.wait()
    assert [checkpoint.metric for checkpoint in checkpoints(mirror)] == [0.05]


def test_the_disk_does_not_pass_off_its_own_best_for_the_mirrors(run, mirror, lost, capsys):
    model, opt = tiny_run()
    load_flat(model, opt, run, mirror=mirror)
    for step, metric in ((11, None), (12, 0.5)):
        save_flat(model, opt, run, step=step, metric=metric, mirror=mirror).wait()
        with pytest.raises(CheckpointError, match="step 10, which is only in the run's mirror"):
            load_flat(model, None, run, step="best")
    assert main(["convert", str(run), f"{run}.safetensors", "--step=best"]) == 1
    assert main(["ls", str(run), "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert listed["best_in_mirror"] == 10
    assert not any(row["best"] for row in listed["checkpoints"])
    assert load_flat(model, None, run, step="best", mirror=mirror).step == 10
    assert load_flat(model, None, mirror, step="best").step == 10

    save_flat(model, opt, run, step=13, metric=0.01, mirror=mirror).wait()
    assert load_flat(model, None, run, step="best").step == 13
