"""The handler for optimizers. Handler describes each function, and optimizers/ does the work."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from mmweights.format import nodes
from mmweights.format.records import Node
from mmweights.state.names import Names
from mmweights.state.optimizers.capture import capture_optimizer
from mmweights.state.optimizers.record import (
    as_state_dict,
    is_wrapped,
    whole_optimizer,
    wrapper_state_dict,
)
from mmweights.state.optimizers.wrapped import plan_optimizer
from mmweights.state.plan import Action, LoadContext
from mmweights.tensors.table import Table

KINDS = ("optimizer",)


def matches(value: Any) -> bool:
    return isinstance(value, Optimizer)


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    return capture_optimizer(value, label, names, table)


def from_state_dict(state_dict: Node, label: str) -> dict[str, Node]:
    return whole_optimizer(state_dict)


def plan(value: Any, label: str, record: dict[str, Node], load: LoadContext) -> list[Action]:
    return plan_optimizer(value, label, record, load)


def export(record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
    # With no live optimizer, there is nothing to put in the place of its functions.
    record = nodes.without(record, "placeholder")
    return decode(wrapper_state_dict(record) if is_wrapped(record) else as_state_dict(record))
