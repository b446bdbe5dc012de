"""A mirror in a directory, which may be a mount that can neither rename nor link."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmweights.errors import MirrorError
from mmweights.mirror.backend import Item, TransientError
from mmweights.store import fs
from mmweights.store.checkpoint import STEP_NAME

PARTIAL = ".partial"  # What a manifest is called until it is whole.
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

    def items(self, folder: str = "") -> dict[str, Item]:
        """Return the files in a folder. At the top, only checkpoints' folders are entered."""
        with self._translating_errors():
            self._check_is_directory()
            if folder:
                return self._files_unless_linked(folder)
            names = fs.list_directory(self._path)
            items = self._files("", recursive=False)
            for name in names:
                if STEP_NAME.fullmatch(name):
                    items |= self._files_unless_linked(name)
            return items

    def _check_is_directory(self) -> None:
        """Raise unless the mirror is a directory, or could be made as one."""
        candidates = (self._path, *self._path.parents)
        nearest = next(path for path in candidates if fs.stat(path, follow=False))
        if not fs.is_directory(nearest):
            raise MirrorError(f"the mirror {self._path} failed: {nearest} is not a directory")

    def _files_unless_linked(self, folder: str) -> dict[str, Item]:
        if not fs.is_directory(self._path / folder, follow=False):
            return {}  # A link is not ours to change.
        return self._files(folder, recursive=True)

    def _files(self, folder: str, recursive: bool) -> dict[str, Item]:
        items = {}
        for name in fs.list_directory(self._path / folder):
            key = f"{folder}/{name}" if folder else name
            status = fs.stat(self._path / key, follow=False)
            if status is None:
                continue  # It has been removed since the listing.
            if not stat.S_ISDIR(status.st_mode):
                items[key] = Item(status.st_size, (status.st_ino, status.st_mtime_ns))
            elif recursive:
                items |= self._files(key, recursive)
        return items

    def read(self, key: str, start: int, stop: int) -> memoryview:
        with self._translating_errors(), open(self._path / key, "rb") as file:
            file.seek(start)
            return memoryview(file.read(stop - start))

    def write(self, key: str, data: bytes) -> None:
        target = self._path / key
        partial = target.with_name(PARTIAL)
        with self._translating_errors():
            _write_and_sync(partial, data)
            for directory, _, _ in os.walk(target.parent):
                fs.sync_directory(Path(directory))
            try:
                fs.rename(partial, target)
            except OSError as error:
                if error.errno not in fs.UNSUPPORTED | {errno.EPERM}:
                    raise
                # On a mounted bucket, a file appears whole when it is closed.
                _write_and_sync(target, data)
                fs.unlink(partial)
            for parent in target.parents:  # Any of them may be new.
                fs.sync_directory(parent)
                if os.path.ismount(parent):
                    break

    def send(self, key: str, file: Path) -> None:
        path = self._path / key
        with self._translating_errors(), open(file, "rb") as source:
            _make_way_for(path)
            with open(path, "wb") as target:
                shutil.copyfileobj(source, target, _COPY_BUFFER_SIZE)
                target.flush()
                fs.sync_file(target.fileno())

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
            fs.unlink(self._path / key)
            for folder in Path(key).parents[:-1]:
                with suppress(FileNotFoundError):
                    fs.sync_directory(self._path / folder)
                with suppress(OSError):  # It is not empty.
                    fs.remove_directory(self._path / folder)


def _make_way_for(path: Path) -> None:
    """Make the folders for a new file, and delete any file that is in its place.

    What an earlier try left may be a hard link, which must not be written through.
    """
    os.makedirs(path.parent, exist_ok=True)
    fs.unlink(path)


def _write_and_sync(path: Path, data: bytes) -> None:
    _make_way_for(path)
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        fs.sync_file(file.fileno())
