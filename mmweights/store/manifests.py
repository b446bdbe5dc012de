"""Read a manifest, or only its header, from a disk."""

import os
import stat
from contextlib import ExitStack
from pathlib import Path

from mmweights.errors import CheckpointError, DamageError, UnreadableError
from mmweights.format import contents, manifest, records
from mmweights.format.records import MANIFEST, Header, Manifest
from mmweights.store import fs


def open_regular(path: Path, cleanup: ExitStack) -> tuple[int, os.stat_result]:
    """Open a checkpoint's file until `cleanup` closes it. Anything but a regular file is damage."""
    try:
        fd = fs.open_file(path)
    except (FileNotFoundError, NotADirectoryError):
        raise DamageError(f"{path} is missing; was the directory only partly copied?") from None
    except BlockingIOError:  # A writer has retired it, and holds a lease to see who uses it.
        raise DamageError(f"{path} was removed while it was being opened") from None
    cleanup.callback(fs.close, fd)
    status = fs.stat(fd)
    if status is None or not stat.S_ISREG(status.st_mode):
        raise DamageError(f"{path} is not a regular file")
    return fd, status


def read_start(fd: int, size: int) -> bytes:
    """Return the first `size` bytes of a file, or all of a shorter one."""
    buffer = memoryview(bytearray(size))
    count = fs.read(fd, buffer, 0)
    return bytes(buffer[:count])


def read_head(path: Path) -> bytes:
    """Return enough of a manifest to hold its header."""
    with ExitStack() as cleanup:
        fd, _ = open_regular(path, cleanup)
        return read_start(fd, manifest.HEAD_BYTES)


def read_header(directory: Path) -> Header:
    path = directory / MANIFEST
    return manifest.decode_header(read_head(path), str(path))


def read_manifest(path: Path) -> Manifest:
    with ExitStack() as cleanup:
        fd, status = open_regular(path, cleanup)
        # The header first, so that a large file of another kind is refused before it is read.
        manifest.decode_header(read_start(fd, manifest.HEAD_BYTES), str(path))
        limit = records.MAX_MANIFEST_BYTES
        if status.st_size > limit:
            raise DamageError(f"{path} has {status.st_size:,} bytes, over the limit of {limit:,}")
        return manifest.decode(read_start(fd, status.st_size), str(path))


def has_optimizer(path: Path) -> bool:
    """Return whether a manifest can be read, and lists an optimizer."""
    try:
        return contents.has_optimizer(read_manifest(path).contents)
    except UnreadableError:
        return False


def aliases_in(path: Path) -> dict[str, str]:
    """Return the files that only its manifest shows to be a checkpoint's own."""
    try:
        return read_manifest(path).aliases
    except CheckpointError:
        return {}
