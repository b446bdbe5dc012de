"""Mappings of files and of fresh memory.

These call mmap(2) directly: Python's mmap keeps a descriptor for each mapping, cannot be placed
over an existing one, and holds the GIL while it faults pages in.
"""

import ctypes
import mmap
import os
import sys
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from mmweights.store import fs

HUGE_PAGE = 2 << 20
_SMALL = 1 << 16  # Below this, letting go of the GIL costs more than the copy.
_DONTFORK, _HUGEPAGE, _POPULATE_READ, _POPULATE_WRITE, _COLLAPSE = 10, 14, 22, 23, 25
_FIXED, _NORESERVE = 0x10, 0x4000 if fs.LINUX else 0
_FAILED = c_void_p(-1).value
_READ, _READ_WRITE = 1, 3

POSIX = sys.platform != "win32" and sys.maxsize > 2**32
if POSIX:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = c_void_p
    libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
    libc.munmap.argtypes = [c_void_p, c_size_t]
    libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
    libc.mincore.argtypes = [c_void_p, c_size_t, c_void_p]
    libc.memcmp.argtypes = [c_void_p, c_void_p, c_size_t]

_view = ctypes.pythonapi["PyMemoryView_FromMemory"]
_view.restype = ctypes.py_object
_view.argtypes = [c_void_p, ctypes.c_ssize_t, c_int]
# Every address from 1 on. Slicing this is several times quicker than a call for each tensor.
_ADDRESSES: memoryview = _view(1, sys.maxsize, 0x200)  # PyBUF_WRITE


def view(address: int, size: int) -> memoryview:
    """Bytes at an address, which the caller keeps valid for as long as it uses them."""
    return _ADDRESSES[address - 1 : address - 1 + size]


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def put(address: int, data: memoryview) -> None:
    """Copy bytes to an address."""
    size = len(data)
    if size < _SMALL:
        _ADDRESSES[address - 1 : address - 1 + size] = data
    else:
        ctypes.memmove(address, address_of(data), size)


def copy(target: memoryview, source: memoryview) -> None:
    if len(source) < _SMALL:
        target[:] = source
    else:
        put(address_of(target), source)


def new_buffer(size: int) -> memoryview:
    """Return bytes that start on a page. Not from malloc, which would keep them afterwards."""
    buffer = memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    prefer_huge_pages(address_of(buffer), size)
    return buffer


def prefer_huge_pages(address: int, size: int) -> None:
    """Fresh memory then takes one fault for each 2 MiB instead of 512."""
    if fs.LINUX and size >= 1 << 17:
        # Rounded outwards, so that neighbouring tensors merge and a huge page can span them.
        skip = address % mmap.PAGESIZE
        libc.madvise(address - skip, size + skip, _HUGEPAGE)
        # The allocator's header has put a small page before it, so the 2 MiB around its start
        # would be faulted in small pages all the same.
        if skip and size >= HUGE_PAGE and _has_huge_pages():
            libc.madvise(address - address % HUGE_PAGE, HUGE_PAGE, _COLLAPSE)


@cache
def _has_huge_pages() -> bool:
    """Return whether the system allows huge pages. MADV_COLLAPSE would not ask."""
    try:
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return False


class Mapping:
    """A range of a file in memory, unmapped when the last user of `.bytes()` is gone."""

    def __init__(self, fd: int, offset: int, size: int, protection: int, flags: int) -> None:
        self.skip = offset % mmap.PAGESIZE
        self.length = self.skip + size
        self.start: int = libc.mmap(None, self.length, protection, flags, fd, offset - self.skip)
        if self.start == _FAILED:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        self.owner = os.getpid()
        self.release = weakref.finalize(self, _unmap, self.start, self.length, self.owner)
        self.release.atexit = False

    def bytes(self) -> memoryview:
        import numpy  # Not at the top, where `mmweights inspect` would pay for it.

        return numpy.asarray(self).data

    @property
    def __array_interface__(self) -> dict[str, object]:
        data, shape = (self.start + self.skip, False), (self.length - self.skip,)
        return {"data": data, "shape": shape, "typestr": "|u1", "version": 3}

    def advise(self, advice: int) -> bool:
        return fs.LINUX and libc.madvise(self.start, self.length, advice) == 0

    def is_cached(self) -> bool:
        pages = ctypes.create_string_buffer(-(-self.length // mmap.PAGESIZE))
        return libc.mincore(self.start, self.length, pages) == 0 and 0 not in pages.raw

    def detach(self) -> None:
        """Put ordinary memory with the same contents in the place of a private mapping."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _FIXED
        for at in range(self.start, self.start + self.length, HUGE_PAGE):
            size = min(HUGE_PAGE, self.start + self.length - at)
            kept = ctypes.string_at(at, size)
            if libc.mmap(at, size, _READ_WRITE, flags, -1, 0) == _FAILED:
                raise MemoryError("no memory to hold a loaded tensor")
            ctypes.memmove(at, kept, size)


def _unmap(start: int, length: int, owner: int) -> None:
    # A forked child may not have inherited the range, and may have put something else there.
    if os.getpid() == owner:
        libc.munmap(start, length)


def map_window(fd: int, offset: int, size: int, write: bool, only_cached: bool) -> Mapping | None:
    """Map a range with all its pages present, or return None where touching it could fault.

    Populating reports as an error what an access would report as SIGBUS: a full disk, a bad
    sector, a file cut short. The caller then uses plain I/O, which raises with the true errno.
    """
    if not fs.LINUX:
        return None
    try:
        mapping = Mapping(fd, offset, size, _READ_WRITE if write else _READ, mmap.MAP_SHARED)
    except OSError:
        return None
    mapping.advise(_DONTFORK)
    mapping.advise(_HUGEPAGE)
    wanted = not only_cached or mapping.is_cached()
    if wanted and mapping.advise(_POPULATE_WRITE if write else _POPULATE_READ):
        return mapping
    mapping.release()
    return None


def map_private(fd: int, offset: int, size: int) -> Mapping | None:
    """Map a range copy-on-write, reading nothing yet. None where mapping is refused."""
    if not POSIX:
        return None
    try:
        return Mapping(fd, offset, size, _READ_WRITE, mmap.MAP_PRIVATE | _NORESERVE)
    except OSError:
        return None
