"""One handler for each kind of live object. To add a kind, write its module and list it here."""

from collections.abc import Callable
from typing import Any, Protocol

from mmweights.format.records import Node
from mmweights.state.handlers import generators, loaders, modules, objects, optimizers
from mmweights.state.names import Names
from mmweights.state.plan import Load, Step
from mmweights.tensors.table import Table


class Handler(Protocol):
    """`label` names the object in messages, and prefixes the names of its tensors."""

    @property
    def KINDS(self) -> tuple[str, ...]:
        """The kinds of record that it writes, and so can read."""

    def matches(self, value: Any) -> bool: ...

    def capture(self, value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
        """Return a record of `class`, `kind` and `state`, with its tensors put in the table."""

    def plan(self, value: Any, label: str, record: dict[str, Node], load: Load) -> list[Step]:
        """Report what does not fit, and return the steps that restore it. Change nothing."""

    def export(self, record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
        """The saved state as the object's own state_dict."""


_HANDLERS: tuple[Handler, ...] = (modules, optimizers, generators, loaders, objects)


def for_value(value: Any) -> Handler | None:
    """None for a plain value."""
    return next((handler for handler in _HANDLERS if handler.matches(value)), None)


def for_record(record: dict[str, Node]) -> Handler:
    return next((handler for handler in _HANDLERS if record.get("kind") in handler.KINDS), objects)
