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


def capture_weights(
    tree: Tree,
    prefix: str,
    table: Table,
    role: str,
    trained: set[int] | None,
    left_out: Container[str] = (),
) -> tuple[dict[str, Node], dict[str, Node]]:
    """Return weights and version metadata. `trained` are the ids of optimized parameters."""
    state, weights = tree.root.state_dict(), {}
    parameters = tree.parameters()
    for key, value in state.items():
        if (name := tree.to_name(key)) in left_out:
            continue
        if isinstance(value, Tensor) and not is_lazy(value) and layout.is_strided(value):
            steady: str | None = "buffer"
            if not layout.is_copyable(value) and holds_its_values(type(value)):
                value = classes.bare(value)  # The model supplies the class.
            if (live := parameters.get(name)) is not None:
                moving = live.requires_grad and (trained is None or id(live) in trained)
                steady = None if moving else "frozen"
                if _is_same_shard(live, value):
                    value = live  # Its detached copies do not show their tie.
            if type(value) is Tensor or not classes.is_wrapper(value):
                weights[prefix + name] = ("tensor", table.add(value, prefix + name, role, steady))
                continue
            first = len(table.tensors)
            weights[prefix + name] = codec.encode(value, prefix + name, table, role)
            for inner in table.tensors[first:]:
                inner.steady = steady
        else:
            weights[prefix + name] = codec.encode(value, prefix + name, table, role)
    versions, metadata = getattr(state, "_metadata", {}), {}
    for name, place in tree.places.items():
        found, path = versions.get(place.path[:-1], {}), f"{prefix}{name}_metadata"
        if metric := attached.metric_state(place.module):
            metadata[prefix + name] = codec.encode(found | metric, path, table, "extra")
        elif found != PLAIN_VERSION:
            metadata[prefix + name] = codec.encode(found, path, table, role)
    return weights, metadata


def _is_same_shard(live: Any, value: Any) -> bool:
    if not (shards.is_sharded(live) and shards.is_sharded(value)):
        return False
    ours, theirs = (shards.local_part(tensor)[0] for tensor in (live, value))
    if not ours.numel():  # No memory to go by, and no values to get wrong.
        return bool((live.shape, live.dtype) == (value.shape, value.dtype))
    return layout.identity(ours) == layout.identity(theirs)
