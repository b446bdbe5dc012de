"""Copy at most a window between a file's bytes and one tensor, on any device and in any layout."""

import ctypes
import mmap
from collections.abc import Callable

import numpy as np
import torch
import xxhash
from torch import Tensor

from mmweights.format.records import WINDOW, Shape, pieces
from mmweights.store import memory
from mmweights.transfer import staging, views

_SMALL = 1 << 16  # Below this, letting go of the GIL costs more than the copy.
# Some dtypes have no copy kernel. Their bits go through an integer of the same size.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def move(target: memoryview, source: memoryview) -> None:
    if len(source) < _SMALL:
        target[:] = source
    else:
        ctypes.memmove(memory.address_of(target), memory.address_of(source), len(source))


def bytes_of(tensor: Tensor, first: int, size: int) -> memoryview:
    return memory.view(tensor.data_ptr() + first, size)


def _is_plain(tensor: Tensor) -> bool:
    return not staging.is_remote(tensor) and views.is_flat(tensor)


def _as_bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.element_size()]) if views.is_literal(tensor) else tensor


def copy_out(data: memoryview, tensor: Tensor, first: int) -> None:
    """Fill `data` with a tensor's row-major bytes from byte `first` on."""
    if _is_plain(tensor):
        move(data, bytes_of(tensor, first, len(data)))
    elif staging.is_remote(tensor):
        with staging.buffer(tensor.device, len(data), not views.is_flat(tensor)) as staged:
            _gather(staged, tensor, first)
            move(data, bytes_of(staged, 0, len(data)))
    else:
        _gather(torch.frombuffer(data, dtype=torch.uint8), tensor, first)


@torch.inference_mode()
def _gather(raw: Tensor, tensor: Tensor, first: int) -> None:
    source = _as_bits(tensor.detach())
    flat, at, first = raw.view(source.dtype), 0, first // tensor.element_size()
    source = source.view(-1) if source.is_contiguous() else source
    for part in views.flat_range(source, first, first + len(flat)):
        flat[at : at + part.numel()].view(part.shape).copy_(part)
        at += part.numel()


def copy_in(data: memoryview, tensor: Tensor, first: int) -> None:
    """Put `data` into a dense tensor's memory from byte `first` on."""
    if not staging.is_remote(tensor):
        move(bytes_of(tensor, first, len(data)), data)
        return
    first += views.byte_range(tensor)[0]
    with staging.buffer(tensor.device, len(data)) as staged, torch.inference_mode():
        move(bytes_of(staged, 0, len(data)), data)
        views.storage_bytes(tensor, first, first + len(data)).copy_(staged)


@torch.inference_mode()
def copy_box_in(data: memoryview, target: Tensor, dtype: torch.dtype, strides: Shape) -> None:
    """Put strided elements into a tensor of the same shape, whatever its dtype and layout."""

    def put(raw: Tensor) -> None:
        source = raw.view(dtype).as_strided(target.shape, strides)
        if dtype == target.dtype and views.is_literal(target):
            _as_bits(target).copy_(_as_bits(source))
        else:
            target.copy_(source)

    if staging.is_remote(target):
        with staging.buffer(target.device, len(data), not views.is_flat(target)) as staged:
            move(bytes_of(staged, 0, len(data)), data)
            put(staged)
    else:
        put(torch.frombuffer(data, dtype=torch.uint8))


def with_bytes(
    tensor: Tensor, first: int, size: int, use: Callable[[memoryview], object]
) -> object:
    """Show `use` at most a window of a tensor's row-major bytes, copying them only if it must."""
    if _is_plain(tensor):
        return use(bytes_of(tensor, first, size))
    data = memoryview(mmap.mmap(-1, size))
    copy_out(data, tensor, first)
    return use(data)


def same_bytes(first: memoryview, second: memoryview) -> bool:
    if memory.POSIX:
        return not memory.libc.memcmp(
            memory.address_of(first), memory.address_of(second), len(first)
        )
    return np.array_equal(first, second)


def digest(tensor: Tensor) -> int:
    state = xxhash.xxh3_128()
    for start, stop in pieces(0, tensor.nbytes, WINDOW):
        with_bytes(tensor, start, stop - start, state.update)
    return state.intdigest()
