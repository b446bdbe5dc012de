"""A value that refers to its parts without end is refused at once. Ordinary sharing is saved."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from mmweights import Checkpointer, CheckpointError, load, load_flat, save, save_flat
from mmweights.format import sharing
from tests.support import tiny_run


@dataclass
class Fork:
    left: object
    right: object


class Instance:
    def __init__(self, left, right):
        self.left = left
        self.right = right


class Stateful:
    def __init__(self, *parts):
        self.parts = list(parts)

    def state_dict(self):
        return {"parts": self.parts}

    def load_state_dict(self, state):
        self.parts = state["parts"]


class Wrapper(Stateful):
    """An optimizer whose state_dict has a layout of its own."""

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "parts": self.parts}


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def object_array(left, right):
    array = np.empty(2, object)
    array[0] = left
    array[1] = right
    return array


def doubled(pair=lambda left, right: [left, right], leaf=0, times=40):
    value = leaf
    for _ in range(times):
        value = pair(value, value)
    return value


def refused(where):
    return pytest.raises(CheckpointError, match=rf"{where}.*same parts too many times")


PAIRS = {
    "list": lambda left, right: [left, right],
    "dict": lambda left, right: {"a": left, "b": right},
    "deque": lambda left, right: deque([left, right]),
    "by two ways": lambda left, right: ([left], [right]),
    "dataclass": Fork,
    "instance": Instance,
    "object array": object_array,
}


@pytest.mark.parametrize("kind", PAIRS)
def test_any_kind_of_container_is_refused(run, kind):
    value = doubled(PAIRS[kind])
    with torch.serialization.safe_globals([Instance]):
        with refused("tree"):
            save(value, run)
        with refused(r"extra\.x"):
            save_flat(nn.Linear(1, 1), path=run, extra={"x": value})
    assert not run.exists()


@pytest.mark.parametrize("leaf", [torch.ones(1), [0.0] * 100_000], ids=["tensor", "long list"])
def test_any_kind_of_leaf_is_refused(run, leaf):
    with refused("tree"):
        save(doubled(leaf=leaf), run)


def in_extra():
    return *tiny_run(steps=1), {"x": doubled()}


def in_an_object():
    return *tiny_run(steps=1), {"x": Stateful(doubled())}


def through_objects():
    return *tiny_run(steps=1), {"x": doubled(Stateful, times=30)}  # Each takes three levels.


def in_optimizer_state():
    model, opt = tiny_run(steps=1)
    opt.state[model[1].weight]["x"] = doubled()
    return model, opt, {}


def in_a_wrapper():
    model, opt = tiny_run(steps=1)
    wrapper = Wrapper(doubled())
    wrapper.inner = opt
    return model, wrapper, {}


def in_a_module():
    model = WithExtraState(1, 1)
    model.notes = doubled()
    return model, None, {}


@pytest.mark.parametrize(
    "build",
    [in_extra, in_an_object, through_objects, in_optimizer_state, in_a_wrapper, in_a_module],
)
def test_a_save_and_a_checkpointer_refuse_it_wherever_it_is(run, build):
    model, opt, extra = build()
    with refused(""):
        save_flat(model, opt, run, extra=extra)
    with refused(""), Checkpointer(model, opt, run, extra=extra):
        pytest.fail("the block was entered")


def test_a_load_refuses_it_in_extra(run):
    save_flat(*tiny_run(), run, extra={"x": [0, 0]})
    with refused(r"extra\.x"):
        load_flat(*tiny_run(), run, extra={"x": doubled()})


def test_a_load_replaces_it_in_the_state_of_an_object_or_an_optimizer(run):
    model, opt = tiny_run(steps=1)
    opt.state[model[1].weight]["x"] = [1]
    save_flat(model, opt, run, extra={"x": Stateful(Fork(1, 2))})
    opt.state[model[1].weight]["x"] = doubled()
    live = Stateful(Fork(0, 0), doubled())
    load_flat(model, opt, run, extra={"x": live})
    assert opt.state[model[1].weight]["x"] == [1]
    assert live.parts == [Fork(1, 2)]


def test_a_load_gets_through_containers_that_all_hold_each_other(run):
    lists = [[] for _ in range(14)]
    for each in lists:
        each += lists
    save_flat(*tiny_run(), run, extra={"x": 1})
    assert load_flat(*tiny_run(), run, extra={"x": lists}).extra == {"x": 1}


@pytest.mark.parametrize("item", [0.5, {"loss": 0.5}], ids=["floats", "dicts"])
def test_a_list_that_is_referred_to_hundreds_of_times_is_saved(run, item):
    value = [[item] * 300] * 400
    save(value, run)
    assert load(run) == value


def test_the_limit_leaves_room_for_hundreds_of_references_to_a_long_list():
    assert not sharing.is_excessive([[0.5] * 100_000] * 400, list)
