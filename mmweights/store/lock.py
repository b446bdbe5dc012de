"""One writer at a time, by a lock that dies with its holder."""

import errno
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

    fd: int | None = None

    def __init__(self, path: Path, wait: bool = True) -> None:
        self.path = path
        try:
            while not self._take(wait):
                self._close()
        except BaseException:
            self._close()
            raise

    def _take(self, wait: bool) -> bool:
        """False if the holder before us removed the file that we opened: then take the new one."""
        try:
            self.fd = _open(self.path)
            self.held = fs.lock(self.fd) if wait else fs.try_lock(self.fd)
            self.is_local = fs.is_local(self.fd)  # Elsewhere it may hold on this host only.
            if not (self.held or wait):
                self._close()
            return self.fd is None or not self.held or fs.is_same_file(self.fd, self.path)
        except OSError as error:
            if error.errno != errno.ESTALE or self.fd is None:  # That is how NFS tells of it.
                raise
            return False

    def rules_out(self, work: Path) -> bool:
        """Whether holding this lock shows that nobody is working in a hidden directory."""
        return self.held and (self.is_local or work.name.endswith(f"-{signature()}"))

    def _close(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            fs.close(fd)

    __del__ = _close  # Ctrl-C can land before anyone has taken charge of releasing it.

    def release(self) -> None:
        if self.fd is not None:
            try:
                with suppress(OSError):  # A file left behind locks nothing.
                    fs.unlink(self.path)
            finally:
                self._close()


def _open(path: Path) -> int:
    try:
        return fs.open_file(path, os.O_RDWR | os.O_CREAT)
    except PermissionError:
        with suppress(FileNotFoundError):  # Another user's, perhaps left by a kill.
            return fs.open_file(path)
        raise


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
