"""Turn a module's state_dict into nodes, with its tensors in the table."""

from collections.abc import Container
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from mmweights.format import nodes
from mmweights.format.records import Node
from mmweights.ranks import shards
from mmweights.state.modules import attached
from mmweights.state.modules.record import PLAIN_VERSION, SavedModule
from mmweights.state.names import Tree
from mmweights.tensors import classes, codec, layout
from mmweights.tensors.private import holds_its_values
from mmweights.tensors.table import Label, Table


def capture_module(
    tree: Tree,
    prefix: str,
    table: Table,
    role: str,
    trained: set[int] | None,
    left_out: Container[str] = (),
) -> SavedModule:
    """Return a module's weights and metadata, with `prefix` before their names.

    Args:
        role: Which of the checkpoint's files its tensors go in.
        trained: The ids of the parameters that optimizers hold, or None if that is unknown.
        left_out: The names of weights not to save.
    """
    state_dict = tree.root.state_dict()
    weights: dict[str, Node] = {}
    # Ordinary tensors go into the table together, which is quicker.
    ordinary: list[Tensor] = []
    labels: list[Label] = []
    for name, value in tree.by_name(state_dict).items():
        if name in left_out:
            continue
        full_name = prefix + name
        parameter = tree.parameters.get(name)
        label = _label(full_name, parameter, role, trained)
        if layout.is_plain(value):
            weights[full_name] = None  # This keeps its place in the order.
            ordinary.append(value)
            labels.append(label)
        else:
            weights[full_name] = _capture_unusual(value, parameter, label, table)
    ordinary_names = [full_name for full_name, _, _, _ in labels]
    weights.update(zip(ordinary_names, table.add_all(ordinary, labels, key=labels)))
    versions = getattr(state_dict, "_metadata", {})
    return SavedModule(weights, _capture_metadata(tree, versions, prefix, table, role))


def _label(name: str, parameter: Tensor | None, role: str, trained: set[int] | None) -> Label:
    """Return what the table is told of a weight. `parameter` is None for any other weight."""
    if parameter is None:
        return name, role, "buffer", None
    changes = parameter.requires_grad and (trained is None or id(parameter) in trained)
    steady = None if changes else "frozen"
    is_trained = changes if role == "model" else None
    return name, role, steady, is_trained


def _capture_unusual(value: Any, parameter: Tensor | None, label: Label, table: Table) -> Node:
    """Return the node for an item of a state_dict that is not an ordinary tensor."""
    name, role, steady, is_trained = label
    if not isinstance(value, Tensor) or is_lazy(value) or not layout.is_strided(value):
        return codec.encode(value, name, table, role)
    if not layout.is_copyable(value) and holds_its_values(type(value)):
        value = classes.bare(value)  # The model supplies the class.
    if _is_same_shard(parameter, value):
        value = parameter  # Its detached copies do not show their tie.
    if type(value) is Tensor or not classes.is_wrapper(value):
        return nodes.tensor(table.add(value, *label))
    first_row = len(table.entries)
    node = codec.encode(value, name, table, role)
    for row in range(first_row, len(table.entries)):
        # What is inside a frozen one, such as a quantized weight, may only look like floats.
        table.change(row, steady=steady, is_trained=is_trained or None)
    return node


def _is_same_shard(parameter: Any, value: Any) -> bool:
    """Return whether both are DTensors, and this rank's parts of them are the same memory."""
    if not (shards.is_sharded(parameter) and shards.is_sharded(value)):
        return False
    parameter_part, _ = shards.local_part(parameter)
    value_part, _ = shards.local_part(value)
    if not parameter_part.numel():  # No memory to go by, and no values to get wrong.
        return bool(parameter.shape == value.shape and parameter.dtype == value.dtype)
    return layout.identity(parameter_part) == layout.identity(value_part)


def _capture_metadata(
    tree: Tree, versions: dict[str, Any], prefix: str, table: Table, role: str
) -> dict[str, Node]:
    """Return the metadata of each submodule that has more than the plain version."""
    metadata = {}
    for module_prefix, place in tree.places.items():
        version = versions.get(place.path[:-1], {})
        metric = attached.metric_state(place.module)
        if version == PLAIN_VERSION and not metric:
            continue
        key = prefix + module_prefix
        if metric:
            metadata[key] = codec.encode(version | metric, f"{key}_metadata", table, "extra")
        else:
            metadata[key] = codec.encode(version, f"{key}_metadata", table, role)
    return metadata
