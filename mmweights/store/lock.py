"""One writer at a time, by a lock that dies with its holder."""

from __future__ import annotations

import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from mmweights.format.manifest import checksum
from mmweights.store import fs

_ABANDONED_SECONDS = 24 * 3600


class Lock:
    """A lock file that exists only while it is held. `held` is False where there are no locks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        while True:
            self.fd: int | None = fs.open_file(path, os.O_RDWR | os.O_CREAT)
            try:
                self.held = fs.lock(self.fd)
                # The holder before us removed the file that we waited on: take the new one.
                if not self.held or fs.is_same_file(self.fd, path):
                    return
            except BaseException:
                fs.close(self.fd)
                raise
            fs.close(self.fd)

    def release(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            try:
                with suppress(OSError):  # A file left behind locks nothing.
                    fs.unlink(self.path)
            finally:
                fs.close(fd)


def _host() -> str:
    return f"{checksum(socket.gethostname().encode()) >> 32:08x}"


def signature() -> str:
    """Names this process, so that its leftovers can be told from live work without a lock."""
    return f"{_host()}-{os.getpid()}"


def is_abandoned(directory: Path) -> bool:
    """Whether the process whose signature ends a directory's name is surely gone."""
    host, pid = directory.name.split("-")[-2:]
    if host == _host() and sys.platform != "win32":
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    found = fs.stat(directory)
    return found is not None and time.time() - found.st_mtime > _ABANDONED_SECONDS
