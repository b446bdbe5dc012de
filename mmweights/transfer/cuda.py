"""Copy from a GPU beside training: a window's copies are queued together, and waited for once.

They go to a pinned buffer and from there to the file, or straight into a file on tmpfs whose
mapping the driver has registered.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mmweights.store import pinned
from mmweights.store.writer import Part
from mmweights.transfer import pieces, staging, views

# Few threads and large windows: each wake-up takes the GIL from the thread that launches kernels.
WINDOW, THREADS = 16 << 20, 4


def can_queue(tensor: Tensor) -> bool:
    return staging.is_remote(tensor) and staging.is_threadsafe(tensor) and views.is_flat(tensor)


@torch.inference_mode()
def fill(data: memoryview, parts: list[Part]) -> None:
    for device in {part.source.device for part in parts}:
        own, direct = [part for part in parts if part.source.device == device], pinned.holds(data)
        with staging.buffer(device, 0 if direct else len(data)) as staged:
            host = torch.frombuffer(data, dtype=torch.uint8) if direct else staged
            for tensor, first, start, stop in own:
                first += views.byte_range(tensor)[0]
                source = views.storage_bytes(tensor, first, first + stop - start)
                host[start:stop].copy_(source, non_blocking=True)
            staging.wait_for_stream(device)
            for _, _, start, stop in () if direct else own:
                pieces.move(data[start:stop], pieces.bytes_of(staged, start, stop - start))


@cache
def _driver() -> Any:
    """Not the runtime's calls: when one of those refuses, the next kernel raises that again."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuMemHostRegister_v2.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint]
    driver.cuMemHostUnregister.argtypes = [ctypes.c_void_p]
    return driver


def _call(device: torch.device, name: str, *args: int) -> bool:
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # Gives this thread a context.
        return not getattr(_driver(), name)(*args)


def register(device: torch.device, address: int, size: int) -> Callable[[], object] | None:
    """Let the GPU write into a mapping. Return what undoes that, or None if it is refused."""
    if torch.version.cuda and _call(device, "cuMemHostRegister_v2", address, size, 0):
        return lambda: _call(device, "cuMemHostUnregister", address)
    return None
