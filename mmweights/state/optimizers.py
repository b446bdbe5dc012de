"""An optimizer's state_dict as a record in the manifest, with its parameters named."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from mmweights.errors import DamageError
from mmweights.format import values
from mmweights.format.records import Node
from mmweights.state.deferred import tensors_in
from mmweights.state.moments import placements
from mmweights.state.names import refuse_unsupported
from mmweights.tensors import codec, layout
from mmweights.tensors.table import Table


def inner(optimizer: Any) -> Any:
    """The optimizer inside a wrapper that only passes state through, such as Accelerate's."""
    refuse_unsupported(type(optimizer))
    if not all(hasattr(optimizer, a) for a in ("param_groups", "state_dict", "load_state_dict")):
        raise TypeError(
            "opt must be an optimizer, or a dict or list of them; found "
            f"{type(optimizer).__name__}. The order of the arguments is model, opt, path."
        )
    wrapped = getattr(optimizer, "optimizer", None)
    return inner(wrapped) if isinstance(wrapped, Optimizer) else optimizer


def parameters(optimizer: Any) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def names_of(optimizer: Any, known: dict[int, list[str]]) -> list[list[str]]:
    """The names of each parameter. Those outside the models are numbered in their order."""
    outside = (f"#{n}" for n in range(len(parameters(optimizer))))
    return [known.get(id(p)) or [next(outside)] for p in parameters(optimizer)]


def capture(optimizer: Any, label: str, known: dict[int, list[str]], table: Table) -> Node:
    def encode(value: Any, path: str) -> Node:
        return codec.encode(value, f"{label}.{path}", table, "optimizer", sharded=True)

    kind, whole = type(inner(optimizer)).__name__, dict(optimizer.state_dict())
    live, names = parameters(optimizer), [names[0] for names in names_of(optimizer, known)]
    groups, state = whole.pop("param_groups", None), dict(whole.pop("state", {}))
    ids = [number for group in groups or () for number in group["params"]]
    if groups is None or len(ids) != len(live):
        raise values.refuse(label, "its state_dict() does not list its parameter groups")
    for number, parameter, name in zip(ids, live, names):
        for tensor in tensors_in(state.get(number)) if layout.is_sharded(parameter) else ():
            if getattr(tensor, "placements", None) != placements(tensor.shape, parameter):
                raise values.refuse(
                    f"{label}.{name}", "its state is not sharded like the parameter"
                )
    return describe(kind, names, live, groups, state, whole, encode, outside=known)


def describe(
    kind: str,
    names: list[str] | None,
    live: list[Tensor],
    groups: list[dict[str, Any]],
    state: dict[Any, Any],
    rest: dict[str, Any],
    encode: Callable[[Any, str], Node],
    outside: dict[int, list[str]],
) -> Node:
    """Lay an optimizer's state_dict out by position, with the names where they are known."""
    ids = [number for group in groups for number in group["params"]]
    labels = names or [str(position) for position in range(len(ids))]
    state = dict(state)
    return {
        "class": kind,
        "names": None if names is None else ("list", *names),
        "dtypes": ("list", *(layout.DTYPE_NAMES.get(p.dtype) for p in live)),
        "sizes": ("list", *(len(group["params"]) for group in groups)),
        "groups": encode([{k: v for k, v in g.items() if k != "params"} for g in groups], "groups"),
        "state": (
            "list",
            *(encode(state.pop(n), label) if n in state else None for n, label in zip(ids, labels)),
        ),
        "outside": {
            label: encode(p.detach() if not layout.is_sharded(p) else p, label)
            for label, p in zip(labels, live)
            if id(p) not in outside
        },
        "other_state": encode(state, "state"),
        "other": encode(rest, "other"),
    }


def _items(node: Node, kind: type | None = None) -> list[Any]:
    if type(node) is not tuple or node[:1] != ("list",):
        raise DamageError("the manifest holds a malformed optimizer")
    if kind and not all(item is None or type(item) is kind for item in node[1:]):
        raise DamageError("the manifest holds a malformed optimizer")
    return list(node[1:])


@dataclass(frozen=True)
class Saved:
    """An optimizer's record, with its frame checked and its per-parameter state still nodes."""

    kind: str
    names: list[str] | None
    dtypes: list[str]
    sizes: list[int]
    groups: list[dict[str, Any]]
    state: list[Node]
    outside: dict[str, Node]
    other_state: dict[Any, Any]
    other: dict[str, Any]

    @classmethod
    def read(cls, record: dict[str, Node], decode: Callable[[Node], Any]) -> Saved:
        names, outside = record.get("names"), record.get("outside", {})
        saved = cls(
            record["class"],
            None if names is None else _items(names, str),
            _items(record.get("dtypes"), str),
            _items(record.get("sizes"), int),
            [decode(group) for group in _items(record.get("groups"))],
            _items(record["state"]),
            outside,
            decode(record.get("other_state", {})),
            decode(record.get("other", {})),
        )
        count = len(saved.state)
        if (
            not all(
                isinstance(d, dict)
                for d in (*saved.groups, outside, saved.other_state, saved.other)
            )
            or not all(size is not None and size >= 0 for size in saved.sizes)
            or (sum(saved.sizes), len(saved.sizes)) != (count, len(saved.groups))
            or (saved.names is not None and (len(saved.names) != count or None in saved.names))
        ):
            raise DamageError("the manifest holds a malformed optimizer")
        return saved
