"""Put saved values into the caller's own containers, so that later changes to those are saved."""

import dataclasses
import enum
import typing
from argparse import Namespace
from collections.abc import Container, Iterator, Mapping, MutableMapping, MutableSequence
from contextlib import suppress
from functools import cached_property
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmweights.format import containers, plain
from mmweights.state import handlers
from mmweights.tensors import classes, codec, layout


class Refilled(Mapping[str, Any]):
    """Passed as `extra`, this asks a load to put the saved plain values into the dict it wraps."""

    def __init__(self, whole: MutableMapping[str, Any]) -> None:
        self._whole = whole

    def __getitem__(self, key: str) -> Any:
        return self._whole[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole)

    def __len__(self) -> int:
        return len(self._whole)

    @property
    def builders(self) -> codec.Builders:
        """These give records and configs their types back, where the live values know them."""
        return {"plain": self._typed}

    def _typed(self, name: str, data: Any) -> Any:
        with suppress(Exception):  # The class is unknown here, or has other fields by now.
            return plain.rebuild(self._types[name], data)
        return data

    @cached_property
    def _types(self) -> dict[str, type]:
        found: dict[str, type] = {}
        seen, pending = dict[int, Any](), list(self._whole.values())
        while pending:
            value = pending.pop()
            if id(value) not in seen and not containers.is_simple(value):
                seen[id(value)] = value
                _note_type(type(value), found)
                pending += classes.held_by(value).values()
        return found

    def refill(self, saved: dict[str, Any], filled: Container[int]) -> None:
        """`filled` has the ids of the tensors that the load fills. A key that is new stays."""
        refill = _Refill(filled)
        for key, value in saved.items():
            self._whole[key] = refill.merged(self._whole.get(key), value)


def _note_type(kind: Any, found: dict[str, type]) -> None:
    """Note a class, and those that its fields are declared to hold."""
    for argument in typing.get_args(kind):
        _note_type(argument, found)
    if not isinstance(kind, type) or kind.__module__ == "builtins" or kind.__name__ in found:
        return
    found[kind.__name__] = kind
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        with suppress(Exception):  # A hint may name a class that is out of its reach.
            for hint in typing.get_type_hints(kind).values():
                _note_type(hint, found)


class _Refill:
    def __init__(self, filled: Container[int]) -> None:
        self._filled = filled
        self._given: dict[int, tuple[Any, Any]] = {}  # Each live container and its saved value.

    def merged(self, live: Any, saved: Any) -> Any:
        """Return the saved value, in the live one's own containers and around its objects."""
        if type(live) in containers.SCALARS or isinstance(live, enum.Enum):
            return saved
        if handlers.for_value(live):
            return live
        if isinstance(live, Tensor | np.ndarray):
            return live if id(live) in self._filled or _has_value_of(live, saved) else saved
        if id(live) in self._given:  # As in [[]] * 3. It cannot take two different values.
            return live if _are_equal(self._given[id(live)][1], saved) else saved
        self._given[id(live)] = live, saved
        if isinstance(live, tuple):
            return self._tuple(live, saved)
        if isinstance(live, MutableSequence | set):
            return self._sequence(live, saved)
        if isinstance(live, MutableMapping):
            return self._mapping(live, saved)
        return self._record(live, saved)

    def _items(self, live: Any, saved: Any) -> list[Any]:
        items = list(saved)
        if not containers.is_simple(live):
            items[: len(live)] = map(self.merged, live, saved)
        return items

    def _tuple(self, live: Any, saved: Any) -> Any:
        if not isinstance(saved, tuple) or containers.is_simple(live):
            return saved
        with suppress(TypeError):  # A named tuple may have other fields by now.
            return plain.rebuild(type(saved), self._items(live, saved))
        return saved

    def _sequence(self, live: Any, saved: Any) -> Any:
        if type(saved) not in (type(live), list):
            return saved
        items = saved if isinstance(live, set) else self._items(live, saved)
        try:
            live.clear()
        except Exception:  # A config may be read-only.
            return live if _are_equal(live, saved) else saved
        (live.update if isinstance(live, set) else live.extend)(items)
        return live

    def _mapping(self, live: Any, saved: Any) -> Any:
        if not isinstance(saved, Mapping):
            return saved
        held = containers.children(live)
        items = dict(containers.children(saved))
        if not containers.is_simple(live):
            items |= {key: self.merged(held[key], items[key]) for key in held.keys() & items.keys()}
            # Under strict=False, the caller may have an object that the checkpoint lacks.
            items |= {k: v for k, v in held.items() if k not in items and handlers.for_value(v)}
        try:
            if list(held) != list(items):
                live.clear()
            for key, item in items.items():
                live[key] = item
        except Exception:  # A config may be read-only, or have fixed keys.
            return live if _are_equal(live, saved) else saved
        return live

    def _record(self, live: Any, saved: Any) -> Any:
        """Fill a dataclass, a namespace, a config or an instance of an allowed class."""
        is_namespace = isinstance(live, Namespace | SimpleNamespace)
        is_same_kind = type(saved) is type(live) or (type(saved) is dict and plain.has_data(live))
        if not is_same_kind or not (is_namespace or plain.has_data(live) or _is_instance(live)):
            return saved
        held, found = classes.held_by(live), classes.held_by(saved)
        names = found.keys() & held.keys() if dataclasses.is_dataclass(live) else found.keys()
        fields = {name: self.merged(held.get(name), found[name]) for name in names}
        if _is_instance(live):
            return _filled_instance(live, saved, fields)
        try:
            for name, value in fields.items():
                setattr(live, name, value)
        except Exception:  # It is frozen.
            if all(_are_equal(held.get(name), value) for name, value in fields.items()):
                return live
            return plain.rebuild(type(live), {**held, **fields})
        return live


def _is_instance(value: Any) -> bool:
    return not plain.has_data(value) and classes.is_allowed(type(value))


def _filled_instance(live: Any, saved: Any, fields: dict[str, Any]) -> Any:
    """Give an instance the saved one's attributes, unless its state is more than those."""
    slots = [name for kind in type(live).__mro__ for name in _slots_of(kind)]
    if not (fields or slots) and getattr(saved, "__dict__", None) != {}:
        return saved
    for name in slots:
        if hasattr(saved, name):
            object.__setattr__(live, name, getattr(saved, name))
    if hasattr(live, "__dict__"):
        vars(live).update(fields)
    return live


def _slots_of(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if isinstance(member, MemberDescriptorType)]


def _has_value_of(live: Any, saved: Any) -> bool:
    """Return whether a tensor that was not filled, as it is a weight, has the saved value."""
    is_same_kind = isinstance(live, Tensor) and isinstance(saved, Tensor)
    if not is_same_kind or (live.shape, live.dtype) != (saved.shape, saved.dtype):
        return False
    can_compare = layout.is_plain(live) and layout.is_plain(saved) and not live.is_meta
    return not can_compare or torch.equal(live.cpu(), saved.cpu())


def _are_equal(first: Any, second: Any) -> bool:
    with suppress(Exception):  # Tensors within them have no one answer.
        return first is second or bool(first == second)
    return False
