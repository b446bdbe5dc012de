"""A save that interrupts a load or a step, as one from a signal handler does."""

import signal

import pytest
import torch

from mmweights import CheckpointError, CheckpointWarning, load_flat, save_flat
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


def test_in_a_step_it_warns_and_from_a_steps_hooks_it_does_not(run, on_signal):
    model, opt = tiny_run()
    on_signal(lambda: save_flat(model, opt, run))
    with pytest.warns(CheckpointWarning, match=r"middle of AdamW\.step"):
        opt.step(interrupt)
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 1)
    opt.register_step_post_hook(interrupt)
    train(model, scheduler.optimizer)
    assert steps_in(run) == [1, 2]
