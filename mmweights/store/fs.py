"""The filesystem calls of the store, with the differences between operating systems hidden.

The rest of the package calls these as `fs.name(...)`, so that tests can fail each call in turn.
"""

import ctypes
import errno
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from stat import S_IMODE, S_ISDIR, S_ISREG

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl
    import resource

LINUX = sys.platform == "linux" and sys.maxsize > 2**32
# The error numbers that mean "this filesystem has no such call", and "there is no room".
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOLCK}
UNSUPPORTED.add(524)  # The kernel's own ENOTSUPP, which NFS and Cray's DVS let through.
FULL = {errno.ENOSPC, errno.EDQUOT}

# Local filesystems, by their statfs(2) type. Mapping is slow on network and FUSE mounts, and on a
# copy-on-write filesystem no call reserves the space that a store into a mapping will need.
_IN_PLACE = {0xEF53: "ext4", 0x58465342: "xfs", 0x01021994: "tmpfs", 0x794C7630: "overlay"}
_COPY_ON_WRITE = {0x9123683E: "btrfs", 0xF2F52010: "f2fs", 0xCA451A4E: "bcachefs"}

_SYNC_FILE_RANGE_WRITE = 2

if LINUX:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    libc.sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]

_writable_fds: set[int] = set()
# Keeps a fork from coming between opening or closing a writable file and noting that above.
_fork_lock = threading.RLock()
_seek_lock = threading.Lock()  # For systems that cannot read or write at an offset in one call.


def _drop_writable_files_in_child() -> None:
    """Point a forked child's writable descriptors at the null device.

    A DataLoader worker would otherwise keep a dead trainer's lock, and deleted files' space.
    Each number stays taken, for the objects that the child inherits still hold it. Files open
    for reading stay open: a worker may be there to read them.
    """
    global _fork_lock, _seek_lock
    _fork_lock = threading.RLock()
    _seek_lock = threading.Lock()
    if _writable_fds:
        null_fd = os.open(os.devnull, os.O_RDONLY)
        for fd in _writable_fds:
            os.dup2(null_fd, fd, inheritable=False)
        os.close(null_fd)


if sys.platform != "win32":
    # Lambdas, because a child replaces the lock.
    os.register_at_fork(
        before=lambda: _fork_lock.acquire(),
        after_in_parent=lambda: _fork_lock.release(),
        after_in_child=_drop_writable_files_in_child,
    )


def open_file(path: Path, flags: int = os.O_RDONLY) -> int:
    """Open a file and return its descriptor, which must be closed with `close`."""
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return _open(path, flags)
    with _fork_lock:
        fd = _open(path, flags)
        _writable_fds.add(fd)
        return fd


def _open(path: Path, flags: int) -> int:
    """Open a file. If the process has too many open, raise its limit and try once more."""
    # O_NONBLOCK, so that a FIFO under a data file's name cannot hang the caller.
    flags |= getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
    try:
        return os.open(path, flags, 0o666)
    except OSError as error:
        if error.errno != errno.EMFILE or sys.platform == "win32":
            raise
        # A checkpoint from a thousand ranks has more files than the usual soft limit.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft * 2, hard), hard))
        return os.open(path, flags, 0o666)


def open_direct(path: Path) -> int | None:
    """Open a file for writes that bypass the page cache. Return None if that is unsupported."""
    if not LINUX:
        return None
    try:
        return open_file(path, os.O_WRONLY | os.O_DIRECT)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return None


def close(fd: int) -> None:
    with _fork_lock:
        _writable_fds.discard(fd)
        os.close(fd)


def stat(target: Path | int, follow: bool = True) -> os.stat_result | None:
    """Return the status of a path or a descriptor, or None if there is nothing at the path."""
    try:
        return os.stat(target) if follow else os.stat(target, follow_symlinks=False)
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_directory(path: Path, follow: bool = True) -> bool:
    status = stat(path, follow)
    return status is not None and S_ISDIR(status.st_mode)


def is_file(path: Path) -> bool:
    status = stat(path)
    return status is not None and S_ISREG(status.st_mode)


def may_change(directory: Path) -> bool:
    """Return whether this process may list a directory, and add and remove its files."""
    effective = os.access in os.supports_effective_ids
    return os.access(directory, os.R_OK | os.W_OK | os.X_OK, effective_ids=effective)


def wait_for_directory(path: Path, seconds: float = 3.0) -> bool:
    """Wait for a directory that another host has just made, and return whether it showed up."""
    deadline = time.monotonic() + seconds
    # Listing the parent makes an NFS client drop what it has cached about it.
    while path.name not in list_directory(path.parent):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def is_same_file(fd: int, path: Path) -> bool:
    """Return whether a path still names the file that a descriptor has open."""
    opened = stat(fd)
    named = stat(path)
    return opened is not None and named is not None and os.path.samestat(opened, named)


def list_directory(path: Path) -> list[str]:
    """Return the sorted names in a directory. A missing directory has none."""
    try:
        return sorted(os.listdir(path))
    except (FileNotFoundError, NotADirectoryError):
        return []


def make_directory(path: Path) -> None:
    os.mkdir(path)


def remove_directory(path: Path) -> None:
    os.rmdir(path)


def rename(source: Path, target: Path) -> None:
    """Rename a file or a directory, replacing any file at `target`."""
    os.replace(source, target)


def link(source: Path, target: Path) -> None:
    os.link(source, target)


def unlink(path: Path) -> None:
    """Delete a file, if it exists."""
    with suppress(FileNotFoundError):
        os.unlink(path)


def mode_of(target: Path | int) -> int | None:
    """Return the permission bits of a file or a directory, or None if there is none."""
    status = stat(target)
    return S_IMODE(status.st_mode) if status else None


def set_mode(target: Path | int, mode: int) -> None:
    """Set the permission bits of a file or a directory, where the filesystem has them."""
    try:
        if mode_of(target) != mode:
            os.chmod(target, mode)
    except OSError as error:
        # FAT and SMB have no modes, and answer EPERM.
        if error.errno not in UNSUPPORTED | {errno.EPERM}:
            raise


def free_space(path: Path) -> int:
    return shutil.disk_usage(path).free


def read_some(fd: int, buffer: memoryview, offset: int) -> int:
    """Read once into the buffer, and return how many bytes came."""
    if hasattr(os, "preadv"):
        return os.preadv(fd, [buffer], offset)
    with _seek_lock:
        os.lseek(fd, offset, os.SEEK_SET)
        data = os.read(fd, len(buffer))
    buffer[: len(data)] = data
    return len(data)


def write_some(fd: int, data: memoryview, offset: int) -> int:
    """Write once, and return how many bytes were taken."""
    if hasattr(os, "pwrite"):
        return os.pwrite(fd, data, offset)
    with _seek_lock:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, data)


def read(fd: int, buffer: memoryview, offset: int) -> int:
    """Fill the buffer, unless the file ends first. Return the bytes read."""
    done = 0
    while done < len(buffer):
        count = read_some(fd, buffer[done:], offset + done)
        if not count:
            break
        done += count
    return done


def write(fd: int, data: memoryview, offset: int) -> None:
    """Write all of the data. A write that makes no progress counts as a full disk."""
    done = 0
    while done < len(data):
        count = write_some(fd, data[done:], offset + done)
        if not count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        done += count


def write_direct(fd: int, data: memoryview, offset: int) -> bool:
    """Write through a descriptor from `open_direct`. Return False if it refuses these bytes."""
    try:
        write(fd, data, offset)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT):  # Their alignment, or their memory.
            raise
        return False
    return True


def resize(fd: int, size: int) -> None:
    os.ftruncate(fd, size)


def reserve(fd: int, size: int) -> bool:
    """Allocate the file's blocks now, where a full disk is still an exception.

    Return False if the filesystem cannot do that.
    """
    # Not posix_fallocate, which writes to every block where the filesystem has no such call.
    if not LINUX:
        return False
    while libc.fallocate(fd, 0, 0, size) != 0:
        code = ctypes.get_errno()
        if code in UNSUPPORTED:
            return False
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return True


def start_writeback(fd: int, offset: int, size: int) -> None:
    """Ask the kernel to start writing a range to the disk. The next fsync reports any error."""
    if LINUX:
        libc.sync_file_range(fd, offset, size, _SYNC_FILE_RANGE_WRITE)


def sync_file(fd: int) -> None:
    """Make an open file's bytes durable.

    Never retry this: after a failure the kernel may drop the pages and report success.
    """
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # Plain fsync stops at the drive's cache.
            return
        except OSError as error:
            if error.errno not in UNSUPPORTED | {errno.ENOTTY}:
                raise
    os.fsync(fd)


def sync_path(path: Path) -> None:
    """Make the bytes of the file at a path durable."""
    fd = open_file(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        sync_file(fd)
    finally:
        close(fd)


def sync_directory(path: Path) -> None:
    """Make the names in a directory durable, where the system allows that."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except PermissionError:
        return  # Windows, or a parent that we may enter but not read.
    try:
        sync_file(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED | {errno.EBADF}:
            raise
    finally:
        os.close(fd)


def lock(fd: int, shared: bool = False) -> bool:
    """Wait for a lock that dies with its holder. Return False if there are no locks."""
    while True:
        try:
            if sys.platform == "win32":
                msvcrt.locking(fd, msvcrt.LK_LOCK, 1)
            else:
                fcntl.flock(fd, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
            return True
        except OSError as error:
            if error.errno in UNSUPPORTED:
                return False
            if error.errno != errno.EDEADLK:  # Windows gives up after ten seconds.
                raise


def try_lock(fd: int) -> bool:
    """Take the lock that `lock` takes if it is free, and return whether it was."""
    try:
        if sys.platform == "win32":
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _kind(fd: int) -> int:
    """Return the statfs(2) type of a file's filesystem, or 0 if it is not known."""
    fields = (ctypes.c_long * 32)()
    if not LINUX or libc.fstatfs(fd, fields) != 0:
        return 0
    return int(fields[0]) & 0xFFFFFFFF


def writes_in_place(fd: int) -> bool:
    """Return whether a file is on a local filesystem that writes over a file's old blocks."""
    return _kind(fd) in _IN_PLACE


def is_in_memory(fd: int) -> bool:
    return _IN_PLACE.get(_kind(fd)) == "tmpfs"


def is_local(fd: int) -> bool:
    """Return whether a file is on a filesystem that is known to be neither network nor FUSE."""
    return _kind(fd) in _IN_PLACE | _COPY_ON_WRITE


def is_sole_user(fd: int) -> bool:
    """Return whether the file has no other name, and a lease sees no program that has it open."""
    if sys.platform != "linux" or not is_local(fd) or os.fstat(fd).st_nlink != 1:
        return False
    try:
        # An open during the lease sends a signal. SIGIO would kill us; SIGURG is ignored.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    return True
