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
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}

T = TypeVar("T")
ByteRange = tuple[Tensor, int, int]  # A tensor, and the start and stop among its row-major bytes.


def bytes_of(tensor: Tensor, first: int, size: int) -> memoryview:
    return memory.view(tensor.data_ptr() + first, size)


def _as_tensor(data: memoryview) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _as_bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.element_size()]) if views.is_literal(tensor) else tensor


def _raw(tensor: Tensor, first: int, last: int) -> Tensor:
    """Return a view of some of a dense tensor's memory."""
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
    at = 0
    for raw in _row_major_bytes(tensor, first, first + len(out)):
        out[at : at + len(raw)].copy_(raw, non_blocking=tensor.is_cuda)
        at += len(raw)


def _row_major_bytes(tensor: Tensor, first: int, last: int) -> Iterator[Tensor]:
    """Yield a range of a tensor's row-major bytes, on its device. Each is good until the next."""
    if views.is_flat(tensor):
        yield _raw(tensor, first, last)
        return
    item = tensor.element_size()
    room = torch.empty(
        min(DEVICE_TEMPORARY, tensor.nbytes), dtype=torch.uint8, device=tensor.device
    )
    for start, stop in pieces(first, last - first, DEVICE_TEMPORARY):
        before, after = start % item, -stop % item  # A range may cut an element.
        _gather(room[: before + stop - start + after], tensor, start - before)
        yield room[before : before + stop - start]


@torch.inference_mode()
def _gather(raw: Tensor, tensor: Tensor, first: int) -> None:
    source = _as_bits(tensor.detach())
    flat, at, first = raw.view(source.dtype), 0, first // tensor.element_size()
    source = source.view(-1) if source.is_contiguous() else source
    for part in views.flat_range(source, first, first + len(flat)):
        flat[at : at + part.numel()].view(part.shape).copy_(part)
        at += part.numel()


def join(room: Tensor, ranges: Sequence[ByteRange]) -> None:
    """Put ranges of tensors end to end in the bytes of `room`. Flat ones share one kernel."""
    at = 0
    for is_flat, group in groupby(ranges, key=lambda part: views.is_flat(part[0])):
        if is_flat:
            parts = [_raw(*part) for part in group]
            size = sum(part.numel() for part in parts)
            _concatenate(parts, room[at : at + size])
            at += size
            continue
        for tensor, first, last in group:
            _copy_range(room[at : at + last - first], tensor, first)
            at += last - first


def _concatenate(parts: list[Tensor], out: Tensor) -> None:
    # CUDA's kernel is vectorised for words, and in most versions of torch not for bytes.
    if not any(raw.storage_offset() % 4 or raw.numel() % 4 for raw in (*parts, out)):
        parts, out = [raw.view(torch.int32) for raw in parts], out.view(torch.int32)
    torch.cat(parts, out=out)


def copy_in(data: memoryview, tensor: Tensor, first: int) -> None:
    """Put `data` into a dense tensor's memory from byte `first` on."""
    if tensor.is_cpu:
        memory.put(tensor.data_ptr() + first, data)
    else:
        target = _raw(tensor, first, first + len(data))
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
    """Show `use` at most a window of a tensor's row-major bytes. The tensor is not on a GPU."""
    if tensor.is_cpu and views.is_flat(tensor):
        return use(bytes_of(tensor, first, size))
    data = memoryview(mmap.mmap(-1, size))
    copy_out(data, tensor, first)
    return use(data)


def holds(tensor: Tensor, data: memoryview, first: int) -> bool:
    """Return whether a tensor that is not on a GPU has `data` from its byte `first` on."""
    return with_bytes(tensor, first, len(data), lambda own: _same_bytes(own, data))


def _same_bytes(first: memoryview, second: memoryview) -> bool:
    if memory.POSIX:
        return not memory.libc.memcmp(
            memory.address_of(first), memory.address_of(second), len(first)
        )
    return np.array_equal(first, second)


def digest(tensor: Tensor) -> int:
    """Return a hash of the row-major bytes of a tensor that is not on a GPU."""
    state = xxhash.xxh3_128()
    for start, stop in pieces(0, tensor.nbytes, WINDOW):
        with_bytes(tensor, start, stop - start, state.update)
    return state.intdigest()
