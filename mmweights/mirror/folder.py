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
from mmweights.store import fs, listing

PARTIAL = ".partial"  # What a manifest is called until it is whole.
_PASSING = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EAGAIN, errno.EHOSTDOWN}


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except OSError as error:
            kind = TransientError if error.errno in _PASSING else MirrorError
            raise kind(f"the mirror {self._path} failed: {error}") from error

    def items(self, folder: str = "") -> dict[str, Item]:
        found: dict[str, Item] = {}
        with self._explained():
            there = next(p for p in (self._path, *self._path.parents) if fs.stat(p, follow=False))
            if not fs.is_directory(there):
                raise MirrorError(f"the mirror {self._path} failed: {there} is not a directory")
            names = [] if folder else fs.list_directory(self._path)
            for inner in (folder, *filter(listing.STEP_NAME.fullmatch, names)):
                if inner and not fs.is_directory(self._path / inner, follow=False):
                    continue  # A link is not ours to change.
                found |= self._files(inner, deep=bool(inner))
        return found

    def _files(self, folder: str, deep: bool) -> dict[str, Item]:
        found = {}
        for name in fs.list_directory(self._path / folder):
            file, key = fs.stat(self._path / folder / name, False), f"{folder}/{name}".lstrip("/")
            if file and not stat.S_ISDIR(file.st_mode):
                found[key] = Item(file.st_size, (file.st_ino, file.st_mtime_ns))
            elif file and deep:
                found |= self._files(key, deep)
        return found

    def read(self, key: str, start: int, stop: int) -> memoryview:
        with self._explained(), open(self._path / key, "rb") as file:
            file.seek(start)
            return memoryview(file.read(stop - start))

    def write(self, key: str, data: bytes) -> None:
        def put(path: Path) -> None:
            with open(self._cleared(path), "wb") as file:
                file.write(data)
                file.flush()
                fs.sync_file(file.fileno())

        with self._explained():
            put(partial := (target := self._path / key).with_name(PARTIAL))
            for directory, _, _ in os.walk(target.parent):
                fs.sync_directory(Path(directory))
            try:
                fs.rename(partial, target)
            except OSError as error:
                if error.errno not in fs.UNSUPPORTED | {errno.EPERM}:
                    raise
                put(target)  # On a mounted bucket, a file appears whole when it is closed.
                fs.unlink(partial)
            for outer in target.parents:  # Any of them may be new.
                fs.sync_directory(outer)
                if os.path.ismount(outer):
                    break

    def send(self, key: str, file: Path) -> None:
        path = self._path / key
        with (
            self._explained(),
            open(file, "rb") as source,
            open(self._cleared(path), "wb") as target,
        ):
            shutil.copyfileobj(source, target, 1 << 20)
            target.flush()
            fs.sync_file(target.fileno())

    def copy(self, source: str, key: str) -> bool:
        with suppress(OSError):
            fs.link(self._path / source, self._cleared(self._path / key))
            return True
        return False

    @staticmethod
    def _cleared(path: Path) -> Path:
        """What an earlier try left may be a hard link, which must not be written through."""
        os.makedirs(path.parent, exist_ok=True)
        fs.unlink(path)
        return path

    def delete(self, key: str) -> None:
        with self._explained():
            fs.unlink(self._path / key)
            for folder in (self._path / name for name in Path(key).parents[:-1]):
                with suppress(FileNotFoundError):
                    fs.sync_directory(folder)
                with suppress(OSError):  # It is not empty.
                    fs.remove_directory(folder)
