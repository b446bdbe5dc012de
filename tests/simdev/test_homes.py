"""An object's tensors come back on the device that it had them on."""

import copy

import pytest
import torch
from torch import nn

from mmweights import load_flat, save_flat
from tests.simdev import simdev
from tests.simdev.marks import on_another_accelerator, simulated
from tests.support import frozen

pytestmark = simulated

SIZES = (4, 100_000)  # A small tensor goes to its device at once, and a large one when it is used.


class Holder:
    """`take(old, saved)` gives the tensor that it holds after a load."""

    def __init__(self, *devices, take=lambda old, saved: saved, sizes=SIZES):
        self.take = take
        self.held = [torch.randn(n, 2).T.to(device) for device in devices for n in sizes]

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        olds = self.held or [None] * len(state["held"])
        self.held = list(map(self.take, olds, state["held"]))

    def devices(self):
        return [str(tensor.device) for tensor in self.held[:: len(SIZES)]]


def resumed(run, saved, live, model_was="cpu", model_is=None):
    save_flat(nn.Linear(2, 2, device=model_was), None, run, extra={"holder": saved})
    load_flat(nn.Linear(2, 2, device=model_is or model_was), None, run, extra={"holder": live})
    assert frozen(live.held) == frozen(saved.held)
    assert [tensor.stride() for tensor in live.held] == [tensor.stride() for tensor in saved.held]
    assert len({tensor.device for tensor in live.held[: len(SIZES)]}) == 1
    return live.devices()


@pytest.mark.parametrize("model", ["cpu", "cuda:0", "cuda:1"])
@pytest.mark.parametrize("has_run", [True, False], ids=["has tensors", "has none yet"])
def test_each_returns_to_its_own(run, model, has_run):
    devices = ["cuda:1", "cpu", "cuda:0"]
    assert resumed(run, Holder(*devices), Holder(*devices * has_run), model) == devices


@pytest.mark.parametrize("was", ["cpu", "cuda:0"])
def test_they_go_where_the_object_now_has_its_own(run, was):
    assert resumed(run, Holder(was), Holder("cuda:1"), was, "cuda:1") == ["cuda:1"]


@pytest.mark.parametrize("now", ["cuda:1", "cpu"])
def test_with_none_of_its_own_they_follow_the_model(run, now):
    assert resumed(run, Holder("cuda:0"), Holder(), "cuda:0", now) == [now]


def test_a_modules_extra_state_returns_to_its_device(run):
    class Scaled(nn.Module):
        scale = None

        def get_extra_state(self):
            return self.scale

        def set_extra_state(self, state):
            self.scale = state

    saved, live = Scaled(), Scaled()
    saved.scale = torch.ones(3, device="cuda:1")
    save_flat(saved, None, run)
    load_flat(live, None, run)
    assert str(live.scale.device) == "cuda:1" and live.scale.eq(1).all()


def resume_elsewhere(run):
    for number, live in enumerate((Holder("sim:1", "cpu"), Holder())):
        found = resumed(f"{run}/{number}", Holder("sim:1", "cpu"), live, "sim:0")
        assert found == ["sim:1", "cpu"]


def test_the_same_holds_on_an_accelerator_that_is_not_cuda(run):
    on_another_accelerator(resume_elsewhere, str(run))


WAYS = {
    "copies": lambda old, saved: old.copy_(saved),
    "moves and copies": lambda old, saved: old.copy_(saved.to(old.device)),
    "keeps": lambda old, saved: saved,
    "clones": lambda old, saved: saved.clone(),
    "deep-copies": lambda old, saved: copy.deepcopy(saved).to(old.device, old.dtype),
    "wraps": lambda old, saved: nn.Parameter(saved),
}


@pytest.mark.parametrize("way", WAYS)
def test_large_ones_are_never_on_the_device_twice_and_share_their_waits(run, way):
    saved, live = (Holder("cuda:1", take=WAYS[way], sizes=[100_000] * 30) for _ in range(2))
    before = torch.cuda.memory_allocated(1)
    with simdev.counting() as counted:
        save_flat(nn.ReLU(), None, run, extra={"holder": saved})
        torch.cuda.reset_peak_memory_stats(1)
        load_flat(nn.ReLU(), None, run, extra={"holder": live})
    assert torch.cuda.max_memory_allocated(1) == before
    assert counted.host_waits <= 8
    assert frozen(live.held) == frozen(saved.held) and set(live.devices()) == {"cuda:1"}


def test_one_that_is_computed_with_goes_there_at_once(run):
    saved, live = (Holder("cuda:1", take=lambda old, saved: saved + old * 0) for _ in range(2))
    assert resumed(run, saved, live) == ["cuda:1"]
