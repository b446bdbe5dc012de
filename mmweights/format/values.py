"""Plain values to manifest nodes and back, with no pickle.

None, booleans, 64-bit integers, floats, strings, bytes and string-keyed dicts are themselves.
Anything else is an array `[tag, *fields]`. Decoding builds only the types in the table below,
whatever a manifest names. Layers above add tags of their own, such as "tensor".
"""

import datetime as dt
import pathlib
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from mmweights.errors import CheckpointError, ManifestError, printable
from mmweights.format import plain
from mmweights.format.records import MAX_NESTING, Node

_NATIVE = {type(None), bool, float, str, bytes}
_SCALARS = _NATIVE | {int}
_FACTORIES = {t.__name__: t for t in (list, dict, set, tuple, int, float, str, bool, Counter)}


def _flat(mapping: Mapping[Any, Any]) -> list[Any]:
    return [item for pair in mapping.items() for item in pair]


def _pairs(items: tuple[Any, ...]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _clock(t: dt.time | dt.datetime) -> list[Any]:
    return [t.replace(tzinfo=None).isoformat(), t.tzinfo, t.fold]


def _ordered(metadata: Any, *items: Any) -> OrderedDict[Any, Any]:
    result = OrderedDict(_pairs(items))
    if metadata is not None:
        vars(result)["_metadata"] = metadata
    return result


def _factory(d: defaultdict[Any, Any]) -> Any:
    # A factory that is not in the table goes on to be refused like any other function.
    return next((n for n, t in _FACTORIES.items() if t is d.default_factory), d.default_factory)


def _namespace(fields: dict[str, Any]) -> Namespace:
    result = Namespace()
    vars(result).update(fields)
    return result


# tag: (type, value -> fields, *fields -> value)
_TYPES: dict[str, tuple[type, Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    "list": (list, iter, lambda *items: list(items)),
    "tuple": (tuple, iter, lambda *items: items),
    "set": (set, iter, lambda *items: set(items)),
    "frozenset": (frozenset, iter, lambda *items: frozenset(items)),
    "deque": (deque, lambda d: [d.maxlen, *d], lambda most, *items: deque(items, most)),
    "dict": (dict, _flat, lambda *items: _pairs(items)),
    # A module's state_dict carries the versions of its layers in this attribute.
    "OrderedDict": (OrderedDict, lambda d: [vars(d).get("_metadata"), *_flat(d)], _ordered),
    "Counter": (Counter, _flat, lambda *items: Counter(_pairs(items))),
    "defaultdict": (
        defaultdict,
        lambda d: [_factory(d), *_flat(d)],
        lambda f, *items: defaultdict(f if callable(f) else f and _FACTORIES[f], _pairs(items)),
    ),
    "int": (int, lambda n: [f"{n:x}"], lambda digits: int(digits, 16)),
    "complex": (complex, lambda c: [c.real, c.imag], complex),
    "bytearray": (bytearray, lambda b: [bytes(b)], lambda b: bytearray(memoryview(b))),
    "range": (range, lambda r: [r.start, r.stop, r.step], range),
    "slice": (slice, lambda s: [s.start, s.stop, s.step], slice),
    "Decimal": (Decimal, lambda d: [str(d)], Decimal),
    "Fraction": (Fraction, lambda f: f.as_integer_ratio(), lambda a, b: Fraction(a + 0, b + 0)),
    "UUID": (UUID, lambda u: [u.hex], UUID),
    "Path": (type(pathlib.Path()), lambda p: [p.as_posix()], pathlib.Path),
    "PurePosixPath": (pathlib.PurePosixPath, lambda p: [str(p)], pathlib.PurePosixPath),
    "PureWindowsPath": (pathlib.PureWindowsPath, lambda p: [str(p)], pathlib.PureWindowsPath),
    "Namespace": (Namespace, lambda n: [vars(n)], _namespace),
    "SimpleNamespace": (SimpleNamespace, lambda n: [vars(n)], lambda d: SimpleNamespace(**d)),
    "date": (dt.date, lambda d: [d.isoformat()], dt.date.fromisoformat),
    "time": (dt.time, _clock, lambda s, z, f: dt.time.fromisoformat(s).replace(tzinfo=z, fold=f)),
    "datetime": (
        dt.datetime,
        _clock,
        lambda s, z, f: dt.datetime.fromisoformat(s).replace(tzinfo=z, fold=f),
    ),
    "timedelta": (dt.timedelta, lambda t: [t.days, t.seconds, t.microseconds], dt.timedelta),
    "timezone": (dt.timezone, lambda z: z.__getinitargs__(), dt.timezone),
    "ZoneInfo": (ZoneInfo, lambda z: [z.key or z.utcoffset], ZoneInfo),
}
_TAGS = {kind: tag for tag, (kind, _, _) in _TYPES.items()}
# Whoever has the class at hand decodes these with a builder of their own.
_WRAPPERS = ("plain", "object", "wrapped")
# Version 1 has none of these.
NEW_TAGS = {"instance", "subclass", "placeholder", "wrapped", "numpy.objects"}
KEYED = {"dict": 0, "Counter": 0, "OrderedDict": 1, "defaultdict": 1}  # Fields before the keys.

# (value, key path) -> (tag, *fields), or None for a value that the hook does not know either.
Hook = Callable[[Any, str], tuple[Any, ...] | None]


def refuse(path: str, reason: str) -> CheckpointError:
    return CheckpointError(f"cannot save {printable(path)}: {reason}")


def type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def how_to_allow(name: str) -> str:
    return f"call torch.serialization.add_safe_globals([{name.rpartition('.')[2]}])"


class Encoded(tuple[Any, ...]):
    """A node that is ready, as a value to encode."""


OMITTED = (
    "omitted",
)  # A hook's answer for a value that is stored elsewhere. None takes its place.


def encode(value: Any, path: str, hook: Hook, depth: int = 0) -> Node:
    """Return a node that shares nothing mutable with `value`."""
    kind = type(value)
    if kind in _NATIVE or (kind is int and -(2**63) <= value < 2**64):
        return value
    if depth >= MAX_NESTING:
        raise refuse(path[:200], f"it is nested over {MAX_NESTING} levels deep, or contains itself")
    depth += 1
    if kind is dict and set(map(type, value)) <= {str}:
        return {k: encode(v, f"{path}.{k}", hook, depth) for k, v in value.items()}
    if tag := _TAGS.get(kind):
        fields = list(_TYPES[tag][1](value))
    elif kind is Encoded:
        return tuple(value)
    elif kind is plain.Placeholder:
        return "placeholder", path, str(value)
    elif special := hook(value, path):
        if special is OMITTED:
            return None
        if type(special) is Encoded:
            return tuple(special)
        tag, *fields = special
    elif plain.has_data(value):
        tag, fields = "plain", [kind.__name__, plain.data_of(value)]
    else:
        allowing = (
            f" If you trust its class, {how_to_allow(kind.__name__)} before you save and before "
            "you load."
        )
        raise refuse(
            path,
            f"a {type_name(value)} cannot be stored without pickle. Pass plain values and "
            "tensors. An object with state_dict() and load_state_dict() goes in extra, by itself "
            f"or in a container.{'' if kind.__module__ == 'builtins' else allowing}",
        )
    is_set = kind in (set, frozenset)
    if set(map(type, fields)) <= _NATIVE and not is_set:
        return (tag, *fields)
    names = _field_paths(tag, fields, path)
    nodes = [encode(field, name, hook, depth) for field, name in zip(fields, names)]
    if is_set:
        nodes.sort(key=repr)  # Hash order differs between processes, and ranks compare nodes.
    keys = nodes[KEYED[tag] :: 2] if tag in KEYED else nodes if is_set else ()
    if not all(map(_is_hashable, keys)):
        raise refuse(path, "a key or a member of it would come back as a dict or a list")
    return (tag, *nodes)


def unwrapped(node: Node) -> Node:
    """The data of a node that also names the class that it came from."""
    while type(node) is tuple and len(node) > 1 and node[0] in _WRAPPERS:
        node = node[-1]
    return node


def _is_hashable(node: Node) -> bool:
    if type(node := unwrapped(node)) is not tuple:
        return type(node) is not dict
    if node[0] == "tuple":
        return all(map(_is_hashable, node[1:]))
    return node[0] not in _TYPES or _TYPES[node[0]][0].__hash__ is not None


def _field_paths(tag: Any, fields: list[Any], path: str) -> list[str]:
    if tag in KEYED:
        first = KEYED[tag]
        return [path] * first + [p for key in fields[first::2] for p in (path, f"{path}.{key}")]
    if tag in ("list", "tuple"):
        return [f"{path}.{index}" for index in range(len(fields))]
    return [path] * len(fields)


def decode(node: Node, builders: Mapping[str, Callable[..., Any]], depth: int = 0) -> Any:
    """Build the value of an untrusted node. `builders` take the decoded fields of further tags."""
    if type(node) in _SCALARS:
        return node
    depth = _descend(node, depth)
    if type(node) is dict:
        return {k: decode(v, builders, depth) for k, v in node.items()}
    tag = node[0]
    if tag in ("instance", "subclass") and "typed" in builders:
        builders = {**builders, "plain": builders["typed"]}  # Their code expects its own types.
    if tag in _WRAPPERS and tag not in builders:
        return decode(node[-1], builders, depth)
    if tag not in builders and tag not in _TYPES:
        raise ManifestError(
            f"the manifest holds a value of unknown kind {tag[:50]!r}. Upgrade mmweights."
        )
    if (row := tensor_row(node)) is not None:
        return builders[tag](row)  # Torch's error for a lack of memory must stay what it is.
    fields = [f if type(f) in _SCALARS else decode(f, builders, depth) for f in node[1:]]
    try:
        return (builders.get(tag) or _TYPES[tag][2])(*fields)
    except (CheckpointError, OSError, MemoryError):
        raise
    except Exception as error:
        raise ManifestError(f"a saved {tag} cannot be built: {str(error)[:200]}") from None


def _descend(node: Node, depth: int) -> int:
    if depth >= MAX_NESTING:
        raise ManifestError(f"the manifest is nested over the limit of {MAX_NESTING} levels")
    if type(node) is not dict and (type(node) is not tuple or not node or type(node[0]) is not str):
        raise ManifestError("the manifest holds a value with no tag")
    return depth + 1


def describe(node: Node, tensor: Callable[[Any], Any], depth: int = 0) -> Any:
    """A node as JSON data, for people to read. Needs neither torch nor NumPy."""
    if type(node := unwrapped(node)) is bytes:
        return f"<{len(node)} bytes>"
    if type(node) is float and node - node != 0:
        return str(node)  # JSON has no infinity and no NaN.
    if type(node) in _SCALARS:
        return node
    depth = _descend(node, depth)
    if type(node) is dict:
        return {str(k): describe(v, tensor, depth) for k, v in node.items()}
    tag, *fields = node
    if tag == "tensor" and fields:
        return tensor(fields[0])
    shown = [describe(field, tensor, depth) for field in fields]
    if tag in KEYED:
        return {str(k): v for k, v in zip(shown[KEYED[tag] :: 2], shown[KEYED[tag] + 1 :: 2])}
    return shown if tag in ("list", "tuple") else {tag: shown}


def is_dict(node: Node) -> bool:
    return type(node) is dict or (type(node) is tuple and node[:1] in [(tag,) for tag in KEYED])


def children(node: Node) -> list[tuple[Any, Node]]:
    """The items of a dict or a list, under those of its keys that are strings or integers."""
    node = unwrapped(node)
    tag = node[0] if type(node) is tuple and node and type(node[0]) is str else None
    if type(node) is dict:
        return list(node.items())
    if tag in KEYED:
        pairs = zip(map(unwrapped, node[KEYED[tag] + 1 :: 2]), node[KEYED[tag] + 2 :: 2])
        return [(key, child) for key, child in pairs if type(key) in (str, int)]
    return list(enumerate(node[1:])) if tag in ("list", "tuple") else []


def members(node: Node) -> list[tuple[Any, Node]]:
    """Like `children`, and also the items of a deque and the attributes of an object."""
    node = unwrapped(node)
    tag = node[0] if type(node) is tuple and node else None
    if tag == "deque":
        return list(enumerate(node[2:]))
    if tag in ("Namespace", "SimpleNamespace"):
        return children(node[-1])
    return children(node[4] if tag == "instance" and len(node) > 4 else node)


def at(node: Node, path: str) -> Node:
    """The node at a dotted path through containers, or None."""
    held = {str(key): child for key, child in members(node)}
    if path in held:
        return held[path]
    below = (at(held[key], path[len(key) + 1 :]) for key in held if path.startswith(f"{key}."))
    return next((found for found in below if found is not None), None)


def tensor_row(node: Node) -> int | None:
    """The row of the tensor table that a node stands for, if it is just a tensor."""
    if type(node) is tuple and len(node) == 2 and node[0] == "tensor" and type(node[1]) is int:
        return node[1]
    return None


def renumber(node: Node, rows: list[int]) -> Node:
    """A node of our own making, with its tensors pointing into another table."""
    if (index := tensor_row(node)) is not None:
        return ("tensor", rows[index])
    if type(node) is dict:
        return {k: renumber(v, rows) for k, v in node.items()}
    return tuple(renumber(child, rows) for child in node) if type(node) is tuple else node
