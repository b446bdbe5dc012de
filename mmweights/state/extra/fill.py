"""Decode the plain values of `extra`, and fill the tensors and arrays that were passed there.

One that shares memory with a weight is never filled. A state_dict() in `extra` is the model's own
memory, where the model's values must win.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from mmweights.format import containers, nodes
from mmweights.format.records import Node
from mmweights.state import pairing
from mmweights.state.plan import Action, Copy, LoadContext, Phase
from mmweights.tensors import classes, codec, layout
from mmweights.tensors.table import Table

# From this size on, a live tensor itself stands for the saved one in the result.
_WORTH_SHARING_BYTES = 4 << 10


class PlainValues(NamedTuple):
    """The saved plain values by key, and the actions that fill the live tensors and arrays."""

    values: dict[str, Any]
    actions: list[Action]


class _Pair(NamedTuple):
    """A live tensor or array, and the decoded one in the same place."""

    live: Any
    saved: Any


def plan(
    saved: dict[str, Node], live: dict[str, Any], load: LoadContext, builders: codec.Builders
) -> PlainValues:
    """Decode the saved values, and plan to fill the live ones. Their ids go in `load.filled`."""
    sharded = pairing.sharded_targets(saved, live, load) if load.is_sharded else {}
    load.filled.update(map(id, sharded.values()))
    copies = _plan_direct_copies(saved, live, load)
    stand_ins = _stand_ins(copies, saved, live) | sharded
    decoded = {
        key: load.loader.value(node, more=builders, given=stand_ins) for key, node in saved.items()
    }
    # What is left is of a kind that only its own copy_ can fill, such as a sparse tensor.
    remaining = [pair for pair in _alike_pairs(live, decoded) if _is_still_to_fill(pair.live, load)]
    load.filled.update(id(pair.live) for pair in remaining)
    actions = [
        Action(Phase.WEIGHTS, partial(load.loader.copy, [*sharded.items(), *copies])),
        Action(Phase.WEIGHTS, partial(_copy_decoded, remaining)),
    ]
    return PlainValues(decoded, actions)


def _plan_direct_copies(
    saved: dict[str, Node], live: dict[str, Any], load: LoadContext
) -> list[Copy]:
    """Return the copies that go straight from the files into live tensors and arrays."""
    copies = []
    for node, value in pairing.beside(saved, live, Tensor | np.ndarray):
        if id(value) in load.filled:
            continue
        if isinstance(value, np.ndarray):
            copy = _copy_into_array(node, value, load)
        else:
            copy = _copy_into_tensor(node, value, load)
        if copy is None:
            continue
        row, memory = copy
        if layout.storage_of(memory) not in load.weights.storages:
            load.loader.need(row, memory)
            load.filled.add(id(value))
            copies.append(copy)
    return copies


def _copy_into_tensor(node: Node, live: Tensor, load: LoadContext) -> Copy | None:
    """Return a node's row with a live tensor's memory, if the row can be read straight into it."""
    row = nodes.tensor_row(node)
    if row is None or is_lazy(live) or not layout.is_copyable(live) or live.is_meta:
        return None
    info = load.loader.info(row)
    dtype = layout.dtype_of(info.dtype)
    takes_dtype = dtype == live.dtype or (dtype.is_floating_point and live.is_floating_point())
    if not takes_dtype or info.shape != live.shape or _is_expanded(live):
        return None
    return row, live if type(live) is Tensor else live.detach()


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride()))


def _copy_into_array(node: Node, live: Any, load: LoadContext) -> Copy | None:
    """Return the same for a live array, whose memory the codec can often give as a tensor."""
    if nodes.tag_of(node) != "ndarray" or type(live) not in (np.ndarray, np.memmap):
        return None
    if not live.flags.writeable or live.dtype.hasobject:
        return None
    table = Table()
    live_node = codec.encode(live, "", table, "extra")
    (memory,) = table.parts
    if memory.data_ptr() != live.ctypes.data:
        return None  # The codec had to make a copy.
    return _copy_into_tensor(nodes.array_data(node, like=live_node), memory, load)


def _stand_ins(
    copies: list[Copy], saved: dict[str, Node], live: dict[str, Any]
) -> dict[int, Tensor]:
    """Return, by row, the large live tensors that the result can have in place of second copies."""
    large = [(row, memory) for row, memory in copies if memory.nbytes >= _WORTH_SHARING_BYTES]
    if not large:
        return {}
    read_early = _rows_read_while_decoding(saved, live)
    # Of several tensors that get one row, the first stands for it.
    return {row: memory for row, memory in reversed(large) if row not in read_early}


def _rows_read_while_decoding(node: Node, live: Any) -> set[int]:
    """Return the rows within instances whose own code sees them as they are built.

    A live tensor cannot stand for these, as it gets its values only after everything is checked.
    """
    if containers.is_simple(live) or isinstance(live, Tensor | np.ndarray):
        return set()
    if nodes.tag_of(node) == "instance" and hasattr(live, "__setstate__"):
        return set(nodes.rows(node))
    live_children = classes.held_by(live)
    rows = set()
    for key, child in nodes.members(node):
        rows |= _rows_read_while_decoding(child, live_children.get(key))
    return rows


def _alike_pairs(live: Any, saved: Any) -> Iterator[_Pair]:
    """Yield each live tensor or array with the saved one in its place, if it could take that."""
    if isinstance(live, Tensor | np.ndarray):
        kind = Tensor if isinstance(live, Tensor) else np.ndarray
        if isinstance(saved, kind) and saved is not live and _can_take(live, saved):
            yield _Pair(live, saved)
    elif not containers.is_simple(live):
        live_children = classes.held_by(live)
        saved_children = classes.held_by(saved)
        for key in live_children.keys() & saved_children.keys():
            yield from _alike_pairs(live_children[key], saved_children[key])


def _can_take(live: Any, saved: Any) -> bool:
    """Return whether two tensors, or two arrays, have one shape, and one dtype or float dtypes."""
    if is_lazy(live) or is_lazy(saved) or live.shape != saved.shape:
        return False
    return bool(live.dtype == saved.dtype) or (_is_float(live) and _is_float(saved))


def _is_float(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.dtype.kind == "f")
    return bool(value.is_floating_point())


def _is_still_to_fill(live: Any, load: LoadContext) -> bool:
    if id(live) in load.filled:
        return False
    return isinstance(live, np.ndarray) or layout.storage_of(live) not in load.weights.storages


def _copy_decoded(pairs: list[_Pair]) -> None:
    for live, saved in pairs:
        # One that is read-only or expanded stays as it is. The caller has its value in .extra.
        with suppress(RuntimeError, ValueError):
            if isinstance(live, np.ndarray):
                np.copyto(live, saved)
            else:
                with torch.inference_mode(live.is_inference()), torch.no_grad():
                    live.copy_(saved)
