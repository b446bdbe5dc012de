"""Keep to one writer at a time, and tell whether the writer of a hidden directory is gone."""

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
_WINDOWS = sys.platform == "win32"


class Lock:
    """A lock that dies with its holder, on a file that exists only while the lock is held.

    Making one takes it. Afterwards `held` is False if the filesystem has no locks, or if the lock
    was busy and `wait` was False.
    """

    fd: int | None = None

    def __init__(self, path: Path, wait: bool = True) -> None:
        self.path = path
        self.held = False
        self.binds_all_hosts = False
        try:
            while not self._try_current_file(wait):
                self._close()
        except BaseException:
            self._close()
            raise

    def _try_current_file(self, wait: bool) -> bool:
        """Open the lock file and lock it. Return False if that has to be done again.

        That is when the holder before us has removed the file that we opened.
        """
        try:
            self.fd = _open_lock_file(self.path)
            self.held = fs.lock(self.fd) if wait else fs.try_lock(self.fd)
            self.binds_all_hosts = fs.is_local(self.fd) or _WINDOWS  # SMB enforces locks.
            if self.held:
                return fs.is_same_file(self.fd, self.path)
            if not wait:
                self._close()
            return True
        except OSError as error:
            if self.fd is not None and error.errno == errno.EBADF:
                return not self._remove_when_free(self.fd)
            # ESTALE is how NFS tells that an open file has been removed.
            if error.errno != errno.ESTALE or self.fd is None:
                raise
            return False

    def _remove_when_free(self, fd: int) -> bool:
        """Remove another user's lock file once nobody holds it. Return False if we may not.

        NFS gives only a shared lock on a file that is not open for writing.
        """
        fs.lock(fd, shared=True)
        try:
            if fs.is_same_file(fd, self.path):
                fs.unlink(self.path)
        except PermissionError:
            return False
        return True

    def rules_out(self, work: Path) -> bool:
        """Return whether holding this lock shows that nobody is working in a hidden directory."""
        return self.held and (self.binds_all_hosts or work.name.endswith(f"-{signature()}"))

    def _close(self) -> None:
        fd = self.fd
        self.fd = None
        if fd is not None:
            fs.close(fd)

    __del__ = _close  # Ctrl-C can land before anyone has taken charge of releasing the lock.

    def release(self) -> None:
        """Remove the lock file and give up the lock."""
        if self.fd is None:
            return
        try:
            with suppress(OSError):  # A file left behind locks nothing.
                fs.unlink(self.path)
        finally:
            self._close()
        if _WINDOWS:  # It deletes no file that is open, so this cannot take another's lock either.
            with suppress(OSError):
                fs.unlink(self.path)


def _open_lock_file(path: Path) -> int:
    try:
        return fs.open_file(path, os.O_RDWR | os.O_CREAT)
    except PermissionError:
        # It may be another user's, left by a kill. A file that is open for reading can be locked.
        with suppress(FileNotFoundError):
            return fs.open_file(path)
        raise


def _host_id() -> str:
    return f"{checksum(socket.gethostname().encode()) >> 32:08x}"


def signature() -> str:
    """Return a name for this process, by which its leftovers can be told without a lock."""
    return f"{_host_id()}-{os.getpid()}"


def is_abandoned(directory: Path) -> bool:
    """Return whether the process whose signature ends a directory's name is surely gone.

    Only a process on this host can be asked. Any counts as gone once the directory is a day old.
    """
    host_id, pid = directory.name.split("-")[-2:]
    if host_id == _host_id() and not _WINDOWS:
        try:
            os.kill(int(pid), 0)  # Signal 0 only asks whether the process exists.
        except ProcessLookupError:
            return True
        except PermissionError:
            pass  # It exists, and is another user's.
    status = fs.stat(directory)
    return status is not None and time.time() - status.st_mtime > _ABANDONED_SECONDS
