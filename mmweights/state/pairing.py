"""Pair the tensors of a saved state with the live ones, to give each its shards and its device."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mmweights.format import containers, contents, values
from mmweights.format.records import Node
from mmweights.ranks import shards
from mmweights.state.hooks.homes import Homes
from mmweights.state.plan import Load
from mmweights.tensors import classes, layout


def sharded_targets(node: Node, live: Any, load: Load) -> dict[int, Tensor]:
    """The DTensors that rows belong in: the live ones, or else new ones like a parameter."""
    targets, info, weights = {}, load.loader.info, weight_storages(load)
    for child, tensor in beside(node, live):
        row = values.tensor_row(child)
        apart = shards.is_sharded(tensor) and layout.storage_of(tensor) not in weights
        if row is not None and apart and info(row).shape == tensor.shape:
            targets[row] = tensor
    for row in set(contents.rows(node)) - targets.keys():
        alike = (t for *_, t in load.weights.matched if t.shape == info(row).shape)
        if len(info(row).shards) > 1 and shards.is_sharded(like := next(alike, None)):
            dtype = layout.dtype_of(info(row).dtype)
            targets[row] = shards.empty_state(info(row).shape, dtype, like)
    for row, tensor in targets.items():
        load.loader.need(row, tensor)
    return targets


def homes(node: Node, shown: Callable[[], Any], load: Load) -> Callable[[int], torch.device]:
    """Return what gives the device for each row of a saved state. `shown` gives the live state."""

    def live() -> Iterator[tuple[int, Tensor]]:
        for child, tensor in beside(node, shown()):
            if "ndarray" not in contents.tags(child):
                yield from ((row, tensor) for row in contents.rows(child))

    return Homes(load, live)


def weight_storages(load: Load) -> set[int]:
    """A state_dict() in `extra` is the model's own memory, which the model's values must win."""
    return {layout.storage_of(tensor) for *_, tensor in load.weights.matched}


def beside(node: Node, live: Any, kinds: Any = Tensor) -> Iterator[tuple[Node, Any]]:
    """Yield each live tensor, or each value of other `kinds`, with the node in the same place."""
    node = values.unwrapped(node)
    if isinstance(live, kinds):
        yield node[1] if type(node) is tuple and node[:1] == ("parameter",) else node, live
    elif not containers.is_simple(live) and type(node) in (dict, tuple):
        held = classes.held_by(live)
        for key, child in values.members(node) if held else ():
            yield from beside(child, held.get(key), kinds)
