"""Read a checkpoint from a bucket, fetching only the ranges that are asked for."""

import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from mmweights.errors import DamageError
from mmweights.format.records import Manifest
from mmweights.mirror.backend import Backend, with_retries
from mmweights.mirror.remote import THREADS, Mirror, key_of
from mmweights.store import fs, windows
from mmweights.store.files import Damage, DiskFiles, FileExtents, Files, checksum_tasks, wrong_size
from mmweights.store.reader import Reader
from mmweights.store.windows import DataFile, Progress, Task

_LARGEST_REQUEST = 8 << 20
_LARGEST_GAP = 64 << 10  # Fetched without need, to spare a request.


def open_in_bucket(
    mirror: Mirror, folder: str, io: str, local_copy: Path | None, run: Path | None
) -> Reader:
    """Open a checkpoint. Those of its files that are in `local_copy` are read from there."""
    manifest = mirror.read_manifest(folder)
    return Reader(manifest, _BucketFiles(manifest, mirror, folder, io, local_copy, run))


@dataclass
class _Request:
    """A range of one file, and the tasks within it."""

    file: DataFile
    start: int
    stop: int
    tasks: list[Task]

    def can_take(self, task: Task) -> bool:
        is_near = task.file is self.file and task.start - self.stop <= _LARGEST_GAP
        return is_near and task.stop - self.start <= _LARGEST_REQUEST


def _requests(tasks: list[Task]) -> list[_Request]:
    """Group tasks that lie close together, or one within another."""
    requests: list[_Request] = []
    for task in sorted(tasks, key=lambda task: (task.file.fd, task.start)):
        if requests and requests[-1].can_take(task):
            requests[-1].tasks.append(task)
            requests[-1].stop = max(requests[-1].stop, task.stop)
        else:
            requests.append(_Request(task.file, task.start, task.stop, [task]))
    return requests


class _BucketFiles(Files):
    """Fetches ranges into sparse files with no names, since all is checked before any is used."""

    must_verify = True

    def __init__(
        self,
        manifest: Manifest,
        mirror: Mirror,
        folder: str,
        io: str,
        local_copy: Path | None,
        run: Path | None,
    ) -> None:
        self.path = mirror.location / folder
        self._manifest = manifest
        self._mirror = mirror
        self._folder = folder
        self._items = mirror.seen_files().get(folder, {})
        self._io = io
        self._run = run
        self._local_copy = local_copy
        self._local_files = DiskFiles(manifest, local_copy, io) if local_copy else None
        self._open_files: dict[int, DataFile] = {}
        self._keys: dict[DataFile, str] = {}  # Of the files that are to be fetched.
        self._cleanup = ExitStack()

    def open(self, index: int) -> DataFile:
        if index not in self._open_files:
            name = self._manifest.files[index].stored
            if self._local_copy and self._local_files and fs.stat(self._local_copy / name):
                self._open_files[index] = self._local_files.open(index)
            else:
                self._open_files[index] = self._make_empty_copy(index)
        return self._open_files[index]

    def _make_empty_copy(self, index: int) -> DataFile:
        record = self._manifest.files[index]
        path = self.path / record.stored
        item = self._items.get(record.stored)
        if item is None:
            raise DamageError(f"{path} is missing")
        if item.size != record.size:
            raise wrong_size(self._manifest, index, path, item.size)
        scratch = tempfile.TemporaryFile(dir=_scratch_directory(self._run))  # noqa: SIM115
        fd = self._cleanup.enter_context(scratch).fileno()
        fs.resize(fd, record.size)
        file = DataFile(path, fd, self._io != "plain" and fs.is_local(fd))
        self._keys[file] = key_of(self._folder, record.stored)
        return file

    def read_as_it_is(self, name: str) -> bytes | None:
        with suppress(KeyError, FileNotFoundError):
            size = self._items[name].size
            return bytes(
                with_retries(self._mirror.backend.read, key_of(self._folder, name), 0, size)
            )
        return None

    def verify(self, extents: FileExtents, damage: Damage) -> Iterator[Task]:
        return checksum_tasks(self, extents, self._manifest.window, damage)

    def fetch(self, tasks: Iterable[Task], progress: Progress | None, keep: bool) -> list[Task]:
        tasks = list(tasks)
        backend = self._mirror.backend
        requests = _requests([task for task in tasks if task.file in self._keys])
        total = sum(request.stop - request.start for request in requests)
        done = 0
        counting = threading.Lock()

        def serve(request: _Request) -> None:
            nonlocal done
            self._serve(backend, request, keep)
            with counting:
                done += request.stop - request.start
                if progress:
                    progress(done, total)

        windows.in_parallel(serve, requests, THREADS)
        return [task for task in tasks if task.file not in self._keys]

    def _serve(self, backend: Backend, request: _Request, keep: bool) -> None:
        file = request.file
        try:
            data = with_retries(backend.read, self._keys[file], request.start, request.stop)
        except FileNotFoundError:
            raise DamageError(f"{file.path} was removed while it was being read") from None
        for task in request.tasks:
            task.action(data[task.start - request.start : task.stop - request.start], *task.args)
        if keep:
            fs.write(file.fd, data, request.start)

    def close(self) -> None:
        with self._cleanup:
            if self._local_files:
                self._local_files.close()


def _scratch_directory(run: Path | None) -> Path | None:
    """Return a directory on the run's disk, as the system's temporary folder may be small."""
    if run is None:
        return None
    for directory in (run, *run.absolute().parents):
        if fs.is_directory(directory) and fs.may_change(directory):
            return directory
    return None
