"""Look into live containers: dicts, lists, deques, namespaces, dataclasses and configs."""

import enum
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Mapping, Set
from itertools import chain
from types import SimpleNamespace
from typing import Any

from mmweights.format import plain

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_NOT_CONTAINERS = (str, bytes, bytearray, memoryview, range, int, float, enum.Enum, Set)


def children(value: Any) -> Mapping[Any, Any]:
    """Return what a value holds, by key, index or attribute. Any other value holds nothing."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, _NOT_CONTAINERS) or not plain.has_data(value):
        return {}
    return children(plain.data_of(value))


def is_simple(value: Any, leaves: Set[Any] = SCALARS) -> bool:
    """Return whether a value is a leaf, or a built-in container of leaves or of tuples of leaves.

    This is far quicker than a visit to each item of a long history.
    """
    if type(value) not in (dict, list, tuple, deque):
        return type(value) in leaves
    items: Collection[Any] = value.values() if type(value) is dict else value
    kinds = set(map(type, items))
    if kinds == {tuple}:
        kinds = set(map(type, chain.from_iterable(items)))
    return kinds <= leaves
