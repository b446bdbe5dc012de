"""Write the data files of a draft."""

from __future__ import annotations

import errno
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from mmweights.format.manifest import checksum
from mmweights.format.records import ALIGNMENT, WINDOW, Extent, File, pieces
from mmweights.store import fs, spare, windows
from mmweights.store.windows import DataFile, Progress, Task

_ZEROS = bytes(ALIGNMENT)


class Content(NamedTuple):
    """The bytes of an extent: `fill(buffer, source, first)` gives those from `first` on."""

    size: int
    fill: Callable[[memoryview, Any, int], None]
    source: Any


class _Open(NamedTuple):
    file: DataFile
    size: int
    offsets: list[int]
    sizes: list[int]
    checksums: dict[int, list[int]]  # Of the pieces in each window, by the window's offset.

    def pieces_in(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each extent in a window, by its position, and the range of the window that it fills."""
        for n in range(bisect_right(self.offsets, start) - 1, bisect_left(self.offsets, stop)):
            at = self.offsets[n] - start
            yield n, max(at, 0), min(at + self.sizes[n], stop - start)

    def tasks(self, action: Callable[..., None], *args: Any) -> Iterator[Task]:
        for start, stop in pieces(0, self.size, WINDOW):
            yield Task(self.file, start, stop, action, (self, start, *args))


def _hash(data: memoryview, opened: _Open, start: int) -> None:
    ranges = opened.pieces_in(start, start + len(data))
    opened.checksums[start] = [checksum(data[first:last]) for _, first, last in ranges]


def _fill(
    data: memoryview, opened: _Open, start: int, contents: list[Content], hash_now: bool
) -> None:
    for n, first, last in opened.pieces_in(start, start + len(data)):
        _, fill, source = contents[n]
        fill(data[first:last], source, start + first - opened.offsets[n])
        if last < len(data) and (gap := -last % ALIGNMENT):
            data[last : last + gap] = _ZEROS[:gap]  # A reused file has old bytes here.
    if hash_now:
        _hash(data, opened, start)


class Writer(ExitStack):
    """Copies live bytes in `write`; needs nothing live in `finish`, which may run later."""

    def __init__(self, draft: Path, io: str) -> None:
        super().__init__()
        self.draft, self.io = draft, io
        self._open: list[_Open] = []
        self._contents: list[list[Content]] = []
        self._unhashed = False

    def add(self, name: str, contents: list[Content]) -> list[int]:
        """Create a file for these extents, and return their offsets."""
        offsets, end = [], 0
        for content in contents:
            offsets.append(end + -end % ALIGNMENT)
            end = offsets[-1] + content.size
        file = self._create(self.draft / name, end)
        self._open.append(_Open(file, end, offsets, [content.size for content in contents], {}))
        self._contents.append(contents)
        return offsets

    def _create(self, path: Path, size: int) -> DataFile:
        try:
            fd = spare.take(path)
            reused = fd is not None
            if fd is None:
                fd = fs.open_file(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
            self.callback(fs.close, fd)
            if reused:
                fs.resize(fd, size)
            in_place = fs.writes_in_place(fd)
            reserved = (in_place or self.io == "mmap") and self._reserve(fd, size)
        except OSError as error:
            error.filename = error.filename or str(path)
            raise
        return DataFile(path, fd, reserved and self.io != "plain", reused)

    def _reserve(self, fd: int, size: int) -> bool:
        try:
            return fs.reserve(fd, size)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            spare.give_back()
            spare.remove(self.draft.parent / spare.NAME)
            return fs.reserve(fd, size)

    def write(self, hurry: bool, progress: Progress | None) -> None:
        """Copy everything. In a hurry, leave hashing and writeback to `finish`."""
        self._unhashed = hurry
        contents, self._contents = self._contents, []
        tasks = (t for o, own in zip(self._open, contents) for t in o.tasks(_fill, own, not hurry))
        self._run(tasks, write=True, writeback=not hurry, progress=progress)

    def _run(self, tasks: Iterator[Task], **options: Any) -> None:
        windows.run(tasks, WINDOW, steps=sum(len(o.sizes) for o in self._open), **options)

    def finish(self) -> list[File]:
        """Make the files durable, close them and return their records."""
        if self._unhashed:
            self._run(
                (task for opened in self._open for task in opened.tasks(_hash)), writeback=True
            )
        records = []
        for file, size, offsets, sizes, checksums in self._open:
            fs.sync_file(file.fd)
            sums = chain.from_iterable(checksums[start] for start in sorted(checksums))
            extents = tuple(
                Extent(at, n, tuple(islice(sums, (at + n - 1) // WINDOW - at // WINDOW + 1)))
                for at, n in zip(offsets, sizes)
            )
            records.append(File(file.path.name, size, extents))
        self.close()
        return records
