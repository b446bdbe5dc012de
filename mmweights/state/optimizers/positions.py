"""Keep state that a wrapper has laid out its own way with the parameters that it belongs to.

Such state has only positions. So their names are saved beside it, and if the order has changed,
the wrapper loads it while the parameters stand in their saved order.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from mmweights.format import nodes
from mmweights.format.records import Node
from mmweights.state import wrappers
from mmweights.state.names import Names
from mmweights.state.optimizers import nested
from mmweights.state.optimizers.record import group_numbers, is_outside, names_of, parameters
from mmweights.state.plan import LoadContext
from mmweights.tensors.layout import tensors_in

MOVED = "this wrapper keeps state by position, so it needs the same parameters in the same order"


class Order(NamedTuple):
    """An optimizer, and its parameters in some order."""

    optimizer: Any
    parameters: list[Tensor]


Orders = list[Order]


def numbered_optimizers(wrapper: Any) -> dict[str, Any]:
    """Return whatever has a wrapper's parameters, by number: its leaves, or else itself."""
    if leaves := nested.inner_optimizers(wrapper):
        return leaves
    return {"0": wrapper} if hasattr(wrapper, "param_groups") else {}


def capture(
    wrapper: Any, own_state: Any, optimizers: dict[str, Any], names: Names
) -> dict[str, Node]:
    """Return the fields to add to a wrapper's record, whose state is about these optimizers."""
    fields: dict[str, Node] = {"by_parameter": _is_by_parameter(wrapper, own_state)}
    if optimizers:
        fields["order"] = {
            number: nodes.list_of(aliases[0] for aliases in names_of(optimizer, names.parameters))
            for number, optimizer in optimizers.items()
        }
    return fields


def _is_by_parameter(wrapper: Any, own_state: Any) -> bool:
    """Return whether a wrapper keeps all its own tensors under parameters, and none by position."""
    under_parameters: set[int] = set()
    for optimizer in wrappers.optimizers_in(wrapper):
        for attribute in getattr(optimizer, "__dict__", {}).values():
            if isinstance(attribute, Mapping) and all(isinstance(key, Tensor) for key in attribute):
                under_parameters.update(map(id, tensors_in(attribute)))
    return all(id(tensor) in under_parameters for tensor in tensors_in(own_state) if tensor.ndim)


def plan(wrapper: Any, record: dict[str, Node], load: LoadContext) -> Orders | None:
    """Return the saved order of each optimizer in a wrapper whose parameters have moved.

    Return None if they have moved in a way that the wrapper's state cannot follow.
    """
    saved_names = nodes.children(record.get("order"))
    optimizers = numbered_optimizers(wrapper) if saved_names else {}
    orders = []
    for number, node in saved_names:
        if number not in optimizers:
            continue
        optimizer = optimizers[number]
        live = parameters(optimizer)
        order = _live_positions([str(name) for _, name in nodes.children(node)], optimizer, load)
        if order is None or order == list(range(len(live))):
            continue
        if not (record.get("by_parameter") and _only_shuffles_groups(order, optimizer)):
            return None
        orders.append(Order(optimizer, [live[position] for position in order]))
    return orders


def _live_positions(saved_names: list[str], optimizer: Any, load: LoadContext) -> list[int] | None:
    """Return the position that each saved parameter has now, or -1 if it is gone.

    Return None if some have no names to go by, as those of a model that was not passed.
    """
    live_names = names_of(optimizer, load.names.parameters)
    if any(map(is_outside, saved_names)) or any(is_outside(names[0]) for names in live_names):
        return None
    position_of: dict[str | None, int] = {
        name: position for position, names in enumerate(live_names) for name in names
    }
    return [position_of.get(load.rename(name), -1) for name in saved_names]


def _only_shuffles_groups(order: list[int], optimizer: Any) -> bool:
    """Return whether an order has each of an optimizer's positions once, and in its own group."""
    groups = group_numbers(optimizer)
    if sorted(order) != list(range(len(groups))):
        return False
    return [groups[position] for position in order] == groups


@contextmanager
def arranged(orders: Orders) -> Iterator[None]:
    """Have some optimizers' parameters stand in other orders for as long as this block runs."""
    before = [Order(order.optimizer, parameters(order.optimizer)) for order in orders]
    try:
        _arrange(orders)
        yield
    finally:
        _arrange(before)


def _arrange(orders: Orders) -> None:
    for order in orders:
        remaining = iter(order.parameters)
        for group in order.optimizer.param_groups:
            group["params"][:] = islice(remaining, len(group["params"]))
