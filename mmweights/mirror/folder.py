"""A mirror in a directory, which may be a mount that can neither rename nor link."""

import errno
import io
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mmweights.errors import MirrorError
from mmweights.mirror.backend import Item, Top, TransientError
from mmweights.store import fs
from mmweights.store.transaction import new_id

PARTIAL = re.compile(r"\.partial(-[0-9a-f]{8})?")  # What a file is called until it is whole.
_TRANSIENT_ERRORS = {
    errno.EIO,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.EAGAIN,
    errno.EHOSTDOWN,
}
_COPY_BUFFER_SIZE = 1 << 20


class Folder:
    """The `Backend` for the files under a directory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_renames: bool | None = None

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Raise any OSError of the block as one of `Backend`'s errors."""
        try:
            yield
        except FileNotFoundError:
            raise
        except OSError as error:
            kind = TransientError if error.errno in _TRANSIENT_ERRORS else MirrorError
            raise kind(f"the mirror {self._path} failed: {error}") from error

    def top(self) -> Top:
        with self._translating_errors():
            self._check_is_directory()
            try:
                entries = list(os.scandir(self._path))
            except FileNotFoundError:
                entries = []
            files = [entry.name for entry in entries if entry.is_file()]
            # A link is not ours to change.
            folders = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
            return Top(files, folders)

    def items(self, folder: str) -> dict[str, Item]:
        with self._translating_errors():
            if not fs.is_directory(self._path / folder, follow=not folder):
                return {}
            return _files_in(self._path / folder)

    def _check_is_directory(self) -> None:
        """Raise unless the mirror is a directory, or could be made as one."""
        candidates = (self._path, *self._path.parents)
        nearest = next(path for path in candidates if fs.stat(path, follow=False))
        if not fs.is_directory(nearest):
            raise MirrorError(f"the mirror {self._path} failed: {nearest} is not a directory")

    def read(self, key: str, start: int, stop: int) -> memoryview:
        with self._translating_errors(), open(self._path / key, "rb") as file:
            file.seek(start)
            return memoryview(file.read(stop - start))

    def write(self, key: str, data: bytes) -> None:
        target = self._path / key
        with self._translating_errors():
            if data:
                for directory, _, _ in os.walk(target.parent):
                    fs.sync_directory(Path(directory))
                self._put(key, io.BytesIO(data))
            else:
                os.makedirs(target.parent, exist_ok=True)
                target.touch()
            for parent in target.parents:  # Any of them may be new.
                fs.sync_directory(parent)
                if os.path.ismount(parent):
                    break

    def send(self, key: str, file: Path) -> None:
        with self._translating_errors(), open(file, "rb") as source:
            self._put(key, source)

    def _put(self, key: str, source: BinaryIO) -> None:
        """Make a file appear whole: by a rename, or on a mounted bucket, by being closed."""
        target = self._path / key
        os.makedirs(target.parent, exist_ok=True)
        if self._can_rename(target.parent):
            partial = self._path / Path(key).parts[0] / f".partial-{new_id()}"
            try:
                _write_and_sync(partial, source)
                fs.rename(partial, target)
            finally:
                with suppress(OSError):
                    fs.unlink(partial)
        else:
            _write_and_sync(target, source)

    def _can_rename(self, folder: Path) -> bool:
        """Find out once, with an empty file, whether the mount has renames."""
        if self._has_renames is None:
            trial = folder / f".partial-{new_id()}"
            renamed = folder / f".partial-{new_id()}"
            trial.touch()
            try:
                fs.rename(trial, renamed)
                fs.unlink(renamed)
                self._has_renames = True
            except OSError as error:
                if error.errno not in fs.UNSUPPORTED | {errno.EPERM}:
                    raise
                self._has_renames = False
                with suppress(OSError):
                    fs.unlink(trial)
        return self._has_renames

    def copy(self, source: str, key: str) -> bool:
        try:
            _make_way_for(self._path / key)
            fs.link(self._path / source, self._path / key)
        except OSError:
            return False
        return True

    def delete(self, key: str) -> None:
        """Delete a file, and each folder above it that is then empty."""
        with self._translating_errors():
            _unlink(self._path / key)
            for folder in Path(key).parents[:-1]:
                with suppress(FileNotFoundError):
                    fs.sync_directory(self._path / folder)
                with suppress(OSError):  # It is not empty.
                    fs.remove_directory(self._path / folder)


def _files_in(directory: Path) -> dict[str, Item]:
    """Return the files in a directory and in those within it, by their paths from there."""
    items = {}
    for name in fs.list_directory(directory):
        status = fs.stat(directory / name, follow=False)
        if status is None:
            continue  # It has been removed since the listing.
        if not stat.S_ISDIR(status.st_mode):
            items[name] = Item(status.st_size, (status.st_ino, status.st_mtime_ns))
            continue
        with suppress(PermissionError):  # Such a folder is somebody else's.
            inner = _files_in(directory / name)
            items |= {f"{name}/{path}": item for path, item in inner.items()}
    return items


def _unlink(path: Path) -> None:
    try:
        fs.unlink(path)
    except PermissionError as error:
        raise MirrorError(
            f"cannot delete {path}: {error.strerror}. Mountpoint for S3 needs --allow-delete"
        ) from error


def _make_way_for(path: Path) -> None:
    """Make the folders for a new file, and delete any file that is in its place.

    What an earlier try left may be a hard link, which must not be written through.
    """
    os.makedirs(path.parent, exist_ok=True)
    _unlink(path)


def _write_and_sync(path: Path, source: BinaryIO) -> None:
    _make_way_for(path)
    with open(path, "wb") as file:
        shutil.copyfileobj(source, file, _COPY_BUFFER_SIZE)
        file.flush()
        fs.sync_file(file.fileno())
