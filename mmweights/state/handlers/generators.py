"""The handler for random number generators."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mmweights.format.records import Node
from mmweights.state.generators import get_state, is_generator, rejects, set_state
from mmweights.state.names import Names
from mmweights.state.plan import Load, Phase, Step
from mmweights.tensors import codec
from mmweights.tensors.table import Table

KINDS = ("generator",)


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    state = codec.encode(get_state(value), label, table, "extra")
    return {"class": type(value).__name__, "kind": "generator", "state": state}


def plan(value: Any, label: str, record: dict[str, Node], load: Load) -> list[Step]:
    if problem := rejects(value, state := load.loader.value(record["state"])):
        load.report.mismatched[label] = problem
    load.generators.append(value)
    return [] if problem else [Step(Phase.GENERATORS, partial(set_state, value, state))]


def export(record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
    return decode(record["state"])


matches = is_generator
