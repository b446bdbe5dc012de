"""Pair saved tensors with live ones: whether they fit, and which shards and device each gets."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mmweights.format import containers, nodes
from mmweights.format.records import Node, TensorInfo
from mmweights.ranks import shards
from mmweights.state.hooks.homes import Homes
from mmweights.state.plan import LoadContext
from mmweights.tensors import classes, layout


def why_unfit(info: TensorInfo, live: Tensor, any_dtype: bool = False) -> str | None:
    """Return why a live tensor cannot take a saved one's values, or None if it can."""
    if info.shape != live.shape:
        return f"saved {list(info.shape)}, model has {list(live.shape)}"
    dtype = layout.dtype_of(info.dtype)
    if dtype != live.dtype and not any_dtype and _generality(dtype) > _generality(live.dtype):
        return f"saved as {info.dtype}, which the model's {live.dtype} cannot hold"
    return None


def _generality(dtype: torch.dtype) -> int:
    """Return a number that puts integers below floats, and floats below complex numbers."""
    if dtype.is_complex:
        return 2
    return 1 if dtype.is_floating_point else 0


def beside(node: Node, live: Any, kinds: Any = Tensor) -> Iterator[tuple[Node, Any]]:
    """Yield each tensor in a live value, or each of other `kinds`, with the node in its place."""
    node = nodes.unwrapped(node)
    if isinstance(live, kinds):
        yield nodes.parameter_data(node), live
    elif type(node) not in containers.SCALARS and not containers.is_simple(live):
        live_children = classes.held_by(live)
        if live_children:
            for key, child in nodes.members(node):
                yield from beside(child, live_children.get(key), kinds)


def sharded_targets(node: Node, live: Any, load: LoadContext) -> dict[int, Tensor]:
    """Return, by row, the DTensors that a saved state's tensors belong in.

    Each is the live one in the same place, or else a new one that is sharded like a weight.
    """
    targets = {}
    for child, tensor in beside(node, live):
        row = nodes.tensor_row(child)
        if row is None or not shards.is_sharded(tensor):
            continue
        is_a_weight = layout.storage_of(tensor) in load.weights.storages
        if not is_a_weight and load.loader.info(row).shape == tensor.shape:
            targets[row] = tensor
    for row in set(nodes.rows(node)) - targets.keys():
        info = load.loader.info(row)
        weight = load.weights.by_shape.get(info.shape)
        if len(info.shards) > 1 and shards.is_sharded(weight):
            targets[row] = shards.empty_state(info.shape, layout.dtype_of(info.dtype), weight)
    for row, tensor in targets.items():
        load.loader.need(row, tensor)
    return targets


def homes(node: Node, present_state: Callable[[], Any], load: LoadContext) -> Homes:
    """Return a function that gives the device for each row of an object's saved state."""

    def live_tensors_by_row() -> Iterator[tuple[int, Tensor]]:
        for child, tensor in beside(node, present_state()):
            if "ndarray" not in nodes.tags(child):
                for row in nodes.rows(child):
                    yield row, tensor

    return Homes(load, live_tensors_by_row)


def no_state() -> None:
    """Return nothing, as the present state of an object that must not be asked for it."""
