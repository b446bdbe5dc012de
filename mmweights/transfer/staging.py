"""Move windows between an accelerator and the host through a small ring of pinned buffers.

Each I/O thread borrows a buffer with a stream of its own, so that one thread's device copy
overlaps the others' file I/O.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from mmweights.format.records import WINDOW
from mmweights.store import windows

_ring: dict[tuple[int, torch.device], list[tuple[Tensor, Any]]] = defaultdict(list)
_kernel_streams: dict[tuple[int, torch.device], tuple[threading.Lock, Any]] = {}


def is_remote(tensor: Tensor) -> bool:
    """Whether a tensor's memory is out of reach of a plain memory copy."""
    return not tensor.is_cpu


def is_threadsafe(tensor: Tensor) -> bool:
    """Whether its device takes copies from one thread while another trains on it."""
    return tensor.is_cpu or tensor.is_cuda


def threads_for(tensors: Iterable[Tensor]) -> int:
    """MPS has one command queue, which is not safe to fill from two threads."""
    return windows.THREADS if all(map(is_threadsafe, tensors)) else 1


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(*([] if device.type == "mps" else [device]))


def wait_for_devices(tensors: Iterable[Tensor]) -> None:
    """Wait for all work that may be reading or writing these tensors, on any stream."""
    devices = {tensor.device for tensor in tensors if is_remote(tensor)}
    if torch.cuda.is_initialized():
        # A GPU may be filling a host tensor too. Asking one that is unused would start it.
        used = filter(_is_in_use, range(torch.cuda.device_count()))
        devices.update(torch.device("cuda", index) for index in used)
    for device in devices:
        synchronize(device)


def _is_in_use(gpu: int) -> bool:
    try:
        return bool(torch.cuda.memory_reserved(gpu))
    except RuntimeError:  # A pluggable allocator, such as RMM, keeps no count.
        return gpu == torch.cuda.current_device()


def wait_for_stream(device: torch.device) -> None:
    """Within `buffer`, sleep until the copies queued so far are done."""
    if device.type == "cuda":
        torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)).synchronize()


def new_slot(device: torch.device, size: int) -> tuple[Tensor, Any]:
    cuda = device.type == "cuda"
    with torch.cuda.device(device if cuda else -1):  # Pinning must not start a context on GPU 0.
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=cuda)
    return buffer, torch.cuda.Stream(device) if cuda else None


@contextmanager
def buffer(device: torch.device, size: int, allocates: bool = False) -> Iterator[Tensor]:
    """Lend `size` bytes, and a stream for the copies to or from them.

    Strided copies allocate on the device. They take turns on one stream, since torch
    reserves 20 MiB for each stream that allocates.
    """
    key = os.getpid(), device
    try:
        slot = _ring[key].pop()
    except IndexError:
        slot = None
    if slot is None or len(slot[0]) < size:
        slot = new_slot(device, max(size, WINDOW))
    try:
        if slot[1] is None:
            yield slot[0][:size]
            return
        shared = _kernel_streams.setdefault(key, (threading.Lock(), slot[1]))
        turn, stream = shared if allocates else (nullcontext(), slot[1])
        with turn, torch.cuda.device(device), torch.cuda.stream(stream):
            try:
                yield slot[0][:size]
            finally:
                stream.synchronize()  # Whatever is still queued may be using the buffer.
    finally:
        _ring[key].append(slot)
