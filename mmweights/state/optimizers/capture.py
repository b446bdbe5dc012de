"""Turn an optimizer's state_dict into a record, with its tensors in the table."""

from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from mmweights.format import nodes, values
from mmweights.format.records import Node
from mmweights.format.values import Encoded, Parts
from mmweights.ranks import shards
from mmweights.state import wrappers
from mmweights.state.names import Names
from mmweights.state.optimizers import nested, positions
from mmweights.state.optimizers.record import (
    is_standard,
    names_of,
    other_items,
    parameters,
    whole_optimizer,
)
from mmweights.state.originals import function_parts
from mmweights.tensors import classes, codec, layout
from mmweights.tensors.layout import tensors_in
from mmweights.tensors.table import Table

# A record's values are encoded one by one, and may be decoded as one state_dict. They then lie
# within up to three more dicts: the state_dict, its "state", and the state of one parameter.
_LEVELS_AROUND_VALUES = 3


def capture_optimizer(optimizer: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    """Return the record of any optimizer, with those of the optimizers inside it."""
    state_dict, sources = nested.state_and_sources(optimizer)
    if not is_standard(state_dict, optimizer):
        return _capture_wrapper(optimizer, state_dict, sources, label, names, table)
    record = capture_standard(optimizer, state_dict, label, names, table)
    own_state = other_items(state_dict)
    if nested.has_inner_optimizers(optimizer) and tensors_in(own_state):
        record |= positions.capture(optimizer, own_state, {}, names)
    left_out = nested.left_out(optimizer, state_dict, sources)
    if inner := capture_left_out(left_out, label, names, table):
        record["inner"] = inner
    return record


def _capture_wrapper(
    wrapper: Any,
    state_dict: Any,
    sources: list[nested.Source],
    label: str,
    names: Names,
    table: Table,
) -> dict[str, Node]:
    """Return the record of a wrapper whose state_dict has a layout of its own."""
    inner: dict[str, Node] = {}
    leaves = set(map(id, wrappers.leaf_optimizers(wrapper)))

    def set_aside(source: nested.Source, inner_state_dict: Any, path: str, depth: int) -> Encoded:
        number = str(source.number)
        # The tag "wrapped" is one more level.
        inner[number] = capture_standard(
            source.optimizer, inner_state_dict, path, names, table, depth + 1
        )
        return Encoded(nodes.tagged("optimizer", number))

    def placeholder_parts(value: Any, path: str) -> Parts | None:
        # A wrapper may show an inner optimizer itself. That is saved below, as one left out.
        if id(value) in leaves:
            return "placeholder", path, classes.name_of(type(value))
        return function_parts(value, path)

    own_state = nested.replace_sources(state_dict, label, sources, set_aside)
    node = codec.encode(
        own_state, label, table, "optimizer", sharded=True, more=placeholder_parts, depth=1
    )
    inner |= capture_left_out(nested.left_out(wrapper, state_dict, sources), label, names, table)
    record = whole_optimizer(node, wrappers.optimizer_class_name(wrapper))
    record |= positions.capture(wrapper, own_state, _not_named_by(inner, wrapper), names)
    if inner:
        record["inner"] = inner
    return record


def _not_named_by(inner: dict[str, Node], wrapper: Any) -> dict[str, Any]:
    """Return, by number, the optimizers with a parameter whose name no inner record has."""
    optimizers = positions.numbered_optimizers(wrapper)
    named: set[int] = set()
    for number in inner:
        named.update(map(id, parameters(optimizers[number])))
    return {
        number: optimizer
        for number, optimizer in optimizers.items()
        if not named.issuperset(map(id, parameters(optimizer)))
    }


def capture_left_out(
    left_out: dict[str, Any], label: str, names: Names, table: Table
) -> dict[str, Node]:
    """Return the records of some optimizers that their owner's state_dict lacks, by number."""
    records = {}
    for number, optimizer in left_out.items():
        path = nested.inner_label(label, number)
        records[number] = capture_standard(optimizer, optimizer.state_dict(), path, names, table)
    return records


def capture_standard(
    optimizer: Any, state_dict: Any, label: str, names: Names, table: Table, depth: int = 0
) -> dict[str, Node]:
    """Return the record of an optimizer whose state_dict is laid out as torch's are.

    `depth` is how many containers lie around that state_dict within a wrapper's.
    """
    value_depth = depth + _LEVELS_AROUND_VALUES

    def encode(value: Any, path: str) -> Node:
        return codec.encode(
            value, path, table, "optimizer", sharded=True, more=function_parts, depth=value_depth
        )

    live = parameters(optimizer)
    first_names = [aliases[0] for aliases in names_of(optimizer, names.parameters)]
    groups = state_dict["param_groups"]
    state = dict(state_dict.get("state", {}))
    for key, parameter, name in zip(_state_keys(groups), live, first_names):
        if shards.is_sharded(parameter):
            _check_sharded_alike(state.get(key), parameter, f"{label}.{name}")
    class_name = type(wrappers.inner_optimizer(optimizer)).__name__
    other = other_items(state_dict)
    return describe(
        class_name, label, first_names, live, groups, state, other, table, encode, names.parameters
    )


def _state_keys(groups: list[dict[str, Any]]) -> list[Any]:
    """Return the key of each parameter in a state_dict's "state", by position."""
    return [key for group in groups for key in group["params"]]


def _check_sharded_alike(state: Any, parameter: Tensor, path: str) -> None:
    """Raise unless a load would shard a parameter's state the way that it is sharded now."""
    for tensor in tensors_in(state):
        if shards.placements(tensor) != shards.state_placements(tensor.shape, parameter):
            raise values.refuse(path, "its state is not sharded like the parameter")


def describe(
    class_name: str,
    label: str,
    names: list[str] | None,
    live: list[Tensor],
    groups: list[dict[str, Any]],
    state: dict[Any, Any],
    other: dict[str, Any],
    table: Table,
    encode: Callable[[Any, str], Node],
    in_models: Container[int],
) -> dict[str, Node]:
    """Return the record of a standard state_dict, which lays its state out by position.

    Args:
        names, live: The parameters' names and tensors. Another format has neither.
        groups, state, other: The state_dict's "param_groups", its "state", and the rest of it.
        encode: Returns the node of a value, given its key path.
        in_models: The ids of the parameters whose values are saved with a model.
    """
    keys = _state_keys(groups)
    labels = names or [str(position) for position in range(len(keys))]
    other_state = dict(state)
    by_position = {
        position: other_state.pop(key) for position, key in enumerate(keys) if key in other_state
    }
    paths = [f"{label}.{labels[position]}" for position in by_position]
    encoded = codec.encode_states(list(by_position.values()), paths, table, "optimizer", encode)
    node_by_position = dict(zip(by_position, encoded))
    return {
        "class": class_name,
        "kind": "optimizer",
        "names": None if names is None else nodes.list_of(names),
        "dtypes": nodes.list_of([layout.DTYPE_NAMES.get(parameter.dtype) for parameter in live]),
        "sizes": nodes.list_of(len(group["params"]) for group in groups),
        "groups": encode(list(map(_settings_of, groups)), f"{label}.groups"),
        "state": nodes.list_of(map(node_by_position.get, range(len(keys)))),
        "outside": {
            name: encode(_value_of(parameter), f"{label}.{name}")
            for name, parameter in zip(labels, live)
            if id(parameter) not in in_models
        },
        "other_state": encode(other_state, f"{label}.state"),
        "other": encode(other, f"{label}.other"),
    }


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _value_of(parameter: Tensor) -> Tensor:
    """Return a parameter as a plain tensor. A DTensor stays, as a detached one hides its ties."""
    return parameter if shards.is_sharded(parameter) else parameter.detach()
