"""Turn a module's state_dict into nodes, with its tensors in the table."""

from collections.abc import Container
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from mmweights.format.records import Node
from mmweights.ranks import shards
from mmweights.state.modules import attached
from mmweights.state.modules.load import PLAIN_VERSION
from mmweights.state.names import Tree
from mmweights.tensors import classes, codec, layout
from mmweights.tensors.private import holds_its_values
from mmweights.tensors.table import Label, Table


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
