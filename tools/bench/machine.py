"""What the operating system reports and controls: memory, the page cache, durability."""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import platform
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

T = TypeVar("T")
MIB = 2**20


def cores() -> int:
    return len(os.sched_getaffinity(0))


def on_all_cores(job: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(job, items))


def proc_bytes(file: str, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc", file).read_text())[0]) * 1024


def resident() -> int:
    gc.collect()
    # Freed memory that glibc holds on to would serve the next allocation unseen.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    return proc_bytes("self/status", "VmRSS")


def prime(size: int) -> None:
    """Touch and free some memory, then restart the peak: the last thing before a measurement.

    A virtual machine hands idle memory back to its host, and the next touch is several times
    slower. That would fall on whoever allocates most, by the luck of the order.
    """
    size = min(size, proc_bytes("meminfo", "MemFree") // 2)
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        pages = np.array_split(np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE], cores())
        on_all_cores(lambda part: part.fill(1), pages)
        pages.clear()
    Path("/proc/self/clear_refs").write_text("5")


def peak() -> int:
    """The kernel's own high-water mark: it counts mapped file pages and misses no spike."""
    return proc_bytes("self/status", "VmHWM")


def files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file()]


def fsync(*paths: Path) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def evict(directory: Path) -> None:
    """Drop these files, and no others, from the page cache."""
    for path in files(directory):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def preload(directory: Path) -> None:
    """Bring these files into the page cache, in case their writer went around it."""
    buffer = bytearray(MIB)
    for path in files(directory):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def describe(directory: Path) -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    around = {point: kind for _, point, kind, *_ in mounts if directory.is_relative_to(point)}
    return (
        f"{cores()} cores of {cpu[0] if cpu else platform.machine()}, "
        f"{proc_bytes('meminfo', 'MemTotal') / 2**30:.0f} GiB of memory, "
        f"{around[max(around, key=len)]}, Linux {platform.release()}, "
        f"Python {platform.python_version()}"
    )
