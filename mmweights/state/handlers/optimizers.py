"""The handler for optimizers, whose state is saved and matched by parameter name."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from mmweights.format import contents
from mmweights.format.records import Node
from mmweights.format.values import Encoded
from mmweights.state.names import Names
from mmweights.state.optimizers import nested, positions
from mmweights.state.optimizers.capture import capture_standard
from mmweights.state.optimizers.record import (
    as_state_dict,
    inner_records,
    is_standard,
    is_wrapped,
    parameters,
)
from mmweights.state.originals import function
from mmweights.state.plan import Load, Phase, Step
from mmweights.state.wrappers import leaf_optimizers
from mmweights.tensors import classes, codec
from mmweights.tensors.layout import tensors_in
from mmweights.tensors.table import Table

KINDS = ("optimizer",)


def matches(value: Any) -> bool:
    return isinstance(value, Optimizer)


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    whole, shown = nested.state_and_sources(value)
    inner: dict[str, Node] = {}

    def set_aside(number: int, core: Any, own: Any, path: str) -> Encoded:
        inner[str(number)] = capture_standard(core, own, path, names, table)
        return Encoded(("optimizer", str(number)))

    def stays_live(item: Any, path: str) -> tuple[Any, ...] | None:
        """A wrapper may show the inner optimizer itself. It is saved below, as one left out."""
        if any(item is core for core in leaf_optimizers(value)):
            return "placeholder", path, classes.name_of(type(item))
        return function(item, path)

    if is_standard(whole, value):
        record = capture_standard(value, whole, label, names, table)
        rest = {key: item for key, item in whole.items() if key not in ("state", "param_groups")}
        if leaf_optimizers(value) != [value] and tensors_in(rest):
            record |= positions.capture(value, rest, {}, names)
    else:
        rest = nested.replace_sources(whole, label, shown, set_aside)
        node = codec.encode(rest, label, table, "optimizer", sharded=True, more=stays_live)
        record = {"class": nested.class_of(value), "kind": "optimizer", "state": ("wrapped", node)}
    for number, core in nested.left_out(value, whole, shown):
        set_aside(number, core, core.state_dict(), f"{label}.inner{number}")
    if is_wrapped(record):
        held = positions.holders(value)
        named = {id(p) for number in inner for p in parameters(held[number])}
        held = {n: core for n, core in held.items() if {*map(id, parameters(core))} - named}
        record |= positions.capture(value, rest, held, names)
    return {**record, "inner": inner} if inner else record


def plan(value: Any, label: str, record: dict[str, Node], load: Load) -> list[Step]:
    return [Step(Phase.STATE, nested.NestedLoad(value, label, record, load).apply)]


def moments(record: dict[str, Node]) -> Node:
    """The per-parameter state of the standard optimizers in a record."""
    records = {"": record, **inner_records(record)}
    return {key: own["state"] for key, own in records.items() if not is_wrapped(own)}


def export(record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
    record = contents.without(record, "placeholder")  # Its own functions are not in it.
    if is_wrapped(record):
        inner = inner_records(record)
        states = {number: as_state_dict(own) for number, own in inner.items()}
        return decode(_with_inner(record["state"], states))
    return decode(as_state_dict(record))


def _with_inner(node: Node, states: dict[str, Node]) -> Node:
    if type(node) is dict:
        return {key: _with_inner(child, states) for key, child in node.items()}
    if type(node) is not tuple:
        return node
    if node[:1] == ("optimizer",):
        return states.get(str(node[-1]), node)
    return tuple(_with_inner(child, states) for child in node)
