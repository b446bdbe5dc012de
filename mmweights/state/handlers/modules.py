"""The handler for modules: the models, and any module in `extra`."""

from collections import OrderedDict
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mmweights.errors import ManifestError
from mmweights.format.records import Node
from mmweights.format.values import children
from mmweights.ranks import shards
from mmweights.state.handlers import attached
from mmweights.state.handlers.module_load import PLAIN_VERSION, ModuleLoad
from mmweights.state.names import Names, Tree, under
from mmweights.state.plan import Load, Step
from mmweights.state.wrappers import bare_name
from mmweights.tensors import classes, codec, layout
from mmweights.tensors.private import holds_its_values
from mmweights.tensors.table import Label, Table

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


def capture_weights(
    tree: Tree,
    prefix: str,
    table: Table,
    role: str,
    trained: set[int] | None,
    left_out: Container[str] = (),
) -> tuple[dict[str, Node], dict[str, Node]]:
    """Return weights and version metadata. `trained` are the ids of optimized parameters."""
    state, parameters = tree.root.state_dict(), tree.parameters
    weights: dict[str, Node] = {}
    plain: list[Tensor] = []
    labels: list[Label] = []
    for key, value in state.items():
        if (name := tree.to_name(key)) in left_out:
            continue
        live = parameters.get(name)
        if live is None:
            label: Label = (prefix + name, role, "buffer", None)
        else:
            moving = live.requires_grad and (trained is None or id(live) in trained)
            is_trained = moving if role == "model" else None
            label = (prefix + name, role, None if moving else "frozen", is_trained)
        if layout.is_plain(value):
            weights[prefix + name] = None  # This keeps its place in the order.
            plain.append(value)
            labels.append(label)
        else:
            weights[prefix + name] = _unusual_weight(value, live, label, table)
    weights.update(zip((label[0] for label in labels), table.add_all(plain, labels, key=labels)))
    return weights, _capture_metadata(tree, getattr(state, "_metadata", {}), prefix, table, role)


def _unusual_weight(value: Any, live: Tensor | None, label: Label, table: Table) -> Node:
    """Encode an item of a state_dict that is not an ordinary tensor. `live` is its parameter."""
    name, role, steady, is_trained = label
    if not isinstance(value, Tensor) or is_lazy(value) or not layout.is_strided(value):
        return codec.encode(value, name, table, role)
    if not layout.is_copyable(value) and holds_its_values(type(value)):
        value = classes.bare(value)  # The model supplies the class.
    if _is_same_shard(live, value):
        value = live  # Its detached copies do not show their tie.
    if type(value) is Tensor or not classes.is_wrapper(value):
        return "tensor", table.add(value, *label)
    first = len(table.entries)
    node = codec.encode(value, name, table, role)
    for row in range(first, len(table.entries)):
        # What is inside a frozen one, such as a quantized weight, may only look like floats.
        table.change(row, steady=steady, is_trained=is_trained or None)
    return node


def _capture_metadata(
    tree: Tree, versions: dict[str, Any], prefix: str, table: Table, role: str
) -> dict[str, Node]:
    metadata = {}
    for name, place in tree.places.items():
        found, metric = versions.get(place.path[:-1], {}), attached.metric_state(place.module)
        if metric or found != PLAIN_VERSION:
            value, own_role = (found | metric, "extra") if metric else (found, role)
            metadata[prefix + name] = codec.encode(
                value, f"{prefix}{name}_metadata", table, own_role
            )
    return metadata


def _is_same_shard(live: Any, value: Any) -> bool:
    if not (shards.is_sharded(live) and shards.is_sharded(value)):
        return False
    ours, theirs = (shards.local_part(tensor)[0] for tensor in (live, value))
    if not ours.numel():  # No memory to go by, and no values to get wrong.
        return bool((live.shape, live.dtype) == (value.shape, value.dtype))
    return layout.identity(ours) == layout.identity(theirs)
