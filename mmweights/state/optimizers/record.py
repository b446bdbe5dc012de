"""Read an optimizer's record in a manifest, and name the live parameters that it is about.

docs/format.md lists a record's fields. A parameter's position is its place among all of its
optimizer's parameters, group by group.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from torch import Tensor

from mmweights.errors import ManifestError
from mmweights.format import nodes
from mmweights.format.records import Node
from mmweights.state.wrappers import groups_of

_OUTSIDE_MARK = "#"  # A parameter that is in no model is named by this and a number.


@dataclass(frozen=True)
class OptimizerRecord:
    """A standard optimizer's record, with its frame checked. The parameters' state is nodes."""

    class_name: str  # Empty if it came from another format.
    names: list[str] | None  # By position. None if it came from a format that has none.
    dtypes: list[str]  # Of the parameters, by position.
    sizes: list[int]  # How many parameters each group has.
    groups: list[dict[str, Any]]  # Their settings.
    state: list[Node]  # By position.
    outside: dict[str, Node]  # The values of the parameters that are in no model, by name.
    other_state: dict[Any, Any]  # What the state_dict's "state" had under other keys.
    other: dict[str, Any]  # What the state_dict had beside "state" and "param_groups".

    @classmethod
    def read(cls, record: dict[str, Node], decode: Callable[[Node], Any]) -> OptimizerRecord:
        """Check a record, and decode its `groups`, `other_state` and `other`."""
        names = record.get("names")
        saved = cls(
            class_name=record["class"],
            names=None if names is None else _list_items(names, str),
            dtypes=_list_items(record.get("dtypes"), str),
            sizes=_list_items(record.get("sizes"), int),
            groups=[decode(group) for group in _list_items(record.get("groups"))],
            state=_list_items(record["state"]),
            outside=record.get("outside", {}),
            other_state=decode(record.get("other_state", {})),
            other=decode(record.get("other", {})),
        )
        if not saved._is_consistent():
            raise _malformed()
        return saved

    @classmethod
    def read_undecoded(cls, record: dict[str, Node]) -> OptimizerRecord:
        """Check a record, and give its `groups`, `other_state` and `other` as dicts of nodes."""
        return cls.read(record, lambda node: dict(nodes.children(node)))

    def _is_consistent(self) -> bool:
        dicts = (*self.groups, self.outside, self.other_state, self.other)
        if not all(isinstance(each, dict) for each in dicts):
            return False
        if not all(size is not None and size >= 0 for size in self.sizes):
            return False
        if self.names is not None and (len(self.names) != len(self.state) or None in self.names):
            return False
        return sum(self.sizes) == len(self.state) and len(self.sizes) == len(self.groups)

    def group_numbers(self) -> list[int]:
        """Return the number of each saved parameter's group, by position."""
        return [number for number, size in enumerate(self.sizes) for _ in range(size)]


def _list_items(node: Node, kind: type | None = None) -> list[Any]:
    """Return the items of a list's node. With `kind`, each must be of that type or None."""
    items = list(nodes.fields_of(node))
    if nodes.tag_of(node) != "list" or (kind and not set(map(type, items)) <= {kind, type(None)}):
        raise _malformed()
    return items


def _malformed() -> ManifestError:
    return ManifestError("the manifest holds a malformed optimizer")


def is_wrapped(record: dict[str, Node]) -> bool:
    """Return whether a record holds a state_dict as it was, because that is not standard."""
    return nodes.tag_of(record["state"]) == "wrapped"


def whole_optimizer(state_dict: Node, class_name: str = "") -> dict[str, Any]:
    """Return the record for an optimizer that is to be handed its state_dict as it was saved."""
    return {"class": class_name, "kind": "optimizer", "state": nodes.tagged("wrapped", state_dict)}


def inner_records(record: dict[str, Node]) -> dict[str, dict[str, Node]]:
    """Return the records of the optimizers within another object, by their numbers as strings."""
    inner = record.get("inner", {})
    if type(inner) is not dict or not all(map(_is_record, inner.values())):
        raise _malformed()
    return inner


def _is_record(node: Node) -> bool:
    return type(node) is dict and type(node.get("class")) is str and "state" in node


def per_parameter_state(record: dict[str, Node]) -> Node:
    """Return one node with the parameters' state of all the standard optimizers in a record."""
    records = {"": record, **inner_records(record)}
    return {key: each["state"] for key, each in records.items() if not is_wrapped(each)}


def as_state_dict(record: dict[str, Node]) -> Node:
    """Return the node of the state_dict that a standard record was made from."""
    saved = OptimizerRecord.read_undecoded(record)
    positions = count()
    groups = [
        {**settings, "params": nodes.list_of(islice(positions, size))}
        for settings, size in zip(saved.groups, saved.sizes)
    ]
    state = [(position, node) for position, node in enumerate(saved.state) if node is not None]
    state_dict = {
        **saved.other,
        "state": nodes.dict_of([*saved.other_state.items(), *state]),
        "param_groups": nodes.list_of(groups),
    }
    if saved.outside:
        state_dict["outside"] = saved.outside  # load_state_dict ignores this key.
    return state_dict


def wrapper_state_dict(record: dict[str, Node]) -> Node:
    """Return the node of the state_dict that a wrapped record was made from."""
    by_number = {number: as_state_dict(inner) for number, inner in inner_records(record).items()}

    def inner_state_dict(reference: Node) -> Node:
        return by_number.get(referred_number(reference), reference)

    return nodes.replace_tagged(record["state"], "optimizer", inner_state_dict)


def referred_number(reference: Node) -> str:
    """Return the number of the inner optimizer that a node with the tag "optimizer" stands for."""
    fields = nodes.fields_of(reference)
    return str(fields[0]) if len(fields) == 1 else ""


def parameters(optimizer: Any) -> list[Tensor]:
    """Return a live optimizer's parameters, by position."""
    return [parameter for group in groups_of(optimizer) for parameter in group["params"]]


def group_numbers(optimizer: Any) -> list[int]:
    """Return the number of each live parameter's group, by position."""
    groups = enumerate(optimizer.param_groups)
    return [number for number, group in groups for _ in group["params"]]


def names_of(optimizer: Any, known: dict[int, list[str]]) -> list[list[str]]:
    """Return the names of each live parameter, by position.

    `known` has the names of the models' parameters, by id. Any others are numbered in their order.
    """
    numbers = count()
    return [
        known.get(id(parameter)) or [f"{_OUTSIDE_MARK}{next(numbers)}"]
        for parameter in parameters(optimizer)
    ]


def is_outside(name: str) -> bool:
    """Return whether this is the name of a parameter that is in no model."""
    return name.startswith(_OUTSIDE_MARK)


def is_standard(state_dict: Any, optimizer: Any) -> bool:
    """Return whether a state_dict numbers an optimizer's parameters by group, as torch's do."""
    if not isinstance(state_dict, Mapping) or not hasattr(optimizer, "param_groups"):
        return False
    groups = state_dict.get("param_groups")
    if not isinstance(groups, list | tuple) or not isinstance(state_dict.get("state", {}), Mapping):
        return False
    if not all(isinstance(group, Mapping) and "params" in group for group in groups):
        return False
    return sum(len(group["params"]) for group in groups) == len(parameters(optimizer))


def other_items(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a standard state_dict has beside its state and its groups."""
    return {key: item for key, item in state_dict.items() if key not in ("state", "param_groups")}
