"""Write the data files of a draft."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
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
    layout: list[tuple[int, int]]
    checksums: dict[int, int]  # By the offset of each piece.


class Writer(ExitStack):
    """Copies live bytes in `write`; needs nothing live in `finish`, which may run later."""

    def __init__(self, draft: Path, io: str) -> None:
        super().__init__()
        self.draft, self.io = draft, io
        self._open: list[_Open] = []
        self._tasks: list[Task] = []
        self._unhashed = False

    def add(self, name: str, contents: list[Content]) -> list[int]:
        """Create a file for these extents, and return their offsets."""
        layout, end = [], 0
        for content in contents:
            offset = end + -end % ALIGNMENT
            layout.append((offset, content.size))
            end = offset + content.size
        file = self._create(self.draft / name, end)
        self._open.append(opened := _Open(file, end, layout, {}))
        for (offset, size), (_, fill, source) in zip(layout, contents):
            for start, stop in pieces(offset, size, WINDOW):
                gap = 0 if stop == end else -stop % ALIGNMENT
                args = (opened.checksums, start, stop - start, fill, source, start - offset)
                self._tasks.append(Task(file, start, stop + gap, self._fill, args))
        return [offset for offset, _ in layout]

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
        return DataFile(path, fd, reserved and self.io != "plain")

    def _reserve(self, fd: int, size: int) -> bool:
        try:
            return fs.reserve(fd, size)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            spare.give_back()
            spare.remove(self.draft.parent / spare.NAME)
            return fs.reserve(fd, size)

    def _fill(
        self,
        data: memoryview,
        checksums: dict[int, int],
        offset: int,
        size: int,
        fill: Callable[[memoryview, Any, int], None],
        source: Any,
        first: int,
    ) -> None:
        if size < len(data):
            data[size:] = _ZEROS[: len(data) - size]  # A reused file has old bytes here.
            data = data[:size]
        fill(data, source, first)
        if not self._unhashed:
            checksums[offset] = checksum(data)

    def write(self, hurry: bool, progress: Progress | None) -> None:
        """Copy everything. In a hurry, leave hashing and writeback to `finish`."""
        self._unhashed = hurry
        tasks, self._tasks = self._tasks, []
        windows.run(tasks, WINDOW, write=True, writeback=not hurry, progress=progress)

    def _hashes(self) -> Iterator[Task]:
        def store(data: memoryview, checksums: dict[int, int], offset: int) -> None:
            checksums[offset] = checksum(data)

        for file, _, layout, checksums in self._open:
            for offset, size in layout:
                for start, stop in pieces(offset, size, WINDOW):
                    yield Task(file, start, stop, store, (checksums, start))

    def finish(self) -> list[File]:
        """Make the files durable, close them and return their records."""
        if self._unhashed:
            windows.run(self._hashes(), WINDOW, writeback=True)
        records = []
        for file, size, layout, checksums in self._open:
            fs.sync_file(file.fd)
            extents = tuple(
                Extent(at, length, tuple(checksums[s] for s, _ in pieces(at, length, WINDOW)))
                for at, length in layout
            )
            records.append(File(file.path.name, size, extents))
        self.close()
        return records
