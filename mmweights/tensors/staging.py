"""Move windows between an accelerator and the host through a small ring of pinned buffers.

Each I/O thread borrows a buffer with a stream of its own, so that one thread's device copy
overlaps the others' file I/O.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mmweights.format.records import WINDOW

_ring: dict[tuple[int, torch.device], list[tuple[Tensor, Any]]] = defaultdict(list)


def is_remote(tensor: Tensor) -> bool:
    """Whether a tensor's memory is out of reach of a plain memory copy."""
    return not tensor.is_cpu


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(*([] if device.type == "mps" else [device]))


def settle(tensors: Iterable[Tensor]) -> None:
    """Wait for all work on these tensors' devices. Any stream may be writing or reading them."""
    for device in {tensor.device for tensor in tensors if is_remote(tensor)}:
        synchronize(device)


def new_slot(device: torch.device, size: int) -> tuple[Tensor, Any]:
    cuda = device.type == "cuda"
    with torch.cuda.device(device if cuda else -1):  # Pinning must not start a context on GPU 0.
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=cuda)
    return buffer, torch.cuda.Stream(device) if cuda else None


@contextmanager
def buffer(device: torch.device, size: int) -> Iterator[Tensor]:
    """Lend `size` bytes. Copies to or from them must be blocking, which waits for their stream."""
    free = _ring[os.getpid(), device]
    try:
        slot = free.pop()
    except IndexError:
        slot = None
    if slot is None or len(slot[0]) < size:
        slot = new_slot(device, max(size, WINDOW))
    try:
        if slot[1] is None:
            yield slot[0][:size]
        else:
            with torch.cuda.device(device), torch.cuda.stream(slot[1]):
                yield slot[0][:size]
                slot[1].synchronize()  # A strided or casting copy ends with a kernel.
    finally:
        free.append(slot)
