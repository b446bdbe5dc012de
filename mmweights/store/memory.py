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
_SMALL_COPY = 1 << 16  # Below this, letting go of the GIL costs more than the copy.
_WORTH_HUGE_PAGES = 1 << 17

# From Linux's <sys/mman.h>. Python's mmap module lacks most of these.
_MADV_DONTNEED = 4
_MADV_DONTFORK = 10
_MADV_HUGEPAGE = 14
_MADV_POPULATE_READ = 22
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000 if fs.LINUX else 0
_MAP_FAILED = c_void_p(-1).value
_PROT_READ = 1
_PROT_READ_WRITE = 3

_PYBUF_WRITE = 0x200  # From Python's C API.

POSIX = sys.platform != "win32" and sys.maxsize > 2**32
if POSIX:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = c_void_p
    libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
    libc.munmap.argtypes = [c_void_p, c_size_t]
    libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
    libc.mincore.argtypes = [c_void_p, c_size_t, c_void_p]
    libc.memcmp.argtypes = [c_void_p, c_void_p, c_size_t]

_memoryview_at = ctypes.pythonapi["PyMemoryView_FromMemory"]
_memoryview_at.restype = ctypes.py_object
_memoryview_at.argtypes = [c_void_p, ctypes.c_ssize_t, c_int]
# Every address from 1 on. Slicing this is several times quicker than a call for each tensor.
_ADDRESS_SPACE: memoryview = _memoryview_at(1, sys.maxsize, _PYBUF_WRITE)


def view(address: int, size: int) -> memoryview:
    """Return the bytes at an address. The caller keeps them valid for as long as it uses them."""
    return _ADDRESS_SPACE[address - 1 : address - 1 + size]


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def put(address: int, data: memoryview) -> None:
    """Copy bytes to an address. Other threads run during a large copy."""
    size = len(data)
    if size < _SMALL_COPY:
        _ADDRESS_SPACE[address - 1 : address - 1 + size] = data
    else:
        ctypes.memmove(address, address_of(data), size)


def copy(target: memoryview, source: memoryview) -> None:
    """Copy bytes into a buffer of the same size. Other threads run during a large copy."""
    if len(source) < _SMALL_COPY:
        target[:] = source
    else:
        put(address_of(target), source)


def new_buffer(size: int) -> memoryview:
    """Return bytes that start on a page. Not from malloc, which would keep them afterwards."""
    buffer = memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    prefer_huge_pages(address_of(buffer), size)
    return buffer


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages in fresh memory, which then takes one fault for each 2 MiB, not 512."""
    if not fs.LINUX or size < _WORTH_HUGE_PAGES:
        return
    # Rounded outwards, so that neighbouring tensors merge and a huge page can span them.
    into_page = address % mmap.PAGESIZE
    libc.madvise(address - into_page, size + into_page, _MADV_HUGEPAGE)
    # The allocator's header has put a small page before it, so the 2 MiB around its start
    # would be faulted in small pages all the same.
    if into_page and size >= HUGE_PAGE and _has_huge_pages():
        libc.madvise(address - address % HUGE_PAGE, HUGE_PAGE, _MADV_COLLAPSE)


@cache
def _has_huge_pages() -> bool:
    """Return whether the system allows huge pages. MADV_COLLAPSE would not ask."""
    try:
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return False


class Mapping:
    """A range of a file in memory, as `map_window` and `map_private` return it.

    It is unmapped by `release()`, or else when the last user of its `bytes()` is gone.
    """

    def __init__(self, fd: int, offset: int, size: int, protection: int, flags: int) -> None:
        padding = offset % mmap.PAGESIZE  # A mapping has to start on a page.
        self._length = padding + size
        self._start: int = libc.mmap(None, self._length, protection, flags, fd, offset - padding)
        if self._start == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        self.address = self._start + padding
        self.size = size
        self.release = weakref.finalize(self, _unmap, self._start, self._length, os.getpid())
        self.release.atexit = False

    def bytes(self) -> memoryview:
        """Return the range's bytes. They keep this object alive, through a NumPy array."""
        import numpy  # Not at the top, where `mmweights inspect` would pay for it.

        return numpy.asarray(self).data

    @property
    def __array_interface__(self) -> dict[str, object]:
        is_read_only = False
        data = (self.address, is_read_only)
        return {"data": data, "shape": (self.size,), "typestr": "|u1", "version": 3}

    def advise(self, advice: int) -> bool:
        """Call madvise(2) on the whole mapping, and return whether that succeeded."""
        return fs.LINUX and libc.madvise(self._start, self._length, advice) == 0

    def is_cached(self) -> bool:
        """Return whether the page cache has every page of the range."""
        page_count = (self._length + mmap.PAGESIZE - 1) // mmap.PAGESIZE
        is_present = ctypes.create_string_buffer(page_count)
        return libc.mincore(self._start, self._length, is_present) == 0 and 0 not in is_present.raw

    def drop_pages(self) -> None:
        """Give back the pages of a private mapping. Anything that was written to them is lost."""
        self.advise(_MADV_DONTNEED)

    def detach(self) -> None:
        """Put ordinary memory with the same contents in the place of a private mapping."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        end = self._start + self._length
        for address in range(self._start, end, HUGE_PAGE):
            size = min(HUGE_PAGE, end - address)
            contents = ctypes.string_at(address, size)
            if libc.mmap(address, size, _PROT_READ_WRITE, flags, -1, 0) == _MAP_FAILED:
                raise MemoryError("no memory to hold a loaded tensor")
            ctypes.memmove(address, contents, size)


def _map(fd: int, offset: int, size: int, protection: int, flags: int) -> Mapping | None:
    """Map a range of a file, or return None if the system refuses."""
    try:
        return Mapping(fd, offset, size, protection, flags)
    except OSError:
        return None


def _unmap(start: int, length: int, owner_pid: int) -> None:
    # A forked child may not have inherited the range, and may have put something else there.
    if os.getpid() == owner_pid:
        libc.munmap(start, length)


def map_window(fd: int, offset: int, size: int, write: bool, only_cached: bool) -> Mapping | None:
    """Map a range with all its pages present, or return None where touching it could fault.

    Populating reports as an error what an access would report as SIGBUS: a full disk, a bad
    sector, a file cut short. The caller then uses plain I/O, which raises with the true errno.
    With `only_cached`, also return None if any page would have to be read from the disk.
    """
    if not fs.LINUX:
        return None
    mapping = _map(fd, offset, size, _PROT_READ_WRITE if write else _PROT_READ, mmap.MAP_SHARED)
    if mapping is None:
        return None
    mapping.advise(_MADV_DONTFORK)
    mapping.advise(_MADV_HUGEPAGE)
    is_wanted = not only_cached or mapping.is_cached()
    if is_wanted and mapping.advise(_MADV_POPULATE_WRITE if write else _MADV_POPULATE_READ):
        return mapping
    mapping.release()
    return None


def map_private(fd: int, offset: int, size: int) -> Mapping | None:
    """Map a range copy-on-write, reading nothing yet. Return None where mapping is refused."""
    if not POSIX:
        return None
    return _map(fd, offset, size, _PROT_READ_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE)
