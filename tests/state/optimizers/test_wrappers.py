"""Wrappers around optimizers, in the shapes that people write by hand."""

import copy

import pytest
import torch
from torch import nn

from mmweights import CheckpointWarning, load_flat, save_flat
from tests.state.resuming import refused
from tests.support import frozen, state_of


class Nested:
    def __init__(self, parameters):
        self.inner, self.count = torch.optim.AdamW(parameters), 0

    def step(self):
        self.count += 1
        self.inner.param_groups[0]["lr"] = 0.1 / self.count
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        self.inner.load_state_dict(state["inner"])


class TakenApart(Nested):
    def state_dict(self):
        return (*self.inner.state_dict().values(), self.count)

    def load_state_dict(self, state):
        self.count = state[2]
        self.inner.load_state_dict({"state": state[0], "param_groups": state[1]})


class Beside(Nested):
    param_groups = property(lambda self: self.inner.param_groups)

    def state_dict(self):
        fast, groups = self.inner.state_dict().values()
        return {"fast": fast, "param_groups": groups, "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        self.inner.load_state_dict({**state, "state": state["fast"]})


class Attributes(Nested):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Forgetful(Attributes):
    def state_dict(self):
        return {"count": self.count}


class Copied(Nested):
    def state_dict(self):
        return copy.deepcopy(super().state_dict())


class Scheduled(Nested):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.sched = torch.optim.lr_scheduler.StepLR(self.inner, 2)

    def state_dict(self):
        return {**super().state_dict(), "sched": self.sched.state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.sched.load_state_dict(state["sched"])


class Derived(torch.optim.AdamW):
    def state_dict(self):
        return {"base": super().state_dict(), "version": 1}

    def load_state_dict(self, state):
        super().load_state_dict(state["base"])


def build(kind, seed, direction=1):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))  # All of one shape.
    return model, kind([*model.parameters()][::direction])


def trained(model, opt):
    for _ in range(3):
        model(torch.eye(4)).square().sum().backward()
        opt.step()
        model.zero_grad()
    return state_of(model)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("kind", [Nested, TakenApart, Beside, Attributes, Forgetful, Scheduled])
def test_state_follows_its_parameter(run, kind, direction):
    first = build(kind, 0)
    trained(*first)
    save_flat(*first, run)
    model, opt = build(kind, 1, direction)
    load_flat(model, opt, run)
    assert opt.inner.param_groups[0]["params"][0] is [*model.parameters()][::direction][0]
    assert trained(model, opt) == trained(*first)


@pytest.mark.parametrize("kind", [Nested, TakenApart, Beside])
def test_it_does_so_in_extra_too(run, kind):
    first = build(kind, 0)
    trained(*first)
    save_flat(first[0], None, run, extra={"opt": first[1]})
    model, opt = build(kind, 1, -1)
    load_flat(model, None, run, extra={"opt": opt})
    assert trained(model, opt) == trained(*first)


def test_another_order_is_refused_where_the_state_cannot_follow(run):
    first = build(Copied, 0)
    trained(*first)
    save_flat(*first, run)
    model, opt = build(Copied, 1, -1)
    with refused("by position", model):
        load_flat(model, opt, run)


def test_an_inner_optimizer_that_its_owner_leaves_out_is_restored_or_named(run, tmp_path):
    first = build(Forgetful, 0)
    trained(*first)
    save_flat(first[0], None, run, extra={"opt": first[1]})
    torch.save({"model": first[0].state_dict(), "opt": first[1].state_dict()}, tmp_path / "old.pt")
    model, opt = build(Forgetful, 1)
    load_flat(model, None, run, extra={"opt": opt})
    assert frozen(opt.inner.state_dict()) == frozen(first[1].inner.state_dict())
    model, opt = build(Forgetful, 1)
    with pytest.warns(CheckpointWarning, match="AdamW inside extra.opt starts afresh"):
        load_flat(model, opt, tmp_path / "old.pt")
    save_flat(model, opt.inner, run, extra={"schedule": opt})
    load_flat(model, opt.inner, run, extra={"schedule": opt})


def test_an_inner_optimizer_that_a_file_holds_only_as_a_placeholder_is_an_error(tmp_path):
    model, opt = build(Attributes, 0)
    torch.save({"model": model.state_dict(), "opt": opt.state_dict()}, tmp_path / "old.pt")
    with pytest.warns(CheckpointWarning), refused("needs torch.optim.adamw.AdamW", model):
        load_flat(model, opt, tmp_path / "old.pt")


@pytest.mark.parametrize("kind", [Nested, Beside, Derived])
def test_its_state_is_found_in_a_file_under_any_key(tmp_path, kind):
    first = build(kind, 0)
    trained(*first)
    torch.save({"model": first[0].state_dict(), "mine": first[1].state_dict()}, tmp_path / "old.pt")
    second = build(kind, 1)
    load_flat(*second, tmp_path / "old.pt")
    assert trained(*second) == trained(*first)
