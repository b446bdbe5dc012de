"""The files of the checkpoint just retired, kept for the next save to write over.

Their blocks are allocated and their pages cached, which is most of the cost of a new file.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

from mmweights.format.records import DATA_FILE, MANIFEST, WINDOW, pieces
from mmweights.store import fs, memory
from mmweights.store.listing import is_ours, own_files

NAME = ".spare"


def remove(directory: Path) -> bool:
    """Delete what mmweights wrote in a directory, and the directory if that was all it held."""
    if not fs.is_directory(directory, follow=False):
        return True
    for name in filter(is_ours, _under_our_names(directory)):
        fs.unlink(directory / name)
    try:
        fs.remove_directory(directory)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
            raise
        return error.errno == errno.ENOENT
    return True


def _under_our_names(directory: Path) -> list[str]:
    """Rename what other programs were to find, while the manifest is there to list it."""
    renamed = {alias: name for alias, name in own_files(directory).items() if alias != name}
    for alias, name in renamed.items():
        fs.rename(directory / alias, directory / name)
        for folder in Path(alias).parents[:-1]:
            with suppress(OSError):  # It is not empty yet.
                fs.remove_directory(directory / folder)
    return fs.list_directory(directory)


def adopt(retired: Path) -> None:
    """Make a retired checkpoint the spare, if its files can be reused and the disk has room."""
    spare = retired.parent / NAME
    names = _under_our_names(retired)
    if not names or not all(map(is_ours, names)):
        return
    files = [s for name in names if (s := fs.stat(retired / name, follow=False))]
    size = sum(s.st_size for s in files if s.st_nlink == 1)
    if not (names := [n for n in names if (s := fs.stat(retired / n)) and s.st_nlink == 1]):
        return
    fd = fs.open_file(retired / names[0])
    try:
        useful = fs.writes_in_place(fd) and fs.free_space(retired) >= 2 * size
        useful = useful and _lease_sees_mapping(fd, retired / names[0])
    finally:
        fs.close(fd)
    if fs.is_directory(spare, follow=False) and not fs.may_change(spare):
        return  # Another user's.
    if remove(spare) and useful and not fs.stat(spare, follow=False):
        fs.unlink(retired / MANIFEST)
        fs.rename(retired, spare)


def make_like(checkpoint: Path) -> None:
    """Where nothing was retired, get blocks and pages ready for a next save of the same sizes."""
    spare, own = checkpoint.parent / NAME, own_files(checkpoint)
    sizes = {
        own[n]: s.st_size for n in own if (s := fs.stat(checkpoint / n)) and s.st_size > WINDOW
    }
    if not sizes or fs.list_directory(spare) or fs.free_space(checkpoint) < 2 * sum(sizes.values()):
        return
    spare.mkdir(exist_ok=True)
    for name, size in sizes.items():
        fd = fs.open_file(spare / name, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        try:
            is_useful = fs.writes_in_place(fd) and not fs.is_in_memory(fd) and fs.reserve(fd, size)
            if not (is_useful and _lease_sees_mapping(fd, spare / name)):
                fs.unlink(spare / name)
                return
            for start, stop in pieces(0, size, WINDOW):  # Zeros, with nothing read or written.
                if mapping := memory.map_window(fd, start, stop - start, False, False):
                    mapping.release()
        finally:
            fs.close(fd)


def _lease_sees_mapping(fd: int, path: Path) -> bool:
    """Try it: on overlayfs a lease is granted over a mapping whose descriptor has been closed."""
    other = fs.open_file(path)
    try:
        mapping = memory.map_private(other, 0, 1)
    finally:
        fs.close(other)
    try:
        return mapping is not None and not fs.is_sole_user(fd)
    finally:
        if mapping:
            mapping.release()


def take(target: Path) -> int | None:
    """Move the spare file that played the same part to `target`, and return it open."""
    spare = target.parent.parent / NAME
    role, _, part = target.name.split("-")
    if not fs.is_directory(spare, follow=False) or not fs.may_change(spare):
        return None
    for name in fs.list_directory(spare):
        if DATA_FILE.fullmatch(name) and name.split("-")[::2] == [role, part]:
            try:
                # First out of every other process's reach, then see whether any got there before.
                fs.rename(spare / name, target)
                flags = os.O_RDWR | getattr(os, "O_NOFOLLOW", 0)
                fd = fs.open_file(target, flags)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP):
                    raise
            else:
                is_taken = False
                try:
                    is_sole = fs.is_sole_user(fd) and _lease_sees_mapping(fd, target)
                    is_taken = is_sole and _make_as_new(fd, target.parent)
                finally:
                    if not is_taken:
                        fs.close(fd)
                if is_taken:
                    return fd
            fs.unlink(target)
    return None


def _make_as_new(fd: int, draft: Path) -> bool:
    """Give a file the permissions of a new one, if that can be done. The draft shows the umask."""
    file, folder = fs.stat(fd), fs.stat(draft)
    if not (file and folder) or (file.st_uid, file.st_gid) != (folder.st_uid, folder.st_gid):
        return False
    fs.set_mode(fd, mode := folder.st_mode & 0o666)
    return fs.mode_of(fd) == mode
