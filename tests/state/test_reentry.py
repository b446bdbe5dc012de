"""A save that interrupts a load or a step, as one from a signal handler does."""

import functools
import signal

import pytest
import torch

from mmweights import CheckpointError, load_flat, save_flat
from tests.support import steps_in, tiny_run, train


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda action: signal.signal(signal.SIGUSR1, lambda *_: action())
    signal.signal(signal.SIGUSR1, before)


def interrupt(*_):
    signal.raise_signal(signal.SIGUSR1)


def test_in_a_load_it_is_refused_for_that_model_only(run, tmp_path, on_signal):
    save_flat(*tiny_run(steps=1), run, step=7)
    model, opt = tiny_run(1)
    on_signal(lambda: save_flat(model, opt, run, keep=1))
    with pytest.raises(CheckpointError, match="middle of its load"):
        load_flat(model, opt, run, progress=interrupt)
    assert steps_in(run) == [7]
    on_signal(lambda: save_flat(*tiny_run(2), tmp_path / "other"))
    load_flat(model, opt, run, progress=interrupt)
    assert save_flat(model, opt, run).step == 8


def test_in_a_step_it_is_refused_and_from_a_steps_hooks_it_is_not(run, on_signal):
    class Interrupted(torch.optim.SGD):
        def step(self, closure=None):
            interrupt()

    model, opt = tiny_run()
    on_signal(lambda: save_flat(model, None, run))
    with pytest.raises(CheckpointError, match=r"middle of Interrupted\.step"):
        Interrupted(model.parameters()).step(list)
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 1)
    opt.register_step_post_hook(interrupt)
    train(model, scheduler.optimizer)
    assert steps_in(run) == [1]


def test_a_closure_may_save_only_before_any_update(run):
    model = torch.nn.Linear(2, 1)

    def closure():
        save_flat(model, None, run)
        loss = model(torch.ones(2)).square().sum()
        loss.backward()
        return loss

    torch.optim.AdamW(model.parameters()).step(functools.partial(closure))
    with pytest.raises(CheckpointError, match=r"middle of LBFGS\.step"):
        torch.optim.LBFGS(model.parameters()).step(closure)
    assert steps_in(run) == [1, 2]
