"""The handler for modules in `extra`. Handler describes each function; modules/ does the work."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from mmweights.format import nodes
from mmweights.format.records import Node
from mmweights.state.modules.capture import capture_module
from mmweights.state.modules.load import module_actions
from mmweights.state.modules.match import match_module
from mmweights.state.modules.record import PLAIN_VERSION, SavedModule
from mmweights.state.names import Names
from mmweights.state.plan import Action, LoadContext
from mmweights.state.wrappers import bare_name
from mmweights.tensors.table import Table

KINDS = ("module",)


def matches(value: Any) -> bool:
    return isinstance(value, nn.Module)


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    saved = capture_module(names.trees[label], f"{label}.", table, "extra", trained=None)
    return saved.as_record(type(value).__name__)


def from_state_dict(state_dict: Node, label: str) -> dict[str, Node]:
    def full_name(key: Any) -> str:
        return f"{label}.{bare_name(str(key))}"

    weights = {full_name(key): node for key, node in nodes.children(state_dict)}
    versions = nodes.children(nodes.module_versions(state_dict))
    metadata = {full_name(key).rstrip(".") + ".": node for key, node in versions}
    return SavedModule(weights, metadata).as_record(class_name="")


def plan(value: Any, label: str, record: dict[str, Node], load: LoadContext) -> list[Action]:
    saved = SavedModule.from_record(record, label)
    module_plan = match_module(load.names.trees[label], f"{label}.", saved, load, with_metrics=True)
    return module_actions(module_plan, load)


def export(record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
    saved = SavedModule.from_record(record, label)
    state_dict: Any = OrderedDict((name, decode(node)) for name, node in saved.weights.items())
    state_dict._metadata = export_metadata(saved.weights, saved.metadata, decode)
    return state_dict


def export_metadata(
    weights: dict[str, Node], metadata: dict[str, Node], decode: Callable[[Node], Any]
) -> dict[str, Any]:
    """Return the `_metadata` of the state_dict that has these weights."""
    saved = {prefix[:-1]: decode(node) for prefix, node in metadata.items()}
    # The manifest leaves version 1 unsaid, and a module that is told none takes it for older.
    versions: dict[str, Any] = OrderedDict()
    for name in (*weights, *saved):
        parts = name.split(".")
        for length in range(len(parts)):
            versions.setdefault(".".join(parts[:length]), dict(PLAIN_VERSION))
    versions.update(saved)
    return versions
