"""Write the data files of a draft."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from mmweights.format.manifest import checksum
from mmweights.format.records import ALIGNMENT, WINDOW, Extent, File, pieces
from mmweights.store import fs, run, spare, windows
from mmweights.store.windows import DataFile, Progress, Staging, Task

_ZEROS = bytes(ALIGNMENT)
_WORTH_DIRECT_WRITES = 8 * WINDOW


class Part(NamedTuple):
    """`start` to `stop` of a window is to get the bytes of `source` from `first` on."""

    source: Any
    first: int
    start: int
    stop: int


Fill = Callable[[memoryview, list[Part]], None]
Watcher = Callable[[memoryview, int], None]  # Takes bytes of a file, and their offset.


@dataclass
class _NewFile:
    file: DataFile
    size: int
    offsets: list[int]
    sizes: list[int]
    sources: list[Any]  # Until they have been written.
    alignment: int
    checksums: dict[int, list[int]] = field(default_factory=dict)  # By the offset of a window.
    watcher: Watcher | None = None

    def ranges(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each extent in a window, by its position, and the range of the window that it fills."""
        for n in range(bisect_right(self.offsets, start) - 1, bisect_left(self.offsets, stop)):
            at = self.offsets[n] - start
            yield n, max(at, 0), min(at + self.sizes[n], stop - start)

    def tasks(self, window: int, action: Callable[..., None], *args: Any) -> Iterator[Task]:
        for start, stop in pieces(0, self.size, window):
            steps = bisect_left(self.offsets, stop) - bisect_right(self.offsets, start) + 1
            yield Task(self.file, start, stop, action, (start, *args), steps)

    def hash(self, data: memoryview, start: int) -> None:
        for first, last in pieces(start, len(data), WINDOW):
            window = data[first - start : last - start]
            self.checksums[first] = [checksum(window[a:b]) for _, a, b in self.ranges(first, last)]
            if self.watcher:
                self.watcher(window, first)

    def fill(self, data: memoryview, start: int, fill: Fill, hash_now: bool) -> None:
        parts = []
        for n, first, last in self.ranges(start, start + len(data)):
            parts.append(Part(self.sources[n], start + first - self.offsets[n], first, last))
            if last < len(data) and (gap := -last % self.alignment):
                data[last : last + gap] = _ZEROS[:gap]  # A reused file has old bytes here.
        fill(data, parts)
        if hash_now:
            self.hash(data, start)

    def record(self) -> File:
        sums = chain.from_iterable(self.checksums[start] for start in sorted(self.checksums))
        extents = tuple(
            Extent(at, n, tuple(islice(sums, (at + n - 1) // WINDOW - at // WINDOW + 1)))
            for at, n in zip(self.offsets, self.sizes)
        )
        return File(os.path.basename(self.file.path), self.size, extents)


class Writer(ExitStack):
    """Copies live bytes in `write`; needs nothing live in `finish`, which may run later."""

    def __init__(self, draft: Path, io: str, syncs: bool = True, direct: bool = False) -> None:
        """`direct` says that the caller waits for the disk anyway, so no cache need be between."""
        super().__init__()
        self.draft, self.io, self._syncs = draft, io, syncs
        self._direct = direct and io == "auto"
        self._files: dict[str, _NewFile] = {}

    def add(
        self, name: str, sources: list[Any], sizes: list[int], alignment: int = ALIGNMENT
    ) -> list[int]:
        """Create a file with an extent for each source, and return their offsets."""
        offsets, end = [], 0
        for size in sizes:
            offsets.append(end + -end % alignment)
            end = offsets[-1] + size
        file = self._create(self.draft / name, end)
        self._files[name] = _NewFile(file, end, offsets, sizes, sources, alignment)
        return offsets

    def watch(self, name: str, watcher: Watcher) -> None:
        """Have each window of a file shown to `watcher` when it is hashed."""
        self._files[name].watcher = watcher

    def _create(self, path: Path, size: int) -> DataFile:
        try:
            fd = spare.take(path)
            reused = fd is not None
            if fd is None:
                fd = self._with_room(fs.open_file, path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
            self.callback(fs.close, fd)
            if reused:
                fs.resize(fd, size)
            in_place = fs.writes_in_place(fd)
            reserved = (in_place or self.io == "mmap") and self._with_room(fs.reserve, fd, size)
            # Most of what a new file costs is fresh pages of the cache, which a direct write skips.
            is_large = reserved and size >= _WORTH_DIRECT_WRITES and not fs.is_in_memory(fd)
            direct_fd = fs.open_direct(path) if self._direct and is_large and not reused else None
        except OSError as error:
            error.filename = error.filename or str(path)
            raise
        if direct_fd is not None:
            self.callback(fs.close, direct_fd)
        return DataFile(path, fd, reserved and self.io != "plain", reused, direct_fd)

    def _with_room(self, call: Callable[..., run.T], *args: Any) -> run.T:
        return run.retry_if_disk_full(self.draft.parent, partial(call, *args))

    def sources(self) -> Iterator[Any]:
        """What the next `write` will copy."""
        return (source for new in self._files.values() for source in new.sources)

    def write(
        self,
        fill: Fill,
        hash_now: bool,
        progress: Progress | None,
        threads: int = windows.THREADS,
        staging: Staging | None = None,
    ) -> None:
        """Fill the files added so far. Without `hash_now`, checksums and writeback come later."""
        files = [new for new in self._files.values() if new.sources]
        window = staging.size if staging else WINDOW
        try:
            windows.run(
                (task for new in files for task in new.tasks(window, new.fill, fill, hash_now)),
                window,
                write=True,
                writeback=hash_now and self._syncs,
                progress=progress,
                threads=threads,
                staging=staging,
            )
        finally:
            for new in files:
                new.sources = []

    def read_back(self, name: str) -> DataFile:
        """Open any file of the draft, such as one that was linked into it."""
        fd = fs.open_file(self.draft / name)
        self.callback(fs.close, fd)
        return DataFile(self.draft / name, fd, self.io != "plain" and fs.is_local(fd))

    def finish(self) -> list[File]:
        """Make the files durable, close them and return their records."""
        files = [new for new in self._files.values() if not new.checksums]
        tasks = (task for new in files for task in new.tasks(WINDOW, new.hash))
        windows.run(tasks, WINDOW, writeback=True)
        if self._syncs:
            for new in self._files.values():
                fs.sync_file(new.file.fd)
        self.close()
        return [new.record() for new in self._files.values()]
