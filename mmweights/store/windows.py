"""Work on data files one window at a time, on a few threads.

A window is mapped, used and unmapped, so resident memory does not grow with the file.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from mmweights.errors import DamageError
from mmweights.format.records import WINDOW
from mmweights.store import fs, memory
from mmweights.store.url import Location

# Each thread may hold a window of the file and a window of staging: 6 x 2 x 4 MiB in all.
# At least three, so that the disk has work while others compute.
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
THREADS = min(6, (_CORES or 1) + 2)

Progress = Callable[[int, int], object]


@dataclass(frozen=True, eq=False)
class DataFile:
    path: Location
    fd: int
    mapped: bool
    reused: bool = False
    direct_fd: int | None = None  # For writes that go around the page cache.


class Task(NamedTuple):
    """Something to do with at most a window of bytes: `action(bytes, *args)`."""

    file: DataFile
    start: int
    stop: int
    action: Callable[..., object]
    args: tuple[Any, ...] = ()
    steps: int = 1  # How many pieces it works through.


class Staging(NamedTuple):
    """Memory that tasks work on in place of the file's own, such as memory that a GPU can reach."""

    size: int
    lend: Callable[[int], AbstractContextManager[memoryview]]  # Takes at most `size`.


def run(
    tasks: Iterable[Task],
    window: int,
    *,
    write: bool = False,
    writeback: bool = False,
    progress: Progress | None = None,
    threads: int = THREADS,
    staging: Staging | None = None,
) -> None:
    """Run tasks, a window's at a time. To write, they must fill their windows."""
    batches = _to_fit(tasks, staging.size) if staging else _by_window(tasks, window)
    ranges = [(min(t.start for t in b), max(t.stop for t in b), b) for b in batches]
    total, done, counting = sum(stop - start for start, stop, _ in ranges), 0, threading.Lock()
    scratch = threading.local()

    def work(job: tuple[int, int, list[Task]]) -> None:
        nonlocal done
        start, stop, batch = job
        file = batch[0].file
        try:
            if staging:
                with staging.lend(stop - start) as data:
                    _visit_in(data, file, start, batch, write, may_map=file.mapped)
            else:
                _visit(file, start, stop, batch, write, scratch)
        except OSError as error:
            error.filename = error.filename or str(file.path)
            raise
        if writeback:
            fs.start_writeback(file.fd, start, stop - start)
        if progress:
            with counting:
                done += stop - start
                progress(done, total)

    steps = sum(task.steps for batch in batches for task in batch)
    in_parallel(work, ranges, threads if threads_for(total, steps) > 1 else 1)


def _by_window(tasks: Iterable[Task], window: int) -> list[list[Task]]:
    batches: dict[tuple[DataFile, int], list[Task]] = defaultdict(list)
    for task in tasks:
        batches[task.file, task.start // window].append(task)
    return list(batches.values())


def _to_fit(tasks: Iterable[Task], size: int) -> list[list[Task]]:
    """Group neighbouring tasks so that no group spans more than `size` bytes of its file."""
    batches: list[list[Task]] = []
    for task in sorted(tasks, key=lambda task: (task.file.fd, task.start)):
        first = batches[-1][0] if batches else None
        if first and first.file is task.file and task.stop - first.start <= size:
            batches[-1].append(task)
        else:
            batches.append([task])
    return batches


def counted(sizes: list[int], progress: Progress | None) -> Iterator[None]:
    """For work that is done item by item: reports each item's bytes as it is begun."""
    total = sum(sizes)
    for done in accumulate(sizes):
        if progress:
            progress(done, total)
        yield


def threads_for(size: int, steps: int) -> int:
    """Tiny steps are bound by the interpreter, where threads only fight over the GIL."""
    return THREADS if size >= WINDOW and size > 8192 * steps else 1


def _visit(
    file: DataFile, start: int, stop: int, batch: list[Task], write: bool, scratch: Any
) -> None:
    """Run tasks on a mapping of their range, or else on this thread's own buffer."""
    size = stop - start
    if mapping := _map(file, start, size, write):
        _act(mapping.bytes(), start, batch)
        mapping.release()  # Not left to its finalizer, where a Ctrl-C would be dropped.
        return
    if len(getattr(scratch, "buffer", b"")) < size:
        scratch.buffer = memory.new_buffer(size)
    _visit_in(scratch.buffer[:size], file, start, batch, write, may_map=False)


def _visit_in(
    data: memoryview, file: DataFile, start: int, batch: list[Task], write: bool, may_map: bool
) -> None:
    """Run tasks on a buffer, which is read from the file before or written to it afterwards."""
    if not write and fs.read(file.fd, data, start) < len(data):
        raise DamageError(f"{file.path} was cut short while it was being read")
    _act(data, start, batch)
    if not write:
        return
    if may_map and (mapping := _map(file, start, len(data), write)):
        memory.copy(mapping.bytes(), data)
        mapping.release()
    elif file.direct_fd is None or not fs.write_direct(file.direct_fd, data, start):
        fs.write(file.fd, data, start)


def _map(file: DataFile, start: int, size: int, write: bool) -> memory.Mapping | None:
    if not file.mapped or file.direct_fd is not None:
        return None
    # A mapping would read a reused file's old bytes back from the disk. A plain write does not.
    return memory.map_window(file.fd, start, size, write, write and file.reused)


def _act(data: memoryview, start: int, batch: list[Task]) -> None:
    for _, first, last, action, args, _ in batch:
        action(data[first - start : last - start], *args)


def in_parallel(work: Callable[[Any], None], jobs: list[Any], threads: int) -> None:
    """Do all jobs, or stop at the first error. No thread outlives the call.

    Not an Executor: those refuse work once the interpreter begins to exit, which is when a
    background save has to finish, and a lasting one would be dead in a forked child.
    """
    queue, errors = iter(jobs), list[BaseException]()

    def drain() -> None:
        try:
            while not errors and (job := next(queue, None)) is not None:
                work(job)
        except BaseException as error:
            errors.append(error)

    def assist(busy: threading.Lock) -> None:
        with busy:
            drain()

    locks = [threading.Lock() for _ in range(min(threads, len(jobs)) - 1)]
    try:
        for busy in locks:
            with suppress(RuntimeError):  # No more threads to be had: do with fewer.
                threading.Thread(target=assist, args=(busy,), name="mmweights").start()
        drain()
    except BaseException as error:
        errors.append(error)
    # Ctrl-C must not let the caller close files, or go on training, under a running thread.
    while locks:
        try:
            with locks[-1]:
                locks.pop()
        except BaseException as error:
            errors.append(error)
    if errors:
        raise errors[0]


class _CancelledError(Exception):
    """Ends a pass whose result nobody wants."""


class Helper:
    """Runs one pass over some files on a thread, while the caller goes on."""

    def __init__(self, work: Callable[[Progress], None], progress: Progress | None) -> None:
        self._progress, self._is_cancelled = progress, False
        self._error: BaseException | None = None
        self._done = threading.Event()
        try:
            threading.Thread(target=self._run, args=(work,), name="mmweights").start()
        except RuntimeError:  # No more threads to be had.
            self._run(work)

    def _run(self, work: Callable[[Progress], None]) -> None:
        try:
            work(self._report)
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()

    def _report(self, done: int, total: int) -> None:
        if self._is_cancelled:
            raise _CancelledError
        if self._progress:
            self._progress(done, total)

    @property
    def busy(self) -> bool:
        return not self._done.is_set()

    def wait(self) -> None:
        """Wait for the pass, and raise its error."""
        self._done.wait()
        error, self._error = self._error, None
        if error:
            raise error

    def cancel(self) -> None:
        """Stop the pass at its next window, and wait for that."""
        self._is_cancelled = True
        self._done.wait()
        self._error = None
