"""Which steps a Checkpointer saves and keeps, and that each has the weights of its step."""

import errno
import signal
import warnings
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import nn

from mmweights import (
    Checkpointer,
    CheckpointError,
    CheckpointWarning,
    checkpoints,
    load_flat,
    open_flat,
    save_flat,
)
from mmweights.store import fs
from tests.ranks.launch import launch
from tests.support import steps_in, tiny_run, train

ALWAYS = timedelta(0)


def metrics_in(run):
    return [(c.step, c.metric) for c in checkpoints(run)]


def test_the_saves_that_it_chose_itself_roll_and_the_callers_stay(run):
    for last in (12, 18):
        with Checkpointer(*tiny_run(), run, every=ALWAYS, keep_every=7) as saver:
            for step in range(saver.step + 1, last + 1):
                saver.after_step(step, metric=abs(step - 2))
                if step == 4:
                    saver.save(metric=2)
    assert steps_in(run) == [2, 4, 7, 12, 14, 16, 17, 18]


@pytest.mark.parametrize(
    "options, kept", [({}, [2, 3, 4, 5, 6]), ({"keep": None}, [1, 2, 3, 4, 5, 6])]
)
def test_saves_on_a_signal_roll_unless_they_are_due_anyway(run, options, kept):
    for _ in range(6):
        with suppress(SystemExit), Checkpointer(*tiny_run(), run, every=2, **options) as saver:
            signal.raise_signal(signal.SIGUSR1)
            saver.after_step(saver.step + 1)
    with suppress(SystemExit), Checkpointer(*tiny_run(), run, every=2, **options) as saver:
        signal.raise_signal(signal.SIGUSR1)
        saver.after_step(7)
    assert steps_in(run) == [*kept, 7]


@pytest.mark.parametrize("mode, sign", [("min", 1), ("max", -1)])
def test_a_metric_among_the_best_makes_a_save_due_in_any_job(run, mode, sign):
    scores = {1: 5, 2: 3, 3: 6, 4: torch.nan, 6: 7, 7: 4, 8: 9}
    for last in (5, 9):
        with Checkpointer(*tiny_run(), run, keep=None, keep_best=2, mode=mode) as saver:
            for step in range(saver.step + 1, last + 1):
                saver.after_step(step, metric=scores.get(step) and sign * scores[step])
    assert metrics_in(run) == [(1, 5 * sign), (2, 3 * sign), (5, None), (7, 4 * sign), (9, None)]


def test_a_metric_has_the_value_that_it_had_when_it_was_passed(run):
    with Checkpointer(*tiny_run(), run, keep_best=0) as saver:
        saver.after_step(1, metric=(total := torch.tensor(3.0)))
        total.zero_()
    assert metrics_in(run) == [(1, 3)]


@pytest.mark.parametrize("mark", [{"metric": 0.5}, {}], ids=["best", "milestone"])
def test_a_change_right_after_it_does_not_cost_a_best_step_or_a_milestone(run, mark):
    model, opt = tiny_run(steps=1)
    with Checkpointer(model, opt, run, every=5, keep_every=None if mark else 5) as saver:
        expected = model[1].bias.clone()
        saver.after_step(5, **mark)
        model[1].bias.data.zero_()
        saver.after_step(6)
    assert torch.equal(open_flat(run, step=5)["1.bias"], expected)


@pytest.mark.parametrize("changed", ["sched", "epoch", None])
def test_leaving_saves_a_step_again_if_extra_has_moved_on(run, changed):
    def built():
        model, opt = tiny_run(steps=1)
        extra = {"sched": torch.optim.lr_scheduler.StepLR(opt, 1), "epoch": 0, "sum": torch.ones(1)}
        return model, opt, extra

    model, opt, extra = built()
    with Checkpointer(model, opt, run, extra=extra, every=5) as saver:
        train(model, opt)
        first = set(saver.save(5).path.glob("model-*"))
        extra["epoch"] += changed == "epoch"
        if changed == "sched":
            extra["sched"].step()
    assert all(map(Path.exists, first)) == (changed is None)
    with Checkpointer(*(resumed := built())[:2], run, extra=resumed[2]) as saver:
        assert saver.extra["epoch"] == extra["epoch"]
        assert resumed[1].param_groups[0]["lr"] == opt.param_groups[0]["lr"]


def test_a_lazy_model_is_saved_and_resumed(run):
    for step in (1, 2):
        model = nn.LazyLinear(2)
        with Checkpointer(model, torch.optim.SGD(model.parameters()), run) as saver:
            model(torch.ones(3))
            saver.after_step(saver.step + 1)
        assert torch.equal(open_flat(run, step=step)["weight"], model.weight)
    assert torch.equal(open_flat(run, step=1)["weight"], model.weight)


def swap_through_data(model, opt):
    for parameter in model.parameters():
        parameter.data = parameter.data * 2


@torch.no_grad()
def change_one_layer(model, opt):
    model[1].bias += 1


@pytest.mark.parametrize("change", [train, swap_through_data, change_one_layer])
def test_other_weights_are_not_saved_as_the_last_step(run, change):
    model, opt = tiny_run()
    with (
        pytest.warns(CheckpointWarning, match="Step 3 was not saved"),
        Checkpointer(model, opt, run, every=2) as saver,
    ):
        for step in (1, 2, 3):
            train(model, opt)
            saver.after_step(step)
        change(model, opt)
    assert steps_in(run) == [2]


def test_an_average_that_was_swapped_in_and_out_and_a_backward_pass_cost_nothing(run):
    model, opt = tiny_run(steps=1)
    opt.zero_grad()
    with Checkpointer(model, opt, run) as saver:
        saver.after_step(1)
        own = {name: value.clone() for name, value in model.state_dict().items()}
        model.load_state_dict(tiny_run(1)[0].state_dict())
        model.load_state_dict(own)
        model.eval()(torch.arange(4)).sum().backward()
    assert load_flat(*(resumed := tiny_run()), run).step == 1
    assert all(parameter.grad is None for parameter in resumed[0].parameters())


def test_a_schedule_free_eval_before_leaving_is_saved(run):
    schedulefree = pytest.importorskip("schedulefree")
    model = tiny_run()[0]
    opt = schedulefree.AdamWScheduleFree(model.parameters())
    with Checkpointer(model, opt, run) as saver:
        opt.train()
        train(model, opt, 3)
        saver.after_step(3)
        opt.eval()
    assert torch.equal(open_flat(run, step=3)["1.bias"], model[1].bias)


@pytest.mark.parametrize(
    "case", ["checkpoint", "file", "mode", "value", "loader", "safetensors", "disk"]
)
def test_one_that_can_never_save_says_so_before_it_loads(run, case, monkeypatch):
    saved = save_flat(nn.Linear(2, 2), None, run, metric=1)
    model, path, options = nn.Linear(2, 2), run, {}
    if case in ("checkpoint", "file"):
        path = saved.path if case == "checkpoint" else saved.path / "manifest.msgpack"
    elif case == "safetensors":
        model.register_buffer("part", model.weight.detach()[0])
        options = {"safetensors": True, "strict": False}
    elif case == "disk":
        monkeypatch.setattr(fs, "rename", cannot_rename)
    else:
        options = {
            "mode": {"mode": "max"},
            "value": {"extra": {"log": [print]}},
            "loader": {"extra": {"data": torch.utils.data.DataLoader(range(4))}},
        }[case]
    before = model.bias.clone()
    with pytest.raises(CheckpointError), Checkpointer(model, None, path, **options):
        pytest.fail("it was entered")
    assert torch.equal(model.bias, before)


def cannot_rename(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def test_a_mode_that_was_left_out_is_refused_at_the_first_metric(run):
    save_flat(*tiny_run(), run, metric=1, mode="max")
    with (
        pytest.raises(CheckpointError, match="mode='max'"),
        Checkpointer(*tiny_run(), run) as saver,
    ):
        saver.after_step(2)
        saver.after_step(3, metric=2)
        pytest.fail("it went on")


def _score_on_ranks(rank, run, on_all):
    scores = {3: 0.9, 6: 0.5, 9: 0.1 + rank, 12: 0.3 - rank}
    model = nn.Linear(2, 2)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        with Checkpointer(model, None, run, keep=None) as saver:
            for step in range(1, 15):
                saver.after_step(step, metric=scores.get(step) if on_all or not rank else None)
            if rank:
                model.bias.data += 1
    return [str(warning.message)[:11] for warning in heard]


@pytest.mark.parametrize("on_all", [True, False])
def test_ranks_agree_on_the_first_ranks_metric_and_on_leaving(run, on_all):
    heard = launch(2, _score_on_ranks, run, on_all)
    assert [own[-1] for own in heard] == ["Step 14 was"] * 2
    assert metrics_in(run)[-2:] == [(6, 0.5), (9, 0.1)]
    assert (3 in steps_in(run)) == ("This metric" not in heard[0])
    assert 3 in steps_in(run) or not on_all
