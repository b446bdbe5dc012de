"""Look into live containers, and copy them: dicts, lists, deques, namespaces, dataclasses, configs.

A config is any other mapping or sequence, such as OmegaConf's or Lightning's AttributeDict. Sets,
strings and enum members count as single values. Code that walks a nested value asks this module
what each part holds, so that all such walks agree.
"""

import copy
import dataclasses
import enum
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain
from types import SimpleNamespace
from typing import Any

from mmweights.format import plain
from mmweights.format.records import MAX_NESTING

SCALARS = frozenset({type(None), bool, int, float, str, bytes})

_DICTS = (dict, OrderedDict, defaultdict, Counter)
_NAMESPACES = (Namespace, SimpleNamespace)
_SEQUENCES = (list, tuple, deque)
_STANDARD = frozenset({*_DICTS, *_SEQUENCES, *_NAMESPACES})
_SINGLE_VALUES = (str, bytes, bytearray, memoryview, range, int, float, enum.Enum, Set)


def is_container(value: Any) -> bool:
    """Return whether a value is a container of any kind, even an empty one."""
    if is_standard(value) or isinstance(value, _NAMESPACES):
        return True
    return not isinstance(value, _SINGLE_VALUES) and plain.has_data(value)


def is_standard(value: Any) -> bool:
    """Return whether a value is one of Python's own containers, and not of a subclass."""
    return type(value) in _STANDARD


def children(value: Any) -> Mapping[Any, Any]:
    """Return what a container holds, by key, index or attribute. Any other value holds nothing.

    The result may be the container itself, so do not change it.
    """
    if isinstance(value, dict):
        return value
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, _NAMESPACES):
        return vars(value)
    if not is_container(value):
        return {}
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return children(plain.data_of(value))


def child_values(value: Any) -> Collection[Any]:
    """Return what `children` does, without the keys. For a long list, this takes no memory."""
    return value if isinstance(value, _SEQUENCES) else children(value).values()


def stored_values(value: Any) -> Collection[Any]:
    """Return the `child_values` of a dict, list, tuple, deque or namespace, and of nothing else.

    Use this for values that nobody asked to save. Another mapping or sequence may be a whole
    dataset, which reads its items from a disk.
    """
    return child_values(value) if isinstance(value, (dict, *_SEQUENCES, *_NAMESPACES)) else ()


def map_children(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of a container with `function` applied to each child, one level down.

    Any other value is returned as it is. See `with_children` for the type of the copy.
    """
    if not is_container(value):
        return value
    return with_children(value, {key: function(child) for key, child in children(value).items()})


def with_children(container: Any, new: Mapping[Any, Any]) -> Any:
    """Return a copy of a container that holds `new`, which has the keys of its `children`.

    Python's own containers keep their types. A dataclass, a config or a named tuple becomes the
    dict, list or tuple that a checkpoint would give back. A tuple that would not change is kept.
    """
    if type(container) in _DICTS:
        result = copy.copy(container)  # This keeps a defaultdict's factory.
        for key, child in new.items():
            result[key] = child
        return result
    if isinstance(container, _NAMESPACES):
        result = copy.copy(container)
        vars(result).update(new)
        return result
    if isinstance(container, tuple):
        is_unchanged = all(new[index] is child for index, child in enumerate(container))
        return container if is_unchanged else tuple(new.values())
    if isinstance(container, deque):
        return deque(new.values(), container.maxlen)
    if isinstance(container, Sequence) and not dataclasses.is_dataclass(container):
        return list(new.values())
    return dict(new)


def walk(value: Any, parts_of: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Yield a value and everything within it but scalars, depth first, down to MAX_NESTING levels.

    `parts_of` says what one value holds. It is asked only once about each, so the walk is short
    even for a value that contains itself, or that refers to one part many times.
    """
    opened: dict[int, Any] = {}  # By id. Holding the values keeps their ids from being used again.
    levels = [iter([value])]
    while levels:
        for part in levels[-1]:
            if type(part) in SCALARS:
                continue
            yield part
            if id(part) not in opened and len(levels) <= MAX_NESTING:
                opened[id(part)] = part
                levels.append(iter(parts_of(part)))
                break
        else:
            levels.pop()


def is_simple(value: Any, leaves: Set[Any] = SCALARS) -> bool:
    """Return whether a value is a leaf, or a built-in container of leaves or of tuples of leaves.

    `leaves` are types. This is far quicker than a visit to each item of a long history.
    """
    if type(value) not in (dict, list, tuple, deque):
        return type(value) in leaves
    items: Collection[Any] = value.values() if type(value) is dict else value
    kinds = set(map(type, items))
    if kinds == {tuple}:
        kinds = set(map(type, chain.from_iterable(items)))
    return kinds <= leaves
