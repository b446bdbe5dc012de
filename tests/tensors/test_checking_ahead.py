"""A large load reads and checks on a thread, while it matches the optimizer's state."""

import threading

import pytest
import torch

from mmweights import CheckpointError, load_flat, save_flat
from mmweights.state.optimizers.moments import Moments
from mmweights.tensors import loader
from tests.state.resuming import held_from, refused
from tests.support import flip, state_of, tiny_run


@pytest.fixture(autouse=True)
def any_size_is_worth_it(monkeypatch):
    monkeypatch.setattr(loader, "_WORTH_CHECKING_AHEAD", 1)


def test_bytes_are_checked_before_the_matching_is_over(run, monkeypatch):
    saved = tiny_run(0, 2)
    save_flat(*saved, run)
    checking, build = threading.Event(), Moments.build

    def once_checking_has_begun(*args):
        assert checking.wait(60)
        return build(*args)

    monkeypatch.setattr(Moments, "build", once_checking_has_begun)
    live = tiny_run(1)
    load_flat(*live, run, progress=lambda *_: checking.set())
    assert state_of(*live) == state_of(*saved)


@pytest.mark.parametrize("role", ["model", "optimizer"])
def test_damage_changes_nothing_live(run, role):
    flip(next(save_flat(*tiny_run(0, 2), run).path.glob(f"{role}-*")))
    live = tiny_run(1, 1)
    before = state_of(*live)
    with pytest.raises(CheckpointError, match="wrong checksum"):
        load_flat(*live, run)
    assert state_of(*live) == before


def test_a_refusal_leaves_no_thread_reading(run):
    save_flat(*tiny_run(0, 2), run)
    model, calls = tiny_run(1)[0], []

    def slowly(done, total):
        threading.Event().wait(0.2)
        calls.append(done)

    with refused("saved AdamW, given SGD", model):
        load_flat(model, torch.optim.SGD(model.parameters()), run, progress=slowly)
    at_the_refusal = len(calls)
    threading.Event().wait(0.3)
    assert (len(calls), held_from(run)) == (at_the_refusal, [])
