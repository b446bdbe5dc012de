"""Files on tmpfs that stay mapped between saves, so that a device can write straight into them.

Pinning a mapping takes longer than one copy, so it is done only for a file that is being reused.
The file also stays open, since a lease would count our own mapping under any other descriptor.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mmweights.store import fs, memory

# Takes an address and a size. Returns what undoes it, or None if the device refuses.
Pin = Callable[[int, int], Callable[[], object] | None]


class _Pinned(NamedTuple):
    fd: int
    mapping: memory.Mapping
    unpin: Callable[[], object]


_files: dict[tuple[int, int], _Pinned] = {}  # By device and inode.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_files.clear)


def _key(target: Path | int) -> tuple[int, int]:
    found = fs.stat(target, follow=isinstance(target, int))
    return (found.st_dev, found.st_ino) if found else (0, 0)


def pin(fd: int, size: int, with_device: Pin) -> memory.Mapping | None:
    """The lasting mapping of a file, made now if need be. None where there cannot be one."""
    if not fs.is_in_memory(fd):
        return None
    if (key := _key(fd)) not in _files:
        if not (mapping := memory.map_window(fd, 0, size, True, False)):
            return None
        if not (unpin := with_device(mapping.start, size)):
            mapping.release()
            return None
        _files[key] = _Pinned(fs.duplicate(fd), mapping, unpin)
    return _files[key].mapping


def holds(data: memoryview) -> bool:
    address = memory.address_of(data)
    return any(0 <= address - m.start < m.length for _, m, _ in list(_files.values()))


def reopen(path: Path) -> int | None:
    """Another descriptor for a file that is pinned."""
    return fs.duplicate(found.fd) if _files and (found := _files.get(_key(path))) else None


def before_resize(fd: int, size: int) -> None:
    if _files and (found := _files.get(key := _key(fd))) and found.mapping.length != size:
        _release(key)


def release_deleted() -> None:
    """A deleted file keeps its memory for as long as it is mapped."""
    for key, found in list(_files.items()):
        if not os.fstat(found.fd).st_nlink:
            _release(key)


def _release(key: tuple[int, int]) -> None:
    fd, mapping, unpin = _files.pop(key)
    unpin()
    mapping.release()
    fs.close(fd)
