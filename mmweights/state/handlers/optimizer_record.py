"""An optimizer's record in a manifest, and the live parameters that it is about."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mmweights.errors import ManifestError
from mmweights.format.records import Node


def _items(node: Node, kind: type | None = None) -> list[Any]:
    is_list = type(node) is tuple and node[:1] == ("list",)
    if not is_list or (kind and not all(item is None or type(item) is kind for item in node[1:])):
        raise ManifestError("the manifest holds a malformed optimizer")
    return list(node[1:])


@dataclass(frozen=True)
class OptimizerRecord:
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
    def read(cls, record: dict[str, Node], decode: Callable[[Node], Any]) -> OptimizerRecord:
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
        count, dicts = len(saved.state), (*saved.groups, outside, saved.other_state, saved.other)
        if (
            not all(isinstance(d, dict) for d in dicts)
            or not all(size is not None and size >= 0 for size in saved.sizes)
            or (sum(saved.sizes), len(saved.sizes)) != (count, len(saved.groups))
            or (saved.names is not None and (len(saved.names) != count or None in saved.names))
        ):
            raise ManifestError("the manifest holds a malformed optimizer")
        return saved


def parameters(optimizer: Any) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def names_of(optimizer: Any, known: dict[int, list[str]]) -> list[list[str]]:
    """The names of each parameter. Those outside the models are numbered in their order."""
    outside = (f"#{n}" for n in range(len(parameters(optimizer))))
    return [known.get(id(p)) or [next(outside)] for p in parameters(optimizer)]
