"""Put saved values into the caller's own containers, so that later changes to those are saved."""

import dataclasses
import enum
import typing
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from contextlib import suppress
from functools import cached_property
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmweights.format import containers, plain
from mmweights.state import handlers
from mmweights.tensors import classes, codec, layout


class Refilled(Mapping[str, Any]):
    """A view of the caller's dict. As `extra`, it asks a load to put the saved values there."""

    def __init__(self, extra: MutableMapping[str, Any]) -> None:
        self._extra = extra

    def __getitem__(self, key: str) -> Any:
        return self._extra[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._extra)

    def __len__(self) -> int:
        return len(self._extra)

    @property
    def builders(self) -> codec.Builders:
        """The builders that give saved records and configs the types of the live ones."""
        return {"plain": self._build_typed}

    def _build_typed(self, name: str, data: Any) -> Any:
        with suppress(Exception):  # The class is unknown here, or has other fields by now.
            return plain.rebuild(self._types[name], data)
        return data

    @cached_property
    def _types(self) -> dict[str, type]:
        """The user's classes that the live values have or are declared to hold, by short name."""
        types: dict[str, type] = {}
        for value in containers.walk(dict(self._extra), _parts_with_types):
            _note_type(type(value), types)
        return types

    def refill(self, saved: dict[str, Any], filled: Container[int]) -> None:
        """Put the saved values into the dict. A key that the checkpoint lacks stays as it is.

        `filled` has the ids of the tensors and arrays that the load has filled in place.
        """
        merger = _Merger(filled)
        for key, value in saved.items():
            self._extra[key] = merger.merge(self._extra.get(key), value)


def _parts_with_types(value: Any) -> Iterable[Any]:
    return () if containers.is_simple(value) else classes.held_by(value).values()


def _note_type(kind: Any, types: dict[str, type]) -> None:
    """Add a class to `types`, with those that its fields are declared to hold."""
    for argument in typing.get_args(kind):
        _note_type(argument, types)
    if not isinstance(kind, type) or kind.__module__ == "builtins" or kind.__name__ in types:
        return
    types[kind.__name__] = kind
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        with suppress(Exception):  # A hint may name a class that is out of its reach.
            for hint in typing.get_type_hints(kind).values():
                _note_type(hint, types)


class _Merged(NamedTuple):
    """A live container, and the saved value that it has been given."""

    live: Any  # Holding it keeps its id from being used again.
    saved: Any


class _Merger:
    """The merging of one load's saved values into the live ones.

    Each method returns the value to use: the live one if it could take the saved one's contents,
    and else the saved one.
    """

    def __init__(self, filled: Container[int]) -> None:
        self._filled = filled
        self._merged: dict[int, _Merged] = {}  # By the live container's id.

    def merge(self, live: Any, saved: Any) -> Any:
        """Return the saved value, in the live one's own containers and around its objects."""
        if type(live) in containers.SCALARS or isinstance(live, enum.Enum):
            return saved
        if handlers.for_value(live):
            return live
        if isinstance(live, Tensor | np.ndarray):
            return live if id(live) in self._filled or _has_value_of(live, saved) else saved
        if id(live) in self._merged:  # As in [[]] * 3. It cannot take two different values.
            return live if _are_equal(self._merged[id(live)].saved, saved) else saved
        self._merged[id(live)] = _Merged(live, saved)
        if isinstance(live, tuple):
            return self._merge_tuple(live, saved)
        if isinstance(live, MutableSequence | set):
            return self._merge_collection(live, saved)
        if isinstance(live, MutableMapping):
            return self._merge_mapping(live, saved)
        return self._merge_attributes(live, saved)

    def _merge_items(self, live: Any, saved: Any) -> list[Any]:
        """Return the items of a saved sequence, each merged into the live one at its index."""
        items = list(saved)
        if not containers.is_simple(live):
            for index, (live_item, saved_item) in enumerate(zip(live, saved)):
                items[index] = self.merge(live_item, saved_item)
        return items

    def _merge_tuple(self, live: Any, saved: Any) -> Any:
        if not isinstance(saved, tuple) or containers.is_simple(live):
            return saved
        with suppress(TypeError):  # A named tuple may have other fields by now.
            return plain.rebuild(type(saved), self._merge_items(live, saved))
        return saved

    def _merge_collection(self, live: Any, saved: Any) -> Any:
        """Merge into a list, a deque, a set or a config that is a sequence."""
        if type(saved) not in (type(live), list):
            return saved
        items = saved if isinstance(live, set) else self._merge_items(live, saved)
        try:
            live.clear()
        except Exception:  # A config may be read-only.
            return live if _are_equal(live, saved) else saved
        if isinstance(live, set):
            live.update(items)
        else:
            live.extend(items)
        return live

    def _merge_mapping(self, live: Any, saved: Any) -> Any:
        if not isinstance(saved, Mapping):
            return saved
        live_items = containers.children(live)
        items = dict(containers.children(saved))
        if not containers.is_simple(live):
            for key, item in live_items.items():
                if key in items:
                    items[key] = self.merge(item, items[key])
                elif handlers.for_value(item):
                    items[key] = item  # Under strict=False, the checkpoint may lack an object.
        try:
            if list(live_items) != list(items):
                live.clear()
            for key, item in items.items():
                live[key] = item
        except Exception:  # A config may be read-only, or have fixed keys.
            return live if _are_equal(live, saved) else saved
        return live

    def _merge_attributes(self, live: Any, saved: Any) -> Any:
        """Merge into a dataclass, a namespace, a config or an instance of an allowed class."""
        is_same_kind = type(saved) is type(live) or (type(saved) is dict and plain.has_data(live))
        has_attributes = containers.is_container(live) or plain.has_data(live) or _is_instance(live)
        if not (is_same_kind and has_attributes):
            return saved
        live_fields = classes.held_by(live)
        fields = {
            name: self.merge(live_fields.get(name), value)
            for name, value in classes.held_by(saved).items()
            # A dataclass may have lost a field since.
            if name in live_fields or not dataclasses.is_dataclass(live)
        }
        if _is_instance(live):
            return _fill_instance(live, saved, fields)
        return _fill_record(live, live_fields, fields)


def _is_instance(value: Any) -> bool:
    """Return whether a value was saved as an instance of an allowed class."""
    return not plain.has_data(value) and classes.is_allowed(type(value))


def _fill_record(live: Any, live_fields: Mapping[str, Any], fields: dict[str, Any]) -> Any:
    """Set a record's fields and return it. If it is frozen and they differ, return a new one."""
    try:
        for name, value in fields.items():
            setattr(live, name, value)
    except Exception:  # It is frozen.
        if all(_are_equal(live_fields.get(name), value) for name, value in fields.items()):
            return live
        return plain.rebuild(type(live), {**live_fields, **fields})
    return live


def _fill_instance(live: Any, saved: Any, fields: dict[str, Any]) -> Any:
    """Give an instance the saved one's attributes and return it, unless its state is not those."""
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
    if not (isinstance(live, Tensor) and isinstance(saved, Tensor)):
        return False
    if live.shape != saved.shape or live.dtype != saved.dtype:
        return False
    can_compare = layout.is_plain(live) and layout.is_plain(saved) and not live.is_meta
    return not can_compare or torch.equal(live.cpu(), saved.cpu())


def _are_equal(first: Any, second: Any) -> bool:
    with suppress(Exception):  # Tensors within them have no one answer.
        return first is second or bool(first == second)
    return False
