"""Buffers that are not persistent, modes, and optimizers within objects."""

import copy

import pytest
import torch
from torch import nn

from mmweights import CheckpointError, CheckpointWarning, load_flat, save_flat
from mmweights.store.manifests import read_manifest
from tests.state.resuming import assert_exact, refused
from tests.support import state_of, tiny_model, tiny_run, train


class Rotary(nn.Module):
    def __init__(self, base=10.0, length=4):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("angles", base ** -torch.arange(float(length)), persistent=False)
        self.register_buffer("large", torch.ones(1 << 19), persistent=False)
        self.register_buffer("view", self.layer.bias.detach()[:2], persistent=False)


def with_optimizer(model):
    return model, torch.optim.SGD(model.parameters())


def test_a_resume_restores_small_buffers_that_are_not_persistent(run):
    model = Rotary()
    saved = save_flat(*with_optimizer(model), run, extra={"ema": copy.deepcopy(model)})
    assert sum(file.stat().st_size for file in saved.path.iterdir()) < 1 << 20
    resumed, ema = Rotary(base=2.0), Rotary(base=2.0)
    load_flat(*with_optimizer(resumed), run, extra={"ema": ema})
    assert resumed.angles.tolist() == ema.angles.tolist() == model.angles.tolist()


@pytest.mark.parametrize("key", [int, torch.tensor])
def test_a_cache_is_not_restored_without_the_number_that_it_was_made_for(run, key):
    def built(length):
        model = Rotary(base=float(length))
        model.cached_length = key(length)
        return model

    save_flat(*with_optimizer(built(48)), run)
    with pytest.warns(CheckpointWarning, match=r"angles \(see cached_length\)"):
        resumed = built(16)
        load_flat(*with_optimizer(resumed), run)
    assert torch.equal(resumed.angles, built(16).angles)
    for io in ("auto", "plain"):
        load_flat(*with_optimizer(built(48)), run, io=io)


def test_a_load_of_weights_fills_only_those_that_have_no_values(run):
    save_flat(*with_optimizer(Rotary()), run)
    other = Rotary(base=2.0)
    load_flat(other, None, run)
    assert torch.equal(other.angles, Rotary(base=2.0).angles)
    longer = Rotary(length=8)
    load_flat(*with_optimizer(longer), run)
    assert torch.equal(longer.angles, Rotary(length=8).angles)
    with torch.device("meta"):
        empty = Rotary()
    del empty.large, empty.view
    load_flat(empty, None, run, assign=True)
    assert torch.equal(empty.angles, Rotary().angles)


@pytest.mark.parametrize("place", ["opt", "extra"])
def test_a_schedule_free_wrapper_resumes_in_its_mode(run, place):
    schedulefree = pytest.importorskip("schedulefree")

    def build(seed):
        model = tiny_model(seed)
        opt = schedulefree.ScheduleFreeWrapper(torch.optim.SGD(model.parameters(), 0.1))
        return (model, opt, {}) if place == "opt" else (model, None, {"opt": opt})

    def step(model, opt, extra):
        (opt or extra["opt"]).train()
        train(model, opt or extra["opt"])

    assert_exact(run, build, step)
    assert read_manifest(next(run.glob("*/manifest.msgpack"))).version == 3


def test_a_merged_adapter_is_neither_saved_nor_loaded_into(run):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["1"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), config)
    save_flat(model, None, run)
    model.merge_adapter()
    with pytest.raises(CheckpointError, match="unmerge_adapter"):
        save_flat(model, None, run)
    with refused("its adapter is merged", model):
        load_flat(model, None, run)
    model.unmerge_adapter()
    assert save_flat(model, None, run).step == 2


class Agent:
    """Holds an optimizer, of which its state_dict says nothing."""

    def __init__(self, optimizer):
        self.optimizers, self.updates = [optimizer], 0

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]


def test_an_optimizer_within_an_object_resumes_with_the_generators(run):
    def build(seed):
        model, opt = tiny_run(seed)
        return model, None, {"agent": Agent(opt)}

    def step(model, _, extra):
        train(model, *extra["agent"].optimizers)
        return state_of(*extra["agent"].optimizers)

    model, _, extra = assert_exact(run, build, step)
    save_flat(model, None, run, keep=1)
    assert (
        load_flat(model, None, run, step=3, extra=extra).step == 3
    )  # It stayed, as it can resume.
    extra["agent"].optimizers.clear()
    with refused("more optimizers inside", model):
        load_flat(model, None, run, step=3, extra=extra)


def test_one_that_is_also_passed_is_stored_once(run):
    model, opt = tiny_run(steps=1)
    saved = save_flat(model, opt, run, extra={"agent": Agent(opt)})
    assert read_manifest(saved.path / "manifest.msgpack").version == 1
