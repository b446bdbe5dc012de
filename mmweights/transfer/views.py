"""Work out where a tensor's elements are in memory, and make views of parts of it.

A tensor is *literal* if its bytes are its values, with no lazy conjugation or negation on top. It
is *dense* if its elements fill their memory with no gaps, in some order of the dimensions. It is
*flat* if it is literal and dense in row-major order. A *box* is a rectangular part of a tensor.
"""

from collections.abc import Iterator, Sequence
from math import prod

import torch
from torch import Tensor

from mmweights.format.records import Shape, span


def is_literal(tensor: Tensor) -> bool:
    """Return whether a tensor's bytes are its values."""
    return not tensor.is_conj() and not tensor.is_neg()


def is_flat(tensor: Tensor) -> bool:
    """Return whether a tensor's memory is its row-major bytes."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def is_dense(shape: Sequence[int], strides: Shape) -> bool:
    """Return whether the elements fill their span exactly, in some order of the dimensions."""
    if strides == (1,):
        return True
    return same_layout(shape, strides, dense_strides(shape, memory_order(strides)))


def is_freed(tensor: Tensor) -> bool:
    """Return whether a tensor's storage was shrunk under it, as offloading libraries do."""
    size = tensor.nbytes
    if not size:
        return False
    if tensor.is_contiguous() and not tensor.storage_offset():
        end = size
    else:
        _, end = byte_range(tensor)
    return end > tensor.untyped_storage().nbytes()


def holds_bytes_as(tensor: Tensor, strides: Shape) -> bool:
    """Return whether a tensor is literal and dense, and is laid out by these strides."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    if strides == tensor.stride() and tensor.is_contiguous():
        return True
    return same_layout(tensor.shape, tensor.stride(), strides) and is_dense(tensor.shape, strides)


def same_layout(shape: Sequence[int], first: Shape, second: Shape) -> bool:
    """Return whether two sets of strides are equal in every dimension whose size is not 1."""
    if first == second:
        return True
    return all(size == 1 or one == other for size, one, other in zip(shape, first, second))


def memory_order(strides: Sequence[int]) -> list[int]:
    """Return the dimensions, from that with the largest stride to that with the smallest."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def packing_order(strides: Sequence[int]) -> Sequence[int]:
    """Return the order in which a tensor's dimensions are stored in a file.

    That is their order in memory. An expanded tensor has none, and is stored row by row.
    """
    return range(len(strides)) if 0 in strides else memory_order(strides)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Return strides with no gaps, for the dimensions in this order or else in row-major order."""
    if order is None:
        order = range(len(shape))
    strides = [0] * len(shape)
    stride = 1
    for dim in reversed(order):
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return tuple(strides)


def packed_strides(shape: Sequence[int], strides: Shape) -> Shape:
    """Return strides with no gaps that keep the order of the dimensions, which kernels follow."""
    return strides if is_dense(shape, strides) else dense_strides(shape, packing_order(strides))


def unexpanded(tensor: Tensor) -> Shape:
    """Return a tensor's shape, with 1 for each dimension whose elements are all the same memory."""
    dimensions = zip(tensor.shape, tensor.stride())
    return tuple(size if stride else min(size, 1) for size, stride in dimensions)


def distance(index: Sequence[int], strides: Shape) -> int:
    """Return how many elements lie between the start of a box and an index in it."""
    if not any(index):
        return 0
    return sum(position * stride for position, stride in zip(index, strides))


def byte_range(tensor: Tensor) -> tuple[int, int]:
    """Return the start and the stop, in bytes of its storage, of a tensor that is not empty."""
    item_size = tensor.element_size()
    first = int(tensor.storage_offset())
    count = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
    return first * item_size, (first + count) * item_size


def storage_bytes(tensor: Tensor, first: int, last: int) -> Tensor:
    """Return a range of a tensor's storage, as a vector of bytes that shares its memory."""
    vector = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return vector.set_(tensor.untyped_storage(), first, (last - first,), (1,))


def narrow(tensor: Tensor, start: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Return a view of the box that has this start and shape."""
    if tensor.shape == tuple(shape):
        return tensor
    return tensor[tuple(slice(first, first + size) for first, size in zip(start, shape))]


def flat_range(tensor: Tensor, first: int, last: int) -> Iterator[Tensor]:
    """Yield the few views that hold elements `first` to `last` of a tensor in row-major order.

    They are the end of one slice along the first dimension, some whole slices, and the start of
    another.
    """
    if first == last:
        return
    if last - first == tensor.numel():
        yield tensor
        return
    slice_size = tensor.numel() // len(tensor)
    first_slice, head_start = divmod(first, slice_size)
    last_slice, tail_size = divmod(last, slice_size)
    if first_slice == last_slice:
        yield from flat_range(tensor[first_slice], head_start, tail_size)
        return
    if head_start:
        yield from flat_range(tensor[first_slice], head_start, slice_size)
        first_slice += 1
    if first_slice < last_slice:
        yield tensor[first_slice:last_slice]
    if tail_size:
        yield from flat_range(tensor[last_slice], 0, tail_size)


def boxes(shape: Shape, strides: Shape, limit: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a strided box into boxes that span and hold at most `limit` elements.

    Yield the start and the shape of each.
    """
    if max(span(shape, strides), prod(shape)) <= limit:
        yield (0,) * len(shape), shape
        return
    # Cut across the dimension with the largest stride, as many slices at a time as fit.
    divisible = [dim for dim, size in enumerate(shape) if size > 1]
    dim = max(divisible, key=lambda dim: strides[dim])
    one_slice = _replaced(shape, dim, 1)
    fit_by_span = (limit - span(one_slice, strides)) // max(strides[dim], 1) + 1
    fit_by_count = limit // prod(one_slice)
    slices = max(1, min(fit_by_span, fit_by_count, shape[dim] - 1))
    for first in range(0, shape[dim], slices):
        part = _replaced(shape, dim, min(slices, shape[dim] - first))
        for start, box in boxes(part, strides, limit):
            yield _replaced(start, dim, start[dim] + first), box


def _replaced(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])
