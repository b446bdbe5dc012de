"""Every walk over a nested value sees the same containers."""

import enum
from argparse import Namespace
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch

from mmweights.format import containers
from mmweights.tensors.layout import tensors_in

Pair = namedtuple("Pair", "first")
Colour = enum.Enum("Colour", {"RED": (1, 0)})


@dataclass
class Config:
    a: object


# Each makes a container with one child. With it goes the type that a copy has.
KINDS = {
    "dict": (lambda child: {"a": child}, dict),
    "OrderedDict": (lambda child: OrderedDict(a=child), OrderedDict),
    "defaultdict": (lambda child: defaultdict(list, a=child), defaultdict),
    "Counter": (lambda child: Counter(a=child), Counter),
    "list": (lambda child: [child], list),
    "tuple": (lambda child: (child,), tuple),
    "deque": (lambda child: deque([child], 3), deque),
    "Namespace": (lambda child: Namespace(a=child), Namespace),
    "SimpleNamespace": (lambda child: SimpleNamespace(a=child), SimpleNamespace),
    "named tuple": (Pair, tuple),
    "dataclass": (Config, dict),
    "other mapping": (lambda child: UserDict(a=child), dict),
    "other sequence": (lambda child: UserList([child]), list),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_has_the_new_children_and_the_original_keeps_its_own(kind):
    make, copied_type = KINDS[kind]
    original = make(1)
    copied = containers.map_children(original, lambda child: child + 1)
    assert type(copied) is copied_type
    assert list(containers.child_values(copied)) == [2]
    assert list(containers.child_values(original)) == [1]
    assert containers.children(copied).keys() == containers.children(original).keys()


def test_a_copy_keeps_the_settings_of_its_container():
    assert containers.map_children(deque([1], 3), str).maxlen == 3
    assert containers.map_children(defaultdict(list), str).default_factory is list


@pytest.mark.parametrize("value", ["text", b"bytes", {1}, range(3), Colour.RED, None, print])
def test_a_single_value_has_no_children_and_is_not_copied(value):
    assert containers.children(value) == {}
    assert containers.map_children(value, str) is value


def test_a_config_with_an_unset_value_gives_its_text():
    omegaconf = pytest.importorskip("omegaconf")
    config = omegaconf.OmegaConf.create({"seed": "???", "sizes": [1, 2]})

    def to_plain(value):
        return containers.map_children(value, to_plain)

    plain = to_plain(config)
    assert plain == {"seed": "???", "sizes": [1, 2]}
    assert type(plain["sizes"]) is list


def test_a_field_that_was_never_set_is_no_child():
    @dataclass
    class Partly:
        given: int
        later: int = field(init=False)

    assert containers.children(Partly(1)) == {"given": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_tensors_are_found_in_order_in_any_container(kind):
    make, _ = KINDS[kind]
    tensors = [torch.ones(1) for _ in range(3)]
    found = tensors_in([tensors[0], make([tensors[1]]), tensors[2]])
    assert list(map(id, found)) == list(map(id, tensors))


def test_a_walk_opens_each_container_once():
    value = []
    value.append(value)
    for _ in range(40):
        value = [value, value]
    opened = []

    def parts_of(container):
        opened.append(container)
        return container

    list(containers.walk(value, parts_of))
    assert len(opened) == 41
