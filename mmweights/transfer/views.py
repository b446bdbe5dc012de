"""Where one tensor's elements are in memory, and views of parts of it."""

from collections.abc import Iterator, Sequence
from math import prod

import torch
from torch import Tensor

from mmweights.format.records import Shape, span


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


def packing_order(strides: Sequence[int]) -> Sequence[int]:
    """Return the order in which a tensor's dimensions are stored. An expanded one has no order."""
    return range(len(strides)) if 0 in strides else memory_order(strides)


def packed_strides(shape: Sequence[int], strides: Shape) -> Shape:
    """Return strides with no gaps that keep the order of the dimensions, which kernels follow."""
    return strides if is_dense(shape, strides) else dense_strides(shape, packing_order(strides))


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


def is_flat(tensor: Tensor) -> bool:
    """Whether the tensor's memory is its row-major bytes."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def holds_bytes_as(tensor: Tensor, strides: Shape) -> bool:
    """Return whether a tensor's memory is one run of its values, laid out by these strides."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    if strides == tensor.stride() and tensor.is_contiguous():
        return True
    return same_layout(tensor.shape, tensor.stride(), strides) and is_dense(tensor.shape, strides)


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage was shrunk under it, as libraries that offload weights do."""
    size = tensor.nbytes
    if size and tensor.is_contiguous() and not tensor.storage_offset():
        return size > tensor.untyped_storage().nbytes()
    return bool(size) and byte_range(tensor)[1] > tensor.untyped_storage().nbytes()


def distance(index: Sequence[int], strides: Shape) -> int:
    """Elements from the start of a box to an index in it."""
    return sum(at * stride for at, stride in zip(index, strides)) if any(index) else 0
