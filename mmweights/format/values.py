"""Encode plain values as manifest nodes, and decode them again, with no pickle.

None, booleans, 64-bit integers, floats, strings, bytes and string-keyed dicts are themselves.
Anything else is an array `[tag, *fields]`. Decoding builds only the types in the table below,
whatever a manifest names. Layers above add tags of their own, such as "tensor".
"""

import datetime as dt
import pathlib
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import partial
from itertools import repeat
from math import isfinite
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from mmweights.errors import CheckpointError, ManifestError, printable
from mmweights.format import containers, nodes, plain, sharing
from mmweights.format.containers import SCALARS
from mmweights.format.nodes import DICT_TAGS
from mmweights.format.nodes import children as children
from mmweights.format.nodes import renumber as renumber
from mmweights.format.nodes import tensor_row as tensor_row
from mmweights.format.records import MAX_NESTING, Node

# A value taken apart: a tag, and then fields that have yet to be encoded.
Parts = tuple[Any, ...]
# Takes a value of a type that the table lacks, and its key path. Returns None if it does not know
# the type either.
Hook = Callable[[Any, str], Parts | None]
# For each further tag, a function that builds a value from its decoded fields.
Builders = Mapping[str, Callable[..., Any]]

# A hook's answer for a value that is stored elsewhere. None takes its place.
OMITTED: Parts = ("omitted",)
# The tags that version 1 of the format lacks.
NEW_TAGS = {"instance", "subclass", "placeholder", "wrapped", "numpy.objects"}

_NATIVE = SCALARS - {int}  # Msgpack holds every value of these types.
_SMALLEST_INT = -(2**63)
_LARGEST_INT = 2**64 - 1
_FACTORIES = {
    kind.__name__: kind for kind in (list, dict, set, tuple, int, float, str, bool, Counter)
}


class Encoded(tuple[Any, ...]):
    """A node that is ready, which a hook may return or a value may hold."""


class _Type(NamedTuple):
    """How the values of one Python type are stored."""

    kind: type
    fields_of: Callable[[Any], Iterable[Any]]
    build: Callable[..., Any]  # Takes the fields.


def _keys_and_values(mapping: Mapping[Any, Any]) -> list[Any]:
    return [item for pair in mapping.items() for item in pair]


def _build_dict(*keys_and_values: Any) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


def _ordered_dict_fields(mapping: OrderedDict[Any, Any]) -> list[Any]:
    # A module's state_dict carries the versions of its layers in this attribute.
    return [vars(mapping).get("_metadata"), *_keys_and_values(mapping)]


def _build_ordered_dict(metadata: Any, *keys_and_values: Any) -> OrderedDict[Any, Any]:
    result = OrderedDict(_build_dict(*keys_and_values))
    if metadata is not None:
        vars(result)["_metadata"] = metadata
    return result


def _defaultdict_fields(mapping: defaultdict[Any, Any]) -> list[Any]:
    names = (name for name, kind in _FACTORIES.items() if kind is mapping.default_factory)
    # A factory that is not in the table goes on to be refused like any other function.
    factory = next(names, mapping.default_factory)
    return [factory, *_keys_and_values(mapping)]


def _build_defaultdict(factory: Any, *keys_and_values: Any) -> defaultdict[Any, Any]:
    if factory and not callable(factory):
        factory = _FACTORIES[factory]
    return defaultdict(factory, _build_dict(*keys_and_values))


def _build_fraction(numerator: int, denominator: int) -> Fraction:
    # Adding 0 refuses a string, from which Fraction would work out a number of any size.
    return Fraction(numerator + 0, denominator + 0)


def _build_namespace(attributes: dict[str, Any]) -> Namespace:
    result = Namespace()
    vars(result).update(attributes)
    return result


def _clock_fields(moment: dt.time | dt.datetime) -> list[Any]:
    return [moment.replace(tzinfo=None).isoformat(), moment.tzinfo, moment.fold]


def _build_clock(kind: Any, text: str, zone: dt.tzinfo | None, fold: int) -> Any:
    return kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _text_fields(value: Any) -> list[str]:
    return [str(value)]


def _bounds_fields(value: range | slice) -> list[Any]:
    return [value.start, value.stop, value.step]


_TYPES: dict[str, _Type] = {  # By tag.
    "list": _Type(list, iter, lambda *items: list(items)),
    "tuple": _Type(tuple, iter, lambda *items: items),
    "set": _Type(set, iter, lambda *items: set(items)),
    "frozenset": _Type(frozenset, iter, lambda *items: frozenset(items)),
    "deque": _Type(
        deque, lambda items: [items.maxlen, *items], lambda maxlen, *items: deque(items, maxlen)
    ),
    "dict": _Type(dict, _keys_and_values, _build_dict),
    "OrderedDict": _Type(OrderedDict, _ordered_dict_fields, _build_ordered_dict),
    "Counter": _Type(Counter, _keys_and_values, lambda *items: Counter(_build_dict(*items))),
    "defaultdict": _Type(defaultdict, _defaultdict_fields, _build_defaultdict),
    "int": _Type(int, lambda number: [f"{number:x}"], lambda digits: int(digits, 16)),
    "complex": _Type(complex, lambda number: [number.real, number.imag], complex),
    "bytearray": _Type(
        bytearray, lambda data: [bytes(data)], lambda data: bytearray(memoryview(data))
    ),
    "range": _Type(range, _bounds_fields, range),
    "slice": _Type(slice, _bounds_fields, slice),
    "Decimal": _Type(Decimal, _text_fields, Decimal),
    "Fraction": _Type(Fraction, Fraction.as_integer_ratio, _build_fraction),
    "UUID": _Type(UUID, lambda uuid: [uuid.hex], UUID),
    "Path": _Type(type(pathlib.Path()), lambda path: [path.as_posix()], pathlib.Path),
    "PurePosixPath": _Type(pathlib.PurePosixPath, _text_fields, pathlib.PurePosixPath),
    "PureWindowsPath": _Type(pathlib.PureWindowsPath, _text_fields, pathlib.PureWindowsPath),
    "Namespace": _Type(Namespace, lambda space: [vars(space)], _build_namespace),
    "SimpleNamespace": _Type(
        SimpleNamespace, lambda space: [vars(space)], lambda fields: SimpleNamespace(**fields)
    ),
    "date": _Type(dt.date, lambda date: [date.isoformat()], dt.date.fromisoformat),
    "time": _Type(dt.time, _clock_fields, partial(_build_clock, dt.time)),
    "datetime": _Type(dt.datetime, _clock_fields, partial(_build_clock, dt.datetime)),
    "timedelta": _Type(
        dt.timedelta, lambda span: [span.days, span.seconds, span.microseconds], dt.timedelta
    ),
    "timezone": _Type(dt.timezone, lambda zone: zone.__getinitargs__(), dt.timezone),
    # A zone that was read from a file has no key. A method takes its place, and is refused.
    "ZoneInfo": _Type(ZoneInfo, lambda zone: [zone.key or zone.utcoffset], ZoneInfo),
}
_TAGS = {entry.kind: tag for tag, entry in _TYPES.items()}


def refuse(path: str, reason: str) -> CheckpointError:
    """Return the error for a value that cannot be saved."""
    return CheckpointError(f"cannot save {printable(path)}: {reason}")


def check_depth(depth: int, path: str) -> None:
    """Raise if a container within so many others would be nested too deep to decode."""
    if depth >= MAX_NESTING:
        raise refuse(path[:200], f"it is nested over {MAX_NESTING} levels deep, or contains itself")


def check_sharing(value: Any, path: str, parts_of: sharing.PartsOf) -> None:
    """Raise if a value refers to the same parts so often that it cannot be written out."""
    if sharing.is_excessive(value, parts_of):
        raise refuse(path, sharing.REASON)


def type_name(value: Any) -> str:
    """Return the full name of a value's class, for a message."""
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def how_to_allow(name: str) -> str:
    """Return the advice on allowing the class of this name, for a message."""
    return f"call torch.serialization.add_safe_globals([{name.rpartition('.')[2]}])"


def encode(value: Any, path: str, hook: Hook, depth: int = 0, peek: Hook | None = None) -> Node:
    """Return a node that shares nothing mutable with `value`.

    Args:
        path: The value's key path, for messages.
        hook: Takes apart the values of further types.
        depth: How many containers the node will lie within when it is decoded.
        peek: Stands in for `hook` while repeated parts are measured, with an empty key path.
            Pass it if `hook` has effects that must not happen twice.
    """
    return _Encoder(value, path, hook, peek or hook).encode(value, path, depth)


class _Encoder:
    """The encoding of one whole value."""

    def __init__(self, whole: Any, whole_path: str, hook: Hook, peek: Hook) -> None:
        self._whole = whole
        self._whole_path = whole_path
        self._hook = hook
        self._peek = peek
        self._repeats = sharing.Repeats()

    def encode(self, value: Any, path: str, depth: int) -> Node:
        kind = type(value)
        if kind in _NATIVE or (kind is int and _SMALLEST_INT <= value <= _LARGEST_INT):
            return value
        check_depth(depth, path)
        if kind is dict and set(map(type, value)) <= {str}:
            self._watch_for_sharing(value, len(value))
            return {
                key: self.encode(item, f"{path}.{key}", depth + 1) for key, item in value.items()
            }
        parts = _take_apart(value, path, self._hook)
        if parts is None:
            raise _needs_pickle(value, path)
        if parts is OMITTED:
            return None
        if type(parts) is Encoded:
            return tuple(parts)
        self._watch_for_sharing(value, len(parts))
        return self._encode_parts(parts, path, depth + 1)

    def _encode_parts(self, parts: Parts, path: str, depth: int) -> Node:
        tag = parts[0]
        is_set = tag in ("set", "frozenset")
        if not is_set and _are_nodes_already(parts):
            return parts
        fields = parts[1:]
        paths = _field_paths(tag, fields, path)
        encoded = [
            self.encode(field, field_path, depth) for field, field_path in zip(fields, paths)
        ]
        if is_set:
            encoded.sort(key=repr)  # Hash order differs between processes, and ranks compare nodes.
            _check_hashable(encoded, path)
        elif tag in DICT_TAGS:
            _check_hashable(encoded[DICT_TAGS[tag] :: 2], path)
        return (tag, *encoded)

    def _watch_for_sharing(self, container: Any, length: int) -> None:
        if self._repeats.become_suspect(container, length):
            check_sharing(self._whole, self._whole_path, self._peek_into)

    def _peek_into(self, value: Any) -> Collection[Any]:
        if containers.is_standard(value):
            return containers.child_values(value)
        with suppress(CheckpointError):  # The encoding will raise this too, with its key path.
            return _take_apart(value, "", self._peek) or ()
        return ()


def _take_apart(value: Any, path: str, hook: Hook) -> Parts | None:
    """Return a value's tag and fields, or None if only pickle could store it."""
    kind = type(value)
    if tag := _TAGS.get(kind):
        return (tag, *_TYPES[tag].fields_of(value))
    if isinstance(value, Encoded):
        return value
    if kind is plain.Placeholder:
        return "placeholder", path, str(value)
    if parts := hook(value, path):
        return parts
    if plain.has_data(value):
        return "plain", kind.__name__, plain.data_of(value)
    return None


def _needs_pickle(value: Any, path: str) -> CheckpointError:
    reason = (
        f"a {type_name(value)} cannot be stored without pickle. Pass plain values and tensors. "
        "An object with state_dict() and load_state_dict() goes in extra, by itself or in a "
        "container."
    )
    if type(value).__module__ != "builtins":
        advice = how_to_allow(type(value).__name__)
        reason += f" If you trust its class, {advice} before you save and before you load."
    return refuse(path, reason)


def _are_nodes_already(items: Sequence[Any]) -> bool:
    """Return whether all items stand for themselves. This is far quicker than encoding each."""
    kinds = set(map(type, items))
    if int not in kinds or not kinds <= SCALARS:
        return kinds <= SCALARS
    return all(_SMALLEST_INT <= item <= _LARGEST_INT for item in items if type(item) is int)


def _field_paths(tag: str, fields: Sequence[Any], path: str) -> Iterator[str]:
    """Yield the key path of each field. For a long list, all of them at once would be large."""
    if tag in DICT_TAGS:
        first_key = DICT_TAGS[tag]
        yield from repeat(path, first_key)
        for key in fields[first_key::2]:
            yield path
            yield f"{path}.{key}"
    elif tag in ("list", "tuple"):
        for index in range(len(fields)):
            yield f"{path}.{index}"
    else:
        yield from repeat(path, len(fields))


def _check_hashable(keys: list[Node], path: str) -> None:
    if not all(map(_is_hashable, keys)):
        raise refuse(path, "a key or a member of it would come back as a dict or a list")


def _is_hashable(node: Node) -> bool:
    """Return whether the value that a node decodes to can be a key."""
    node = nodes.unwrapped(node)
    tag = nodes.tag_of(node)
    if tag is None:
        return type(node) is not dict
    if tag == "tuple":
        return all(map(_is_hashable, node[1:]))
    return tag not in _TYPES or _TYPES[tag].kind.__hash__ is not None


def decode(node: Node, builders: Builders, depth: int = 0) -> Any:
    """Build the value of an untrusted node.

    A node that only says where its data came from decodes to that data, unless its tag has a
    builder: whoever has the class at hand passes one.
    """
    if type(node) in SCALARS:
        return node
    _check_container(node, depth)
    if type(node) is dict:
        return {key: decode(child, builders, depth + 1) for key, child in node.items()}
    tag = node[0]
    if tag in ("instance", "subclass") and "typed" in builders:
        builders = {**builders, "plain": builders["typed"]}  # Their code expects its own types.
    if tag in nodes.WRAPPER_TAGS and tag not in builders:
        return decode(node[-1], builders, depth + 1)
    build = builders.get(tag) or _standard_builder(tag)
    if tag == "tensor" and tensor_row(node) is not None:
        return build(node[1])  # Torch's error for a lack of memory must stay what it is.
    fields = [
        field if type(field) in SCALARS else decode(field, builders, depth + 1)
        for field in node[1:]
    ]
    try:
        return build(*fields)
    except (CheckpointError, OSError, MemoryError):
        raise
    except Exception as error:
        raise ManifestError(f"a saved {tag} cannot be built: {str(error)[:200]}") from None


def _standard_builder(tag: str) -> Callable[..., Any]:
    if tag not in _TYPES:
        raise ManifestError(
            f"the manifest holds a value of unknown kind {tag[:50]!r}. Upgrade mmweights."
        )
    _, _, build = _TYPES[tag]
    return build


def _check_container(node: Node, depth: int) -> None:
    """Raise unless a node that is no scalar is a dict or has a tag, and is not nested too deep."""
    if depth >= MAX_NESTING:
        raise ManifestError(f"the manifest is nested over the limit of {MAX_NESTING} levels")
    if type(node) is not dict and (type(node) is not tuple or not node or type(node[0]) is not str):
        raise ManifestError("the manifest holds a value with no tag")


def describe(node: Node, describe_tensor: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return a node as JSON data, for people to read. This needs neither torch nor NumPy."""
    node = nodes.unwrapped(node)
    if type(node) in SCALARS:
        return _describe_scalar(node)
    _check_container(node, depth)
    if type(node) is dict:
        return {
            str(key): describe(child, describe_tensor, depth + 1) for key, child in node.items()
        }
    tag, *fields = node
    if tag == "tensor" and fields:
        return describe_tensor(fields[0])
    shown = [describe(field, describe_tensor, depth + 1) for field in fields]
    if tag in DICT_TAGS:
        keys_and_values = shown[DICT_TAGS[tag] :]
        return dict(zip(map(str, keys_and_values[::2]), keys_and_values[1::2]))
    return shown if tag in ("list", "tuple") else {tag: shown}


def _describe_scalar(value: Any) -> Any:
    if type(value) is bytes:
        return f"<{len(value)} bytes>"
    if type(value) is float and not isfinite(value):
        return str(value)  # JSON has no infinity and no NaN.
    return value
