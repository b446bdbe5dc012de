"""Objects and tensors in `extra` are restored where they are, in any container."""

from argparse import Namespace
from collections import UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from mmweights import CheckpointError, load_flat, save_flat
from mmweights.tensors.loader import Loader
from tests.support import flip


@dataclass(unsafe_hash=True)
class Patience:
    left: int

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


@dataclass
class Record:
    item: object


class Allowed:
    def __init__(self, item):
        self.item = item


def deep(item):
    for _ in range(20):
        item = [item]
    return item


CONTAINERS = [
    lambda item: Namespace(item=item),
    lambda item: SimpleNamespace(item=item),
    lambda item: deque([1, item]),
    lambda item: defaultdict(list, item=item),
    lambda item: UserDict(item=item),
    lambda item: namedtuple("Pair", "a b")(1, item),
    lambda item: [(1, item)],
    Record,
    Allowed,
    deep,
]


@pytest.fixture(autouse=True)
def allowed():
    with torch.serialization.safe_globals([Allowed]):
        yield


@pytest.mark.parametrize("hold", CONTAINERS)
def test_an_object_is_restored_in_any_container(run, hold):
    model = nn.Linear(1, 1)
    save_flat(model, None, run, extra={"held": hold(Patience(5))})
    patience = Patience(0)
    load_flat(model, None, run, extra={"held": hold(patience)})
    assert patience.left == 5


def test_one_with_no_key_to_go_by_is_refused(run):
    with pytest.raises(CheckpointError, match="in a set"):
        save_flat(nn.Linear(1, 1), None, run, extra={"held": {Patience(5)}})


@pytest.mark.parametrize("hold", CONTAINERS)
@pytest.mark.parametrize("kind", ["tensor", "bfloat16", "array", "records"])
def test_bulk_data_is_read_straight_into_the_live_memory(run, hold, kind, monkeypatch):
    def make(value, dtype=torch.float32):
        if kind == "records":
            return np.full(9000, value, [("a", "u2"), ("b", "f4")])
        tensor = torch.full((9000,), value, dtype=dtype)
        return tensor.numpy() if kind == "array" else tensor

    model = nn.Linear(1, 1)
    save_flat(model, None, run, extra={"held": hold(make(2))})
    live = make(0, torch.bfloat16 if kind == "bfloat16" else torch.float32)
    monkeypatch.delattr(Loader, "new")  # Which would make the second copy.
    load_flat(model, None, run, extra={"held": hold(live)})
    assert live.tolist() == make(2).tolist()


def test_damage_leaves_bulk_data_as_it_was(run):
    model = nn.Linear(1, 1)
    saved = save_flat(model, None, run, extra={"data": torch.ones(9000)})
    flip(next(saved.path.glob("extra-*")), 30_000)
    with pytest.raises(CheckpointError, match="damaged"):
        live = torch.zeros(9000)
        load_flat(model, None, run, extra={"data": live})
    assert not live.any()
