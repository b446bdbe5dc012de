"""Open one checkpoint, and check its bytes."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from mmweights.errors import (
    CheckpointError,
    DamageError,
    ManifestError,
    UnreadableError,
    join_first_few,
)
from mmweights.format import contents, magic, records
from mmweights.format import manifest as codec
from mmweights.format.records import (
    ALIGNMENT,
    MANIFEST,
    Extent,
    Header,
    Manifest,
    TensorInfo,
    pieces,
)
from mmweights.store import fs, windows
from mmweights.store.url import Location
from mmweights.store.windows import DataFile, Progress, Task


def _open_regular(path: Path, stack: ExitStack) -> tuple[int, os.stat_result]:
    try:
        fd = fs.open_file(path)
    except (FileNotFoundError, NotADirectoryError):
        raise DamageError(f"{path} is missing; was the directory only partly copied?") from None
    except BlockingIOError:  # A writer has retired it, and holds a lease to see who uses it.
        raise DamageError(f"{path} was removed while it was being opened") from None
    stack.callback(fs.close, fd)
    found = fs.stat(fd)
    if found is None or not stat.S_ISREG(found.st_mode):
        raise DamageError(f"{path} is not a regular file")
    return fd, found


def _read(fd: int, size: int) -> bytes:
    buffer = memoryview(bytearray(size))
    return bytes(buffer[: fs.read(fd, buffer, 0)])


def read_head(path: Path) -> bytes:
    with ExitStack() as stack:
        return _read(_open_regular(path, stack)[0], codec.HEAD_BYTES)


def read_header(directory: Path) -> Header:
    return codec.decode_header(read_head(directory / MANIFEST), str(directory / MANIFEST))


def read_manifest(path: Path) -> Manifest:
    with ExitStack() as stack:
        fd, found = _open_regular(path, stack)
        codec.decode_header(_read(fd, codec.HEAD_BYTES), str(path))
        if found.st_size > (most := records.MAX_MANIFEST_BYTES):
            raise DamageError(f"{path} has {found.st_size:,} bytes, over the limit of {most:,}")
        return codec.decode(_read(fd, found.st_size), str(path))


def has_optimizer(manifest: Path) -> bool:
    try:
        return contents.has_optimizer(read_manifest(manifest).contents)
    except UnreadableError:
        return False


def aliases_in(manifest: Path) -> dict[str, str]:
    """The files that only its manifest shows to be a checkpoint's own."""
    try:
        return read_manifest(manifest).aliases
    except CheckpointError:
        return {}


_Piece = tuple[int, int, int, int]  # Its start, stop and checksum, and its extent's offset.


def _runs(extents: Iterable[tuple[int, Extent]], window: int) -> list[tuple[int, list[_Piece]]]:
    """Group the pieces of extents that follow one another within a window, by file."""
    runs: list[tuple[int, list[_Piece]]] = []
    last_index, end, limit = -1, 0, 0
    for index, (offset, size, sums) in extents:
        cuts = pieces(offset, size, window) if len(sums) > 1 else ((offset, offset + size),)
        for (start, stop), expected in zip(cuts, sums):
            if index != last_index or not 0 <= start - end < ALIGNMENT or stop > limit:
                runs.append((index, []))
                last_index, limit = index, start - start % window + window
            runs[-1][1].append((start, stop, expected, offset))
            end = stop
    return runs


class Reader(ExitStack):
    """A checkpoint's manifest and open files. An open file outlasts the checkpoint's retirement."""

    must_check = False  # Whether a range can be read only once it has been through `fetch`.

    def __init__(self, manifest: Path, io: str = "auto") -> None:
        super().__init__()
        self._directory = manifest.parent
        self.path: Location = manifest.parent
        self.manifest = read_manifest(manifest)
        self.io = io
        self._files: dict[int, DataFile] = {}

    def info(self, row: object) -> TensorInfo:
        if type(row) is not int or not 0 <= row < len(self.manifest.tensors):
            raise ManifestError("the manifest refers to a tensor that it does not list")
        return self.manifest.tensors[row]

    def add_row(self, info: TensorInfo) -> int:
        """List another arrangement of the bytes that are there."""
        self.manifest = replace(self.manifest, tensors=(*self.manifest.tensors, info))
        return len(self.manifest.tensors) - 1

    def file(self, index: int) -> DataFile:
        if index not in self._files:
            record = self.manifest.files[index]
            path = self._directory / record.stored
            fd, found = _open_regular(path, self)
            # Still under its name after the open, so a writer that retires it will see it in use.
            if not fs.is_same_file(fd, path):
                raise DamageError(f"{path} was removed while it was being opened")
            if found.st_size != record.size:
                raise DamageError(self._wrong_size(index, found.st_size, _read(fd, 64)))
            mapped = self.io == "mmap" or (self.io == "auto" and fs.is_local(fd))
            self._files[index] = DataFile(path, fd, mapped)
        return self._files[index]

    def _wrong_size(self, index: int, size: int, head: bytes) -> str:
        record = self.manifest.files[index]
        problem = f"{self.path / record.stored} has {size:,} bytes, expected {record.size:,}"
        if magic.sniff(head) == "lfs":
            return f"{problem}: {magic.describe(head)}"
        lost = {(index, e.offset) for e in record.extents if e.offset + e.size > size}
        losing = f": cut short or partly copied, losing {join_first_few(self.names(lost))}"
        return problem + losing if lost else problem

    def names(self, extents: set[tuple[int, int]]) -> list[str]:
        """The tensors that lie in some (file, extent offset) pairs."""
        files = self.manifest.files
        return [
            name
            for name, _, _, shards, *_ in self.manifest.tensors
            if any((s.file, files[s.file].extent_at(s.offset).offset) in extents for s in shards)
        ]

    def checks(
        self, extents: Iterable[tuple[int, Extent]], bad: set[tuple[int, int]]
    ) -> Iterator[Task]:
        """Tasks that add each extent that fails a checksum to `bad`."""

        def check(data: memoryview, index: int, parts: list[_Piece]) -> None:
            base = parts[0][0]
            for start, stop, expected, offset in parts:
                if codec.checksum(data[start - base : stop - base]) != expected:
                    bad.add((index, offset))

        for index, parts in _runs(extents, self.manifest.window):
            yield Task(
                self.file(index), parts[0][0], parts[-1][1], check, (index, parts), len(parts)
            )

    def fetch(
        self, checks: Iterable[Task], progress: Progress | None, keep: bool = True
    ) -> list[Task]:
        """Do the checks whose bytes have to be brought here first, and return the others."""
        return list(checks)

    def damage(self, bad: set[tuple[int, int]]) -> DamageError:
        found = []
        for index in sorted({index for index, _ in bad})[:8]:
            names = (
                join_first_few(self.names({pair for pair in bad if pair[0] == index})) or "its text"
            )
            found.append(f"{self.file(index).path} is damaged: wrong checksum in {names}")
        return DamageError("; ".join(found))

    def find_damage(
        self, files: Iterable[int] | None = None, progress: Progress | None = None
    ) -> set[tuple[int, int]]:
        """Check every byte of some or all files, padding included."""
        bad: set[tuple[int, int]] = set()

        def check_zero(data: memoryview, index: int, offset: int) -> None:
            if any(data):
                bad.add((index, offset))

        tasks: list[Task] = []
        for index in range(len(self.manifest.files)) if files is None else files:
            extents = self.manifest.files[index].extents
            tasks += self.checks(((index, extent) for extent in extents), bad)
            for (offset, size, _), following in pairwise(extents):
                if gap := following.offset - offset - size:
                    file, end = self.file(index), offset + size
                    tasks.append(Task(file, end, end + gap, check_zero, (index, offset)))
        windows.run(
            self.fetch(tasks, progress, keep=False), self.manifest.window, progress=progress
        )
        return bad
