"""Where a tensor's elements are in memory, and which tensors share it."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from mmweights.errors import CheckpointError
from mmweights.format.records import ITEM_SIZES, Shape, span
from mmweights.tensors import private

DTYPES: dict[str, torch.dtype] = {n: getattr(torch, n) for n in ITEM_SIZES if hasattr(torch, n)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

if sys.byteorder != "little":
    raise ImportError("mmweights needs a little-endian machine")


def dtype_of(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise CheckpointError(f"torch {torch.__version__} has no dtype {name}; upgrade torch")
    return DTYPES[name]


def is_sharded(tensor: Any) -> bool:
    # Whoever has a DTensor has imported its module, which is slow to import for the rest.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> tuple[Tensor, Shape]:
    """The part of a tensor that this rank holds, and where in the whole it starts."""
    if type(tensor) is not Tensor and is_sharded(tensor):
        with torch.no_grad():
            return tensor.to_local(), private.shard_start(tensor)
    return tensor, (0,) * tensor.ndim


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def is_literal(tensor: Tensor) -> bool:
    """Whether the bytes are the values, with no lazy conjugation or negation on top."""
    return not tensor.is_conj() and not tensor.is_neg()


def memory_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def same_layout(shape: Sequence[int], first: Shape, second: Shape) -> bool:
    return first == second or all(n == 1 or a == b for n, a, b in zip(shape, first, second))


def is_dense(shape: Sequence[int], strides: Shape) -> bool:
    """Whether the elements fill their span exactly, in some order of the dimensions."""
    return strides == (1,) or same_layout(
        shape, strides, dense_strides(shape, memory_order(strides))
    )


def unexpanded(tensor: Tensor) -> Shape:
    """The shape, with 1 for each dimension whose elements are all the same memory."""
    return tuple(n if step else min(n, 1) for n, step in zip(tensor.shape, tensor.stride()))


def storage_bytes(tensor: Tensor, first: int, last: int) -> Tensor:
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return raw.set_(tensor.untyped_storage(), first, (last - first,), (1,))


def byte_range(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage between which a tensor that is not empty lies."""
    item, first = tensor.element_size(), int(tensor.storage_offset())
    count = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
    return first * item, (first + count) * item


def identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are tied: the same elements in the same arrangement."""
    if type(tensor) is not Tensor and is_sharded(tensor):
        return id(tensor)
    if not (address := tensor.data_ptr()) or not tensor.numel() or not is_literal(tensor):
        return id(tensor)
    return address, tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def overlaps(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Group the positions of tensors that share elements; those that share none are left out.

    Dense tensors overlap when their ranges do. A view with gaps joins a group only when it lies
    inside it, as its range says nothing about its elements.
    """
    by_storage = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_storage[tensor.untyped_storage().data_ptr()].append(index)
    groups: list[list[int]] = []
    for address, indices in by_storage.items():
        if len(indices) == 1 or not address:
            continue
        ranges = []
        for index in indices:
            if (
                (tensor := tensors[index]).numel()
                and is_literal(tensor)
                and 0 not in tensor.stride()
            ):
                first, last = byte_range(tensor)
                gaps = not is_dense(tensor.shape, tensor.stride())
                ranges.append((str(tensor.device), first, gaps, last, index))
        end, device = 0, None
        for where, first, gaps, last, index in sorted(ranges):
            if where == device and (last <= end if gaps else first < end):
                groups[-1].append(index)
                end = max(end, last)
            elif not gaps:
                groups.append([index])
                end, device = last, where
    return [sorted(group) for group in groups if len(group) > 1]


def flat_range(tensor: Tensor, first: int, last: int) -> Iterator[Tensor]:
    """The few views that hold elements `first` to `last` of a tensor in row-major order."""
    if first == last:
        return
    if last - first == tensor.numel():
        yield tensor
        return
    row = tensor.numel() // len(tensor)
    low, high = -(-first // row), last // row
    if low > high:
        yield from flat_range(tensor[high], first - high * row, last - high * row)
        return
    if first < low * row:
        yield from flat_range(tensor[low - 1], first - (low - 1) * row, row)
    if low < high:
        yield tensor[low:high]
    if high * row < last:
        yield from flat_range(tensor[high], 0, last - high * row)


def boxes(shape: Shape, strides: Shape, most: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a strided box into (start, shape) boxes that span and hold at most `most` elements."""
    if max(span(shape, strides), prod(shape)) <= most:
        yield (0,) * len(shape), shape
        return
    dim = max((d for d in range(len(shape)) if shape[d] > 1), key=lambda d: strides[d])
    row = (*shape[:dim], 1, *shape[dim + 1 :])
    by_span = (most - span(row, strides)) // max(strides[dim], 1) + 1
    rows = max(1, min(by_span, most // prod(row), shape[dim] - 1))
    for at in range(0, shape[dim], rows):
        part = (*shape[:dim], min(rows, shape[dim] - at), *shape[dim + 1 :])
        for start, box in boxes(part, strides, most):
            yield (*start[:dim], start[dim] + at, *start[dim + 1 :]), box


def narrow(tensor: Tensor, start: Sequence[int], shape: Sequence[int]) -> Tensor:
    if tensor.shape == tuple(shape):
        return tensor
    return tensor[tuple(slice(at, at + size) for at, size in zip(start, shape))]
