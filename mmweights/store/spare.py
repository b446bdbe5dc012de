"""The files of the checkpoint just retired, kept for the next save to write over.

Their blocks are allocated and their pages cached, which is most of the cost of a new file.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

from mmweights.format.records import DATA_FILE, MANIFEST, WINDOW, pieces
from mmweights.format.thinning import optimizer_files
from mmweights.store import fs, memory
from mmweights.store.listing import is_ours, own_files

NAME = ".spare"


def remove(directory: Path) -> bool:
    """Delete what mmweights wrote in a directory, and the directory if that was all it held.

    Return whether the directory is gone.
    """
    if not fs.is_directory(directory, follow=False):
        return True
    _undo_aliases(directory)
    for name in fs.list_directory(directory):
        if is_ours(name):
            fs.unlink(directory / name)
    try:
        fs.remove_directory(directory)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
            raise
        return error.errno == errno.ENOENT
    return True


def _undo_aliases(directory: Path) -> None:
    """Rename each file that is stored under an alias to its name as a data file.

    Only the manifest shows that such a file is ours, so this is done while that is still there.
    """
    for alias, name in own_files(directory).items():
        if alias == name:
            continue
        fs.rename(directory / alias, directory / name)
        for folder in Path(alias).parents[:-1]:
            with suppress(OSError):  # It is not empty yet.
                fs.remove_directory(directory / folder)


def adopt(retired: Path) -> None:
    """Make a retired checkpoint the spare, if its files can be reused and the disk has room."""
    spare = retired.parent / NAME
    _undo_aliases(retired)
    names = fs.list_directory(retired)
    if not all(map(is_ours, names)):
        return
    size = sum(_unshared_files(retired, names, follow=False).values())
    candidates = list(_unshared_files(retired, names, follow=True))
    if not candidates:
        return
    is_useful = _is_worth_keeping(retired / candidates[0], size)
    if fs.is_directory(spare, follow=False) and not fs.may_change(spare):
        return  # Another user's.
    is_old_spare_gone = remove(spare)
    if is_old_spare_gone and is_useful and not fs.stat(spare, follow=False):
        fs.unlink(retired / MANIFEST)
        fs.rename(retired, spare)


def add(checkpoint: Path, names: list[str]) -> None:
    """Move files that a checkpoint no longer needs into the spare, on the same conditions."""
    spare = checkpoint.parent / NAME
    sizes = _unshared_files(checkpoint, names, follow=False)
    if not sizes or not _is_worth_keeping(checkpoint / min(sizes), sum(sizes.values())):
        return
    if not fs.stat(spare, follow=False):
        fs.make_directory(spare)
    if not fs.is_directory(spare, follow=False) or not fs.may_change(spare):
        return
    for old_name in optimizer_files(fs.list_directory(spare)):
        fs.unlink(spare / old_name)
    for name in sizes:
        fs.rename(checkpoint / name, spare / name)


def _unshared_files(directory: Path, names: list[str], follow: bool) -> dict[str, int]:
    """Return the size of each file that no other checkpoint has a hard link to."""
    sizes = {}
    for name in names:
        status = fs.stat(directory / name, follow=follow)
        if status and status.st_nlink == 1:
            sizes[name] = status.st_size
    return sizes


def _is_worth_keeping(sample: Path, spare_size: int) -> bool:
    """Return whether the filesystem of a file allows reuse, and has room beside such a spare."""
    fd = fs.open_file(sample)
    try:
        return (
            fs.writes_in_place(fd)
            and fs.free_space(sample.parent) >= 2 * spare_size
            and _lease_sees_mapping(fd, sample)
        )
    finally:
        fs.close(fd)


def make_like(checkpoint: Path) -> None:
    """Make a spare with the sizes of a checkpoint's large files, unless there is one already.

    This gets blocks and pages ready for the next save where nothing has been retired.
    """
    spare = checkpoint.parent / NAME
    sizes = {}
    for stored_name, name in own_files(checkpoint).items():
        status = fs.stat(checkpoint / stored_name)
        if status and status.st_size > WINDOW:
            sizes[name] = status.st_size
    if not sizes or fs.list_directory(spare) or fs.free_space(checkpoint) < 2 * sum(sizes.values()):
        return
    spare.mkdir(exist_ok=True)
    for name, size in sizes.items():
        if not _make_cached_file(spare / name, size):
            return


def _make_cached_file(path: Path, size: int) -> bool:
    """Make a file of zeros with its blocks and pages ready. Return False if that is of no use."""
    fd = fs.open_file(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    try:
        is_reserved = fs.writes_in_place(fd) and not fs.is_in_memory(fd) and fs.reserve(fd, size)
        if not (is_reserved and _lease_sees_mapping(fd, path)):
            fs.unlink(path)
            return False
        # Mapping a window fills the cache with zeros, with nothing read or written.
        for start, stop in pieces(0, size, WINDOW):
            if mapping := memory.map_window(fd, start, stop - start, False, False):
                mapping.release()
        return True
    finally:
        fs.close(fd)


def _lease_sees_mapping(fd: int, path: Path) -> bool:
    """Return whether `fs.is_sole_user` notices a program that has only mapped the file.

    This has to be tried: on overlayfs a lease is granted over a mapping whose descriptor has
    been closed.
    """
    other_fd = fs.open_file(path)
    try:
        mapping = memory.map_private(other_fd, 0, 1)
    finally:
        fs.close(other_fd)
    if mapping is None:
        return False
    try:
        return not fs.is_sole_user(fd)
    finally:
        mapping.release()


def take(target: Path) -> int | None:
    """Move the spare file that played the same part to `target`, a new file's path in a draft.

    Return it open, or None if there is no such file that can be written over.
    """
    spare = target.parent.parent / NAME
    if not fs.is_directory(spare, follow=False) or not fs.may_change(spare):
        return None
    for name in fs.list_directory(spare):
        if not DATA_FILE.fullmatch(name) or _without_id(name) != _without_id(target.name):
            continue
        # First out of every other process's reach, then see whether any got there before.
        fd = _move_and_open(spare / name, target)
        if fd is not None and _keep_open_if_reusable(fd, target):
            return fd
        fs.unlink(target)
    return None


def _without_id(name: str) -> tuple[str, str]:
    """Return what a data file's name has in common with its like in other checkpoints."""
    role, _checkpoint_id, part = name.split("-")
    return role, part


def _move_and_open(source: Path, target: Path) -> int | None:
    """Rename a file and open it. Return None if it is gone, not ours, or a symbolic link."""
    try:
        fs.rename(source, target)
        return fs.open_file(target, os.O_RDWR | getattr(os, "O_NOFOLLOW", 0))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP):
            raise
        return None


def _keep_open_if_reusable(fd: int, path: Path) -> bool:
    """Return whether nobody else uses a file and it can pass for a new one. If not, close it."""
    is_reusable = False
    try:
        is_unused = fs.is_sole_user(fd) and _lease_sees_mapping(fd, path)
        is_reusable = is_unused and _give_new_permissions(fd, path.parent)
    finally:
        if not is_reusable:
            fs.close(fd)
    return is_reusable


def _give_new_permissions(fd: int, draft: Path) -> bool:
    """Give a file the permissions of a new one, and return whether that could be done.

    The draft has just been made, so it shows the owner and the umask.
    """
    file = fs.stat(fd)
    folder = fs.stat(draft)
    if not (file and folder) or (file.st_uid, file.st_gid) != (folder.st_uid, folder.st_gid):
        return False
    mode = folder.st_mode & 0o666
    fs.set_mode(fd, mode)
    return fs.mode_of(fd) == mode
