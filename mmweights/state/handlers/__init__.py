"""One handler for each kind of live object. To add a kind, write its module and list it here.

Three places also ask a record for its kind, and a new kind must be given its answer in each:
`capture.has_moved_on`, `hidden/other_ranks.py` and `format/contents.py`.
"""

from collections.abc import Callable
from typing import Any, Protocol

from mmweights.format.records import Node
from mmweights.state.handlers import generators, loaders, modules, objects, optimizers
from mmweights.state.names import Names
from mmweights.state.plan import Action, LoadContext
from mmweights.tensors.table import Table


class Handler(Protocol):
    """A module that saves and restores one kind of object.

    A record is what a manifest holds of one object. `label` names the object in messages, and
    comes before the names of its tensors.
    """

    @property
    def KINDS(self) -> tuple[str, ...]:
        """The kinds of record that it writes, and so can read."""

    def matches(self, value: Any) -> bool:
        """Return whether a value is an object of its kind."""

    def capture(self, value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
        """Return a record of `class`, `kind` and `state`, with its tensors put in the table."""

    def from_state_dict(self, state_dict: Node, label: str) -> dict[str, Node] | None:
        """Return a record for an object whose state_dict was saved as a plain value, or None."""

    def plan(
        self, value: Any, label: str, record: dict[str, Node], load: LoadContext
    ) -> list[Action]:
        """Report what does not fit, and return the actions that restore it. Change nothing."""

    def export(self, record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
        """Return the saved state as the object's own state_dict."""


# The first that matches is chosen, so `objects`, which takes anything with a state_dict, is last.
_HANDLERS: tuple[Handler, ...] = (modules, optimizers, generators, loaders, objects)


def for_value(value: Any) -> Handler | None:
    """Return the handler of an object, or None for a plain value."""
    return next((handler for handler in _HANDLERS if handler.matches(value)), None)


def for_object(value: Any) -> Handler:
    """Return the handler of a value that is known to be an object."""
    return for_value(value) or objects


def for_record(record: dict[str, Node]) -> Handler:
    """Return a handler that can export a record."""
    return next((handler for handler in _HANDLERS if record.get("kind") in handler.KINDS), objects)
