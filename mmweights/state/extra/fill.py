"""Decode the plain values of `extra`, and fill the tensors and arrays that were passed there."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from mmweights.format import containers, contents, values
from mmweights.format.records import Node
from mmweights.state import pairing
from mmweights.state.plan import Load, Phase, Step
from mmweights.tensors import classes, codec, layout
from mmweights.tensors.table import Table

_BULK = 4 << 10  # From this size on, a live tensor itself stands for the saved one in the result.


def plan(
    nodes: dict[str, Node], live: dict[str, Any], load: Load, more: codec.Builders
) -> tuple[dict[str, Any], list[Step]]:
    """Return the saved values, and the steps that fill the live ones."""
    given = pairing.sharded_targets(nodes, live, load) if load.is_sharded else {}
    load.filled.update(map(id, given.values()))
    copies = list(given.items())
    passed = list(pairing.beside(nodes, live, Tensor | np.ndarray))
    weights = pairing.weight_storages(load) if passed else set()
    out_of_reach = _rows_that_are_read(nodes, live) if passed else set()
    for node, value in passed:
        if id(value) in load.filled or not (found := _memory_for(node, value, load)):
            continue
        row, memory = found
        if layout.storage_of(memory) not in weights:
            load.loader.need(row, memory)
            load.filled.add(id(value))
            copies.append(found)
            if memory.nbytes >= _BULK and row not in out_of_reach:
                given.setdefault(row, memory)
    saved = {key: load.loader.value(node, more=more, given=given) for key, node in nodes.items()}
    # What is left is of a kind that only its own copy_ can fill, such as a sparse tensor.
    others = [
        (value, decoded)
        for value, decoded in _alike(live, saved)
        if id(value) not in load.filled
        if isinstance(value, np.ndarray) or layout.storage_of(value) not in weights
    ]
    load.filled.update(id(value) for value, _ in others)
    steps = partial(load.loader.copy, copies), partial(_copy, others)
    return saved, [Step(Phase.WEIGHTS, step) for step in steps]


def _memory_for(node: Node, live: Any, load: Load) -> tuple[int, Tensor] | None:
    """Return a node's row, and the live memory that it can be read straight into."""
    if isinstance(live, np.ndarray):
        return _memory_of_array(node, live, load)
    row = values.tensor_row(node)
    if row is None or is_lazy(live) or not layout.is_copyable(live) or live.is_meta:
        return None
    info = load.loader.info(row)
    dtype = layout.dtype_of(info.dtype)
    can_take = dtype == live.dtype or (dtype.is_floating_point and live.is_floating_point())
    if not can_take or info.shape != live.shape or _is_expanded(live):
        return None
    return row, live.detach() if type(live) is not Tensor else live


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))


def _memory_of_array(node: Node, live: Any, load: Load) -> tuple[int, Tensor] | None:
    """The codec makes a tensor of an array's own memory, where its layout allows."""
    if type(node) is not tuple or node[:1] != ("ndarray",) or len(node) < 2:
        return None
    if (
        not live.flags.writeable
        or live.dtype.hasobject
        or type(live) not in (np.ndarray, np.memmap)
    ):
        return None
    own = codec.encode(live, "", table := Table(), "extra")
    if own[2:] != node[2:] or table.parts[0].data_ptr() != live.ctypes.data:
        return None
    return _memory_for(node[1], table.parts[0], load)


def _rows_that_are_read(node: Node, live: Any) -> set[int]:
    """Return the rows within instances whose own code sees them as they are built.

    A live tensor cannot stand for these, as it gets its values only after everything is checked.
    """
    if containers.is_simple(live) or isinstance(live, Tensor | np.ndarray):
        return set()
    is_instance = type(node) is tuple and node[:1] == ("instance",)
    if is_instance and hasattr(live, "__setstate__"):
        return set(contents.rows(node))
    held = classes.held_by(live)
    below = (_rows_that_are_read(child, held.get(key)) for key, child in values.members(node))
    return set().union(*below)


def _alike(live: Any, saved: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each live tensor or array with the saved one in its place, if that has its form."""
    if isinstance(live, Tensor | np.ndarray):
        is_same_kind = isinstance(saved, Tensor if isinstance(live, Tensor) else np.ndarray)
        if is_same_kind and live is not saved and _form(live) == _form(saved):
            yield live, saved
    elif not containers.is_simple(live):
        held, found = classes.held_by(live), classes.held_by(saved)
        for key in held.keys() & found.keys():
            yield from _alike(held[key], found[key])


def _form(value: Any) -> Any:
    if is_lazy(value):
        return id(value)
    is_float = (
        value.dtype.kind == "f" if isinstance(value, np.ndarray) else value.is_floating_point()
    )
    return value.shape, "float" if is_float else value.dtype


def _copy(pairs: list[tuple[Any, Any]]) -> None:
    for live, saved in pairs:
        # One that is read-only or expanded stays as it is. The caller has its value in .extra.
        with suppress(RuntimeError, ValueError):
            if isinstance(live, np.ndarray):
                np.copyto(live, saved)
            else:
                with torch.inference_mode(live.is_inference()), torch.no_grad():
                    live.copy_(saved)
