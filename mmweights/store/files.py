"""A checkpoint's data files, as a `Reader` needs them, and their form on a disk."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import DamageError, join_first_few
from mmweights.format import magic
from mmweights.format.manifest import checksum
from mmweights.format.records import ALIGNMENT, Extent, Manifest, Shape, Shard, pieces
from mmweights.store import fs
from mmweights.store.manifests import open_regular, read_start
from mmweights.store.url import Location
from mmweights.store.windows import DataFile, Progress, Task

FileExtents = Iterable[tuple[int, Extent]]  # Each extent comes after the index of its file.
Damage = set[tuple[int, int]]  # For each extent that is damaged, its file's index and its offset.

# A piece's start, stop and checksum, and its extent's offset. A plain tuple, as there may be many.
_Piece = tuple[int, int, int, int]


class Elements(NamedTuple):
    """Where a shard's elements are."""

    file: DataFile
    offset: int
    strides: Shape


class Files(ABC):
    """Where the bytes of one checkpoint are: on a disk, in a bucket, or in another format."""

    path: Location
    must_verify = False  # Whether a range can be read only once it has been through `fetch`.
    has_zeros_between_extents = True

    @abstractmethod
    def open(self, index: int) -> DataFile:
        """Return the manifest's file at an index. Raise DamageError if it is not all there."""

    @abstractmethod
    def verify(self, extents: FileExtents, damage: Damage) -> Iterator[Task]:
        """Yield tasks that add each extent with a wrong checksum to `damage`."""

    def locate(self, shard: Shard) -> Elements:
        """Return where one of a tensor's several shards is. Another format may have to look."""
        return Elements(self.open(shard.file), shard.offset, shard.strides)

    def fetch(self, tasks: Iterable[Task], progress: Progress | None, keep: bool) -> list[Task]:
        """Run the tasks whose bytes have to be brought here first, and return the others."""
        return list(tasks)

    def without_checksums(self) -> list[str]:
        """Return the names of the files that `verify` can say nothing of."""
        return []

    def read_as_it_is(self, name: str) -> bytes | None:
        """Return all of a file with no check, or None if it is not there."""
        assert isinstance(self.path, Path)
        return (self.path / name).read_bytes() if fs.is_file(self.path / name) else None

    @abstractmethod
    def close(self) -> None: ...


class DiskFiles(Files):
    """The files in a checkpoint's directory. An open one outlasts the checkpoint's retirement."""

    def __init__(self, manifest: Manifest, directory: Path, io: str) -> None:
        self.path = directory
        self._manifest = manifest
        self._directory = directory
        self._io = io
        self._open_files: dict[int, DataFile] = {}
        self._cleanup = ExitStack()

    def open(self, index: int) -> DataFile:
        if index in self._open_files:
            return self._open_files[index]
        record = self._manifest.files[index]
        path = self._directory / record.stored
        fd, status = open_regular(path, self._cleanup)
        # Still under its name after the open, so a writer that retires it will see it in use.
        if not fs.is_same_file(fd, path):
            raise DamageError(f"{path} was removed while it was being opened")
        if status.st_size != record.size:
            raise wrong_size(self._manifest, index, path, status.st_size, read_start(fd, 64))
        is_mapped = self._io == "mmap" or (self._io == "auto" and fs.is_local(fd))
        self._open_files[index] = DataFile(path, fd, is_mapped)
        return self._open_files[index]

    def verify(self, extents: FileExtents, damage: Damage) -> Iterator[Task]:
        return checksum_tasks(self, extents, self._manifest.window, damage)

    def close(self) -> None:
        self._cleanup.close()


def checksum_tasks(
    files: Files, extents: FileExtents, window: int, damage: Damage
) -> Iterator[Task]:
    """Yield a task for each window's worth of extents, which checks the manifest's checksums."""

    def check(data: memoryview, index: int, batch: list[_Piece]) -> None:
        base = batch[0][0]
        for start, stop, expected, offset in batch:
            if checksum(data[start - base : stop - base]) != expected:
                damage.add((index, offset))

    for index, batch in _batches(extents, window):
        start = batch[0][0]
        stop = batch[-1][1]
        yield Task(files.open(index), start, stop, check, (index, batch), len(batch))


def _batches(extents: FileExtents, window: int) -> list[tuple[int, list[_Piece]]]:
    """Group the pieces that follow one another within one window of one file."""
    batches: list[tuple[int, list[_Piece]]] = []
    last_index = -1
    last_stop = 0
    window_end = 0
    for index, (offset, size, checksums) in extents:
        cuts = pieces(offset, size, window) if len(checksums) > 1 else ((offset, offset + size),)
        for (start, stop), expected in zip(cuts, checksums):
            if index != last_index or not 0 <= start - last_stop < ALIGNMENT or stop > window_end:
                batches.append((index, []))
                last_index = index
                window_end = start - start % window + window
            batches[-1][1].append((start, stop, expected, offset))
            last_stop = stop
    return batches


def damaged_tensors(manifest: Manifest, damage: Damage) -> list[str]:
    """Return the names of the tensors that lie in damaged extents."""
    names = []
    for info in manifest.tensors:
        for shard in info.shards:
            extent = manifest.files[shard.file].extent_at(shard.offset)
            if (shard.file, extent.offset) in damage:
                names.append(info.name)
                break
    return names


def wrong_size(
    manifest: Manifest, index: int, path: Location, size: int, head: bytes = b""
) -> DamageError:
    """Return the error for a file that has `size` bytes, and begins with `head`."""
    record = manifest.files[index]
    problem = f"{path} has {size:,} bytes, expected {record.size:,}"
    if magic.sniff(head) == "lfs":
        return DamageError(f"{problem}: {magic.describe(head)}")
    if lost := {(index, e.offset) for e in record.extents if e.offset + e.size > size}:
        names = join_first_few(damaged_tensors(manifest, lost))
        return DamageError(f"{problem}: cut short or partly copied, losing {names}")
    return DamageError(problem)
