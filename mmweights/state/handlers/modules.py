"""The handler for modules: the models, and any module in `extra`."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from mmweights.errors import ManifestError
from mmweights.format.records import Node
from mmweights.format.values import children
from mmweights.state.modules.capture import capture_weights
from mmweights.state.modules.load import PLAIN_VERSION, ModuleLoad
from mmweights.state.names import Names, under
from mmweights.state.plan import Load, Step
from mmweights.state.wrappers import bare_name
from mmweights.tensors.table import Table

KINDS = ("module",)


def matches(value: Any) -> bool:
    return isinstance(value, nn.Module)


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    weights, metadata = capture_weights(names.trees[label], f"{label}.", table, "extra", None)
    return {"class": type(value).__name__, "kind": "module", "state": weights, "metadata": metadata}


def plan(value: Any, label: str, record: dict[str, Node], load: Load) -> list[Step]:
    tree, (weights, metadata) = load.names.trees[label], _read(record, label)
    versions = metadata if metadata or record["class"] else None
    return ModuleLoad(tree, f"{label}.", weights, versions, load, with_metrics=True).steps()


def from_state_dict(node: Node, label: str) -> dict[str, Node]:
    """The record for a module that was saved as its state_dict()."""
    weights = {f"{label}.{bare_name(str(name))}": child for name, child in children(node)}
    versions = children(node[1]) if type(node) is tuple and node[0] == "OrderedDict" else []
    metadata = {f"{label}.{bare_name(str(name))}".rstrip(".") + ".": v for name, v in versions}
    return {"class": "", "kind": "module", "state": weights, "metadata": metadata}


def export(record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
    weights, metadata = _read(record, label)
    state: Any = OrderedDict((name, decode(node)) for name, node in weights.items())
    state._metadata = export_metadata(weights, metadata, decode)
    return state


def _read(record: dict[str, Node], label: str) -> tuple[dict[str, Node], dict[str, Node]]:
    sections = record["state"], record.get("metadata") or {}
    if not all(type(s) is dict and set(map(type, s)) <= {str} for s in sections):
        raise ManifestError("the manifest holds a malformed module")
    return under(f"{label}.", sections[0]), under(f"{label}.", sections[1])


def export_metadata(
    weights: dict[str, Node], metadata: dict[str, Node], decode: Callable[[Node], Any]
) -> dict[str, Any]:
    saved = {name[:-1]: decode(node) for name, node in metadata.items()}
    # The manifest leaves version 1 unsaid, and a module that is told none takes it for older.
    paths = (name.split(".") for name in (*weights, *saved))
    modules = dict.fromkeys(".".join(path[:n]) for path in paths for n in range(len(path)))
    return OrderedDict({name: dict(PLAIN_VERSION) for name in modules} | saved)
