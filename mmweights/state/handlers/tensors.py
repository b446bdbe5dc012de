"""Tensors and arrays in `extra` and in objects' state that are filled where they are."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmweights.format import contents, plain, values
from mmweights.format.records import Node
from mmweights.ranks import shards
from mmweights.state.hooks.homes import Homes
from mmweights.state.plan import Load, Phase, Step
from mmweights.tensors import layout


def sharded_targets(node: Node, live: Any, load: Load) -> dict[int, Tensor]:
    """The DTensors that rows belong in: the live ones, or else new ones like a parameter."""
    targets, info, weights = {}, load.loader.info, _weights(load)
    for child, tensor in _beside(node, live):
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
        for child, tensor in _beside(node, shown()):
            if "ndarray" not in contents.tags(child):
                yield from ((row, tensor) for row in contents.rows(child))

    return Homes(load, live)


def _weights(load: Load) -> set[int]:
    """A state_dict() in `extra` is the model's own memory, which the model's values must win."""
    return {layout.storage_of(tensor) for *_, tensor in load.weights.matched}


def _beside(node: Node, live: Any) -> Iterator[tuple[Node, Tensor]]:
    """Each live tensor, with the node in the same place."""
    node = values.unwrapped(node)
    if isinstance(live, Tensor):
        yield node[1] if type(node) is tuple and node[:1] == ("parameter",) else node, live
    elif held := _items(live):
        for key, child in values.children(node):
            yield from _beside(child, held.get(key))


def _items(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if plain.is_record(value) or isinstance(value, Namespace | SimpleNamespace):
        return getattr(value, "__dict__", {})
    return value if isinstance(value, dict) else {}


def plan_plain(
    nodes: dict[str, Node], live: dict[str, Any], load: Load
) -> tuple[dict[str, Any], list[Step]]:
    """Return the plain values of `extra`, and the steps that fill those that were passed."""
    sharded = sharded_targets(nodes, live, load) if load.is_sharded else {}
    saved = {key: load.loader.value(node, given=sharded) for key, node in nodes.items()}
    weights = _weights(load) if (pairs := [*_fillable(live, saved)]) else ()
    pairs = [
        p for p in pairs if not isinstance(p[0], Tensor) or layout.storage_of(p[0]) not in weights
    ]
    load.filled.update(id(target) for target in (*sharded.values(), *(old for old, _ in pairs)))
    copy = [partial(load.loader.copy, [*sharded.items()])] if sharded else []
    return saved, [Step(Phase.WEIGHTS, run) for run in (*copy, partial(_fill, pairs))]


def _fillable(live: Any, saved: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(live, Tensor | np.ndarray):
        alike = isinstance(saved, Tensor if isinstance(live, Tensor) else np.ndarray)
        if alike and live is not saved and _form(live) == _form(saved):
            yield live, saved
    elif (held := _items(live)) and (found := _items(saved)):
        for key in held.keys() & found.keys():
            yield from _fillable(held[key], found[key])


def _form(value: Any) -> Any:
    return id(value) if torch.nn.parameter.is_lazy(value) else (value.shape, value.dtype)


def _fill(pairs: list[tuple[Any, Any]]) -> None:
    for live, saved in pairs:
        # One that is read-only or expanded stays as it is. The caller has its value in .extra.
        with suppress(RuntimeError, ValueError):
            if isinstance(live, np.ndarray):
                np.copyto(live, saved)
            else:
                with torch.inference_mode(live.is_inference()), torch.no_grad():
                    live.copy_(saved)
