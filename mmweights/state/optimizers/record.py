"""An optimizer's record in a manifest, and the live parameters that it is about."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from torch import Tensor

from mmweights.errors import ManifestError
from mmweights.format.records import Node
from mmweights.format.values import children
from mmweights.state.wrappers import groups_of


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
    return [p for group in groups_of(optimizer) for p in group["params"]]


def is_standard(whole: Any, optimizer: Any) -> bool:
    """Whether a state_dict numbers an optimizer's parameters, group by group, as torch's do."""
    groups = whole.get("param_groups") if isinstance(whole, Mapping) else None
    if not isinstance(groups, list | tuple) or not hasattr(optimizer, "param_groups"):
        return False
    listed = all(isinstance(group, Mapping) and "params" in group for group in groups)
    if not listed or not isinstance(whole.get("state", {}), Mapping):
        return False
    return sum(len(group["params"]) for group in groups) == len(parameters(optimizer))


def is_wrapped(record: dict[str, Node]) -> bool:
    return type(record["state"]) is tuple and record["state"][:1] == ("wrapped",)


def inner_records(record: dict[str, Node]) -> dict[str, dict[str, Node]]:
    inner = record.get("inner", {})
    if type(inner) is not dict or not all(
        type(own) is dict and type(own.get("class")) is str and "state" in own
        for own in inner.values()
    ):
        raise ManifestError("the manifest holds a malformed optimizer")
    return inner


def as_state_dict(record: dict[str, Node]) -> Node:
    """The node of the state_dict that a standard record was made from."""
    saved = OptimizerRecord.read(record, lambda node: dict(children(node)))
    numbers = iter(range(len(saved.state)))
    groups = (
        {**group, "params": ("list", *islice(numbers, size))}
        for group, size in zip(saved.groups, saved.sizes)
    )
    numbered = [pair for pair in enumerate(saved.state) if pair[1] is not None]
    state = chain.from_iterable([*saved.other_state.items(), *numbered])
    whole = {**saved.other, "state": ("dict", *state), "param_groups": ("list", *groups)}
    # Parameters that are in no model. load_state_dict ignores the key.
    return {**whole, "outside": saved.outside} if saved.outside else whole


def names_of(optimizer: Any, known: dict[int, list[str]]) -> list[list[str]]:
    """The names of each parameter. Those outside the models are numbered in their order."""
    outside = (f"#{n}" for n in range(len(parameters(optimizer))))
    return [known.get(id(p)) or [next(outside)] for p in parameters(optimizer)]


def whole_optimizer(state_dict: Node) -> dict[str, Any]:
    """The record for an optimizer that is to be handed its state_dict as it was saved."""
    return {"class": "", "kind": "optimizer", "state": ("wrapped", state_dict)}
