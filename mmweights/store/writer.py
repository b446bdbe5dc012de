"""Write the data files of a draft."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mmweights.format.manifest import checksum
from mmweights.format.records import ALIGNMENT, WINDOW, Extent, File, pieces
from mmweights.store import fs, room, spare, windows
from mmweights.store.windows import DataFile, Progress, Staging, Task

_ZEROS = bytes(ALIGNMENT)
_WORTH_DIRECT_WRITES = 8 * WINDOW

T = TypeVar("T")


class Part(NamedTuple):
    """The range `start` to `stop` of a window, which gets the bytes of `source` from `first` on."""

    source: Any
    first: int
    start: int
    stop: int


Fill = Callable[[memoryview, list[Part]], None]  # Copies the parts of a window into it.
Watcher = Callable[[memoryview, int], None]  # Takes bytes of a file, and their offset.


@dataclass
class _NewFile:
    """A file that is being written. The three lists have an item for each of its extents."""

    file: DataFile
    size: int
    offsets: list[int]
    sizes: list[int]
    sources: list[Any]  # Emptied once they have been written.
    alignment: int
    # By the offset of a window, a checksum for its part of each extent.
    checksums: dict[int, list[int]] = field(default_factory=dict)
    watcher: Watcher | None = None

    def _extents_between(self, start: int, stop: int) -> range:
        """Return the numbers of the extents that a range of the file touches."""
        return range(bisect_right(self.offsets, start) - 1, bisect_left(self.offsets, stop))

    def _ranges(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield the number of each extent in a window, with its start and stop in that window."""
        for number in self._extents_between(start, stop):
            begins_at = self.offsets[number] - start
            yield number, max(begins_at, 0), min(begins_at + self.sizes[number], stop - start)

    def tasks(self, window: int, action: Callable[..., None], *args: Any) -> Iterator[Task]:
        """Yield a task for each window, which calls `action(data, offset, *args)`."""
        for start, stop in pieces(0, self.size, window):
            steps = len(self._extents_between(start, stop))
            yield Task(self.file, start, stop, action, (start, *args), steps)

    def fill(self, data: memoryview, offset: int, fill: Fill, hash_now: bool) -> None:
        """Fill the window at an offset with its sources' bytes, and with zeros between them."""
        parts = []
        for number, start, stop in self._ranges(offset, offset + len(data)):
            first = offset + start - self.offsets[number]
            parts.append(Part(self.sources[number], first, start, stop))
            padding = -stop % self.alignment
            if padding and stop < len(data):
                data[stop : stop + padding] = _ZEROS[:padding]  # A reused file has old bytes here.
        fill(data, parts)
        if hash_now:
            self.hash(data, offset)

    def hash(self, data: memoryview, offset: int) -> None:
        """Take the checksums of the bytes at an offset, and show the bytes to the watcher."""
        # The bytes may be those of a staging slot, which holds several windows.
        for window_start, window_stop in pieces(offset, len(data), WINDOW):
            window = data[window_start - offset : window_stop - offset]
            ranges = self._ranges(window_start, window_stop)
            self.checksums[window_start] = [
                checksum(window[start:stop]) for _, start, stop in ranges
            ]
            if self.watcher:
                self.watcher(window, window_start)

    def record(self) -> File:
        """Return what the manifest says of the file, once all of it has been hashed."""
        checksums = chain.from_iterable(self.checksums[start] for start in sorted(self.checksums))
        extents = []
        for offset, size in zip(self.offsets, self.sizes):
            window_count = (offset + size - 1) // WINDOW - offset // WINDOW + 1
            extents.append(Extent(offset, size, tuple(islice(checksums, window_count))))
        return File(os.path.basename(self.file.path), self.size, tuple(extents))


class Writer:
    """The open data files of one rank in a draft. As a context manager, it closes them.

    `add` creates a file, and `write` copies live bytes into it. `finish` needs nothing live, so
    it may run later and on another thread.
    """

    def __init__(self, draft: Path, io: str, syncs: bool = True, direct: bool = False) -> None:
        """Without `syncs`, it is left to the caller to make the files durable.

        `direct` says that the caller waits for the disk anyway, so no cache need be between.
        """
        self.draft = draft
        self.io = io
        self._syncs = syncs
        self._direct = direct and io == "auto"
        self._files: dict[str, _NewFile] = {}
        self._open_fds = ExitStack()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._open_fds.__exit__(*exception)

    def close(self) -> None:
        """Close all files. A second call does nothing."""
        self._open_fds.close()

    def add(
        self, name: str, sources: list[Any], sizes: list[int], alignment: int = ALIGNMENT
    ) -> list[int]:
        """Create a file with an extent for each source, and return their offsets."""
        offsets = []
        end = 0
        for size in sizes:
            padding = -end % alignment
            offsets.append(end + padding)
            end += padding + size
        path = self.draft / name
        try:
            file = self._create(path, end)
        except OSError as error:
            error.filename = error.filename or str(path)
            raise
        self._files[name] = _NewFile(file, end, offsets, sizes, sources, alignment)
        return offsets

    def _create(self, path: Path, size: int) -> DataFile:
        """Take a file from the spare or make a new one, and choose how it will be written."""
        fd = spare.take(path)
        is_reused = fd is not None
        if fd is None:
            fd = self._retry_if_full(fs.open_file, path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        self._open_fds.callback(fs.close, fd)
        if is_reused:
            fs.resize(fd, size)
        # Only a file that has its blocks is mapped: a mapping cannot report a full disk.
        may_reserve = fs.writes_in_place(fd) or self.io == "mmap"
        is_reserved = may_reserve and self._retry_if_full(fs.reserve, fd, size)
        direct_fd = None
        if self._direct and is_reserved and not is_reused:
            direct_fd = self._open_direct(path, fd, size)
        return DataFile(path, fd, is_reserved and self.io != "plain", is_reused, direct_fd)

    def _open_direct(self, path: Path, fd: int, size: int) -> int | None:
        """Open a large new file on a disk for direct writes. Return None for any other.

        Most of what a new file costs is fresh pages of the cache, which a direct write skips.
        """
        if size < _WORTH_DIRECT_WRITES or fs.is_in_memory(fd):
            return None
        direct_fd = fs.open_direct(path)
        if direct_fd is not None:
            self._open_fds.callback(fs.close, direct_fd)
        return direct_fd

    def _retry_if_full(self, call: Callable[..., T], *args: Any) -> T:
        return room.retry_if_disk_full(self.draft.parent, partial(call, *args))

    def watch(self, name: str, watcher: Watcher) -> None:
        """Have each window of a file shown to `watcher` when it is hashed."""
        self._files[name].watcher = watcher

    def sources(self) -> Iterator[Any]:
        """Return the sources that the next `write` will copy."""
        return chain.from_iterable(file.sources for file in self._files.values())

    def write(
        self,
        fill: Fill,
        hash_now: bool,
        progress: Progress | None,
        threads: int = windows.THREADS,
        staging: Staging | None = None,
    ) -> None:
        """Fill the files added so far. Without `hash_now`, checksums and writeback come later."""
        unwritten = [file for file in self._files.values() if file.sources]
        window = staging.size if staging else WINDOW
        tasks: list[Task] = []
        for file in unwritten:
            tasks += file.tasks(window, file.fill, fill, hash_now)
        try:
            windows.run(
                tasks,
                window,
                write=True,
                writeback=hash_now and self._syncs,
                progress=progress,
                threads=threads,
                staging=staging,
            )
        finally:
            for file in unwritten:
                file.sources = []

    def read_back(self, name: str) -> DataFile:
        """Open any file of the draft for reading, such as one that was linked into it."""
        path = self.draft / name
        fd = fs.open_file(path)
        self._open_fds.callback(fs.close, fd)
        return DataFile(path, fd, mapped=self.io != "plain" and fs.is_local(fd))

    def finish(self) -> list[File]:
        """Hash what has not been hashed, sync and close the files, and return their records."""
        tasks: list[Task] = []
        for file in self._files.values():
            if not file.checksums:
                tasks += file.tasks(WINDOW, file.hash)
        windows.run(tasks, WINDOW, writeback=True)
        if self._syncs:
            for new_file in self._files.values():
                fs.sync_file(new_file.file.fd)
        self.close()
        return [file.record() for file in self._files.values()]
