"""The handler for random number generators in `extra`. Handler describes each function."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mmweights.format.records import Node
from mmweights.state import generators
from mmweights.state.names import Names
from mmweights.state.plan import Action, LoadContext, Phase
from mmweights.tensors import codec
from mmweights.tensors.table import Table

KINDS = ("generator",)


def matches(value: Any) -> bool:
    return generators.is_generator(value)


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    state = codec.encode(generators.get_state(value), label, table, "extra")
    return {"class": type(value).__name__, "kind": "generator", "state": state}


def from_state_dict(state_dict: Node, label: str) -> None:
    """Return no record, as a generator has no state_dict."""


def plan(value: Any, label: str, record: dict[str, Node], load: LoadContext) -> list[Action]:
    load.generators.append(value)
    state = load.loader.value(record["state"])
    if problem := generators.why_unusable(value, state):
        load.report.mismatched[label] = problem
        return []
    return [Action(Phase.GENERATORS, partial(generators.set_state, value, state))]


def export(record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
    return decode(record["state"])
