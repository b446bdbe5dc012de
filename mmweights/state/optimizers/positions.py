"""Keep state that a wrapper has laid out its own way with the parameters that it belongs to.

Such state has only positions. So their names are saved beside it, and if the order has changed,
the wrapper loads it while the parameters stand in their saved order.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch import Tensor

from mmweights.format import values
from mmweights.format.records import Node
from mmweights.state import wrappers
from mmweights.state.names import Names
from mmweights.state.optimizers.record import names_of, parameters
from mmweights.state.plan import Load
from mmweights.tensors.layout import tensors_in

Orders = list[tuple[Any, list[Tensor]]]  # Optimizers, each with its parameters as saved.
MOVED = "this wrapper keeps state by position, so it needs the same parameters in the same order"


def holders(wrapper: Any) -> dict[str, Any]:
    """Whatever has the parameters, by number."""
    own = [wrapper] if hasattr(wrapper, "param_groups") else []
    return {
        str(number): core for number, core in enumerate(wrappers.leaf_optimizers(wrapper) or own)
    }


def capture(wrapper: Any, own: Any, held: dict[str, Any], names: Names) -> dict[str, Node]:
    """The fields for the record of a wrapper, whose state `own` is about the `held` optimizers."""
    orders = {
        number: ("list", *(aliases[0] for aliases in names_of(core, names.parameters)))
        for number, core in held.items()
    }
    return {"by_parameter": _is_by_parameter(wrapper, own), **({"order": orders} if held else {})}


def _is_by_parameter(wrapper: Any, own: Any) -> bool:
    """Whether a wrapper keeps all its own tensors under parameters, and none by position."""
    keyed = {
        id(tensor)
        for optimizer in wrappers.optimizers_in(wrapper)
        for held in getattr(optimizer, "__dict__", {}).values()
        if isinstance(held, Mapping) and all(isinstance(key, Tensor) for key in held)
        for tensor in tensors_in(held)
    }
    return all(id(tensor) in keyed for tensor in tensors_in(own) if tensor.ndim)


def plan(wrapper: Any, record: dict[str, Node], load: Load) -> Orders | None:
    """None if the parameters have moved, and the state cannot follow them."""
    orders = Orders()
    for number, node in values.children(record.get("order")):
        if (core := holders(wrapper).get(number)) is None:
            continue
        saved = [str(name) for _, name in values.children(node)]
        live, names = parameters(core), names_of(core, load.names.parameters)
        # The parameters of a model that was not passed have no names to go by.
        if any(name.startswith("#") for name in (*saved, *(own[0] for own in names))):
            continue
        places = {name: at for at, aliases in enumerate(names) for name in aliases}
        order = [places.get(load.rename(name) or "", -1) for name in saved]
        if order == [*range(len(live))]:
            continue
        groups = [g for g, group in enumerate(core.param_groups) for _ in group["params"]]
        is_shuffled = sorted(order) == [*range(len(live))]
        if not (
            record.get("by_parameter") and is_shuffled and groups == [groups[n] for n in order]
        ):
            return None
        orders.append((core, [live[at] for at in order]))
    return orders


@contextmanager
def arranged(orders: Orders) -> Iterator[None]:
    before = [(optimizer, parameters(optimizer)) for optimizer, _ in orders]
    try:
        _arrange(orders)
        yield
    finally:
        _arrange(before)


def _arrange(orders: Orders) -> None:
    for optimizer, order in orders:
        rest = iter(order)
        for group in optimizer.param_groups:
            group["params"][:] = islice(rest, len(group["params"]))
