"""Copy at most a window between host bytes and one tensor, on any device and in any layout.

A copy to or from a GPU is only queued. The caller waits for it, as `Ring.queueing` does.
"""

import mmap
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from mmweights.format.records import WINDOW, Shape, pieces
from mmweights.store import memory
from mmweights.transfer import views

# The most that a strided copy allocates on a device at a time. For anything larger, torch would
# reserve 20 MiB on each stream.
DEVICE_TEMPORARY = 1 << 20
# Some dtypes have no copy kernel. Their bits go through an integer of the same size.
_BITS_OF_SIZE = {
    1: torch.uint8,
    2: torch.int16,
    4: torch.int32,
    8: torch.int64,
    16: torch.complex128,
}

T = TypeVar("T")
# A tensor, and a start and a stop among its row-major bytes. It is a plain tuple because an
# overlapped save makes some for every tensor while training waits.
ByteRange = tuple[Tensor, int, int]


def bytes_of(tensor: Tensor, first: int, size: int) -> memoryview:
    """Return a view of the memory of a tensor on the host. It does not keep the tensor alive."""
    return memory.view(tensor.data_ptr() + first, size)


def _as_tensor(data: memoryview) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _as_bits(tensor: Tensor) -> Tensor:
    """Return a view of a tensor in a dtype that can be copied, unless that changes its values."""
    return tensor.view(_BITS_OF_SIZE[tensor.element_size()]) if views.is_literal(tensor) else tensor


def _byte_view(tensor: Tensor, first: int, last: int) -> Tensor:
    """Return a range of a dense tensor's memory, as a vector of bytes on the same device."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    return views.storage_bytes(tensor, start + first, start + last)


def copy_out(data: memoryview, tensor: Tensor, first: int) -> None:
    """Fill `data` with a tensor's row-major bytes from byte `first` on."""
    if not tensor.is_cpu:
        _copy_range(_as_tensor(data), tensor, first)
    elif views.is_flat(tensor):
        memory.copy(data, bytes_of(tensor, first, len(data)))
    else:
        _gather(_as_tensor(data), tensor, first)


def _copy_range(out: Tensor, tensor: Tensor, first: int) -> None:
    """Fill a vector of bytes, on any device, with a tensor's row-major bytes from `first` on."""
    filled = 0
    for chunk in _row_major_chunks(tensor, first, first + len(out)):
        out[filled : filled + len(chunk)].copy_(chunk, non_blocking=tensor.is_cuda)
        filled += len(chunk)


def _row_major_chunks(tensor: Tensor, first: int, last: int) -> Iterator[Tensor]:
    """Yield a range of a tensor's row-major bytes, on its device. Each is good until the next."""
    if views.is_flat(tensor):
        yield _byte_view(tensor, first, last)
        return
    item_size = tensor.element_size()
    scratch_size = min(DEVICE_TEMPORARY, tensor.nbytes)
    scratch = torch.empty(scratch_size, dtype=torch.uint8, device=tensor.device)
    for start, stop in pieces(first, last - first, DEVICE_TEMPORARY):
        # A range may cut an element at either end, and only whole ones can be gathered.
        before = start % item_size
        after = -stop % item_size
        size = stop - start
        _gather(scratch[: before + size + after], tensor, start - before)
        yield scratch[before : before + size]


@torch.inference_mode()
def _gather(out: Tensor, tensor: Tensor, first: int) -> None:
    """Fill a vector of bytes with whole elements of a tensor on the same device, row by row."""
    source = _as_bits(tensor.detach())
    elements = out.view(source.dtype)
    first_element = first // tensor.element_size()
    if source.is_contiguous():
        source = source.view(-1)
    filled = 0
    for part in views.flat_range(source, first_element, first_element + len(elements)):
        elements[filled : filled + part.numel()].view(part.shape).copy_(part)
        filled += part.numel()


def join(out: Tensor, ranges: Sequence[ByteRange]) -> None:
    """Put ranges of tensors end to end in a vector of bytes. Flat neighbours share one kernel."""
    filled = 0
    for is_flat, group in groupby(ranges, key=lambda byte_range: views.is_flat(byte_range[0])):
        if is_flat:
            parts = [_byte_view(tensor, first, last) for tensor, first, last in group]
            size = sum(part.numel() for part in parts)
            _concatenate(parts, out[filled : filled + size])
            filled += size
        else:
            for tensor, first, last in group:
                _copy_range(out[filled : filled + last - first], tensor, first)
                filled += last - first


def _concatenate(parts: list[Tensor], out: Tensor) -> None:
    """Concatenate vectors of bytes, as words of four bytes if all are aligned for that.

    CUDA's kernel is vectorised for words, and in most versions of torch not for bytes.
    """
    if not any(vector.storage_offset() % 4 or vector.numel() % 4 for vector in (*parts, out)):
        parts = [part.view(torch.int32) for part in parts]
        out = out.view(torch.int32)
    torch.cat(parts, out=out)


def copy_in(data: memoryview, tensor: Tensor, first: int) -> None:
    """Put `data` into a dense tensor's memory from byte `first` on."""
    if tensor.is_cpu:
        memory.put(tensor.data_ptr() + first, data)
    else:
        target = _byte_view(tensor, first, first + len(data))
        target.copy_(_as_tensor(data), non_blocking=tensor.is_cuda)


@torch.inference_mode()
def copy_box_in(data: memoryview, target: Tensor, dtype: torch.dtype, strides: Shape) -> None:
    """Put strided elements into a tensor of the same shape, whatever its dtype and layout."""
    # On a device, the bytes cross as they are, and are cast and rearranged there.
    raw = _as_tensor(data).to(target.device, non_blocking=target.is_cuda)
    source = raw.view(dtype).as_strided(target.shape, strides)
    if dtype == target.dtype and views.is_literal(target):
        _as_bits(target).copy_(_as_bits(source))
    else:
        target.copy_(source)


def with_bytes(tensor: Tensor, first: int, size: int, use: Callable[[memoryview], T]) -> T:
    """Return `use(data)` for at most a window of the row-major bytes of a tensor not on a GPU."""
    if tensor.is_cpu and views.is_flat(tensor):
        return use(bytes_of(tensor, first, size))
    data = memoryview(mmap.mmap(-1, size))
    copy_out(data, tensor, first)
    return use(data)


def for_each_window(tensor: Tensor, use: Callable[[memoryview], object]) -> None:
    """Call `use` on each window of the row-major bytes of a tensor that is not on a GPU."""
    for start, stop in pieces(0, tensor.nbytes, WINDOW):
        with_bytes(tensor, start, stop - start, use)


def holds(tensor: Tensor, data: memoryview, first: int) -> bool:
    """Return whether a tensor that is not on a GPU has `data` from its byte `first` on."""
    return with_bytes(tensor, first, len(data), lambda actual: _same_bytes(actual, data))


def _same_bytes(left: memoryview, right: memoryview) -> bool:
    if memory.POSIX:
        return not memory.libc.memcmp(memory.address_of(left), memory.address_of(right), len(left))
    return np.array_equal(left, right)


def digest(tensor: Tensor) -> int:
    """Return a hash of the row-major bytes of a tensor that is not on a GPU."""
    hasher = xxhash.xxh3_128()
    for_each_window(tensor, hasher.update)
    return hasher.intdigest()
