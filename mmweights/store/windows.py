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
from typing import Any, NamedTuple, TypeVar

from mmweights.errors import DamageError
from mmweights.format.records import WINDOW
from mmweights.store import fs, memory
from mmweights.store.url import Location

# Each thread may hold a window of the file and a window of staging: 6 x 2 x 4 MiB in all.
# At least three, so that the disk has work while others compute.
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
THREADS = min(6, (_CORES or 1) + 2)

_LEAST_BYTES_PER_STEP = 8192  # For threads to be of use.

Progress = Callable[[int, int], object]  # Takes the bytes done, and the bytes in all.
Job = TypeVar("Job")


@dataclass(frozen=True, eq=False)
class DataFile:
    """An open file of tensors' bytes, and how it is to be read or written."""

    path: Location
    fd: int
    mapped: bool  # Whether to try mapping its windows before plain reads and writes.
    reused: bool = False  # It came from the spare, and holds old bytes.
    direct_fd: int | None = None  # For writes that bypass the page cache.


class Task(NamedTuple):
    """A call of `action(data, *args)` on a range of a file, which is at most a window long."""

    file: DataFile
    start: int
    stop: int
    action: Callable[..., object]
    args: tuple[Any, ...] = ()
    steps: int = 1  # How many pieces the action works through.


class Staging(NamedTuple):
    """Memory that tasks work on in place of the file's own, such as memory that a GPU can reach."""

    size: int
    borrow: Callable[[int], AbstractContextManager[memoryview]]  # Takes at most `size`.


class _Batch(NamedTuple):
    """Tasks that one thread runs together, and the range of their file that they span."""

    file: DataFile
    start: int
    size: int
    tasks: list[Task]

    @classmethod
    def of(cls, tasks: list[Task]) -> "_Batch":
        start = min(task.start for task in tasks)
        stop = max(task.stop for task in tasks)
        return cls(tasks[0].file, start, stop - start, tasks)

    def run_on(self, data: memoryview) -> None:
        """Run each task on its part of `data`, which stands for the batch's range."""
        base = self.start
        for _, start, stop, action, args, _ in self.tasks:
            action(data[start - base : stop - base], *args)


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
    """Run tasks in batches, one batch for each window.

    With `write`, the tasks must fill their windows, which then go to the files. With `writeback`,
    the disk is set to work on each window as soon as it is done.
    """
    groups = _group_to_fit(tasks, staging.size) if staging else _group_by_window(tasks, window)
    batches = [_Batch.of(group) for group in groups]
    total = sum(batch.size for batch in batches)
    counter = _ByteCounter(total, progress)
    buffers = _ThreadBuffers()

    def run_batch(batch: _Batch) -> None:
        try:
            if staging:
                with staging.borrow(batch.size) as buffer:
                    _run_in_buffer(batch, buffer, write, may_map=True)
            else:
                _run_in_file(batch, write, buffers)
        except OSError as error:
            error.filename = error.filename or str(batch.file.path)
            raise
        if writeback:
            fs.start_writeback(batch.file.fd, batch.start, batch.size)
        counter.add(batch.size)

    steps = sum(task.steps for group in groups for task in group)
    in_parallel(run_batch, batches, threads if threads_for(total, steps) > 1 else 1)


def _group_by_window(tasks: Iterable[Task], window: int) -> list[list[Task]]:
    """Group the tasks that start in the same window of the same file."""
    groups: dict[tuple[DataFile, int], list[Task]] = defaultdict(list)
    for task in tasks:
        groups[task.file, task.start // window].append(task)
    return list(groups.values())


def _group_to_fit(tasks: Iterable[Task], size: int) -> list[list[Task]]:
    """Group neighbouring tasks so that no group spans more than `size` bytes of its file."""
    groups: list[list[Task]] = []
    for task in sorted(tasks, key=lambda task: (task.file.fd, task.start)):
        first = groups[-1][0] if groups else None
        if first and first.file is task.file and task.stop - first.start <= size:
            groups[-1].append(task)
        else:
            groups.append([task])
    return groups


class _ByteCounter:
    """The bytes that several threads have done, which it reports one thread at a time."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total = total
        self._progress = progress
        self._done = 0
        self._lock = threading.Lock()

    def add(self, size: int) -> None:
        if self._progress:
            with self._lock:
                self._done += size
                self._progress(self._done, self._total)


class _ThreadBuffers(threading.local):
    """A buffer for each thread, which is made when it is first needed and then reused."""

    _buffer = memoryview(b"")

    def get(self, size: int) -> memoryview:
        if len(self._buffer) < size:
            self._buffer = memory.new_buffer(size)
        return self._buffer[:size]


def _run_in_file(batch: _Batch, write: bool, buffers: _ThreadBuffers) -> None:
    """Run a batch on a mapping of its range, or failing that on this thread's buffer."""
    if mapping := _map(batch, write):
        batch.run_on(mapping.bytes())
        mapping.release()  # Not left to its finalizer, where a Ctrl-C would be dropped.
    else:
        _run_in_buffer(batch, buffers.get(batch.size), write, may_map=False)


def _run_in_buffer(batch: _Batch, buffer: memoryview, write: bool, may_map: bool) -> None:
    """Run a batch on a buffer, which is read from the file before or written to it afterwards."""
    if write:
        batch.run_on(buffer)
        _write_buffer(batch, buffer, may_map)
        return
    if fs.read(batch.file.fd, buffer, batch.start) < len(buffer):
        raise DamageError(f"{batch.file.path} was cut short while it was being read")
    batch.run_on(buffer)


def _write_buffer(batch: _Batch, buffer: memoryview, may_map: bool) -> None:
    """Write a batch's bytes in the first way that works: mapped, direct or plain."""
    mapping = _map(batch, write=True) if may_map else None
    if mapping:
        memory.copy(mapping.bytes(), buffer)
        mapping.release()
        return
    file = batch.file
    if file.direct_fd is not None and fs.write_direct(file.direct_fd, buffer, batch.start):
        return
    fs.write(file.fd, buffer, batch.start)


def _map(batch: _Batch, write: bool) -> memory.Mapping | None:
    """Map a batch's range, or return None if it is to be read or written in another way."""
    file = batch.file
    if not file.mapped or file.direct_fd is not None:
        return None
    # A mapping would read a reused file's old bytes back from the disk. A plain write does not.
    only_cached = write and file.reused
    return memory.map_window(file.fd, batch.start, batch.size, write, only_cached)


def counted(sizes: list[int], progress: Progress | None) -> Iterator[None]:
    """Yield once for each size, after reporting its bytes. Zip this with the items of a loop."""
    total = sum(sizes)
    for done in accumulate(sizes):
        if progress:
            progress(done, total)
        yield


def threads_for(size: int, steps: int) -> int:
    """Return how many threads suit work on `size` bytes in this many steps.

    Tiny steps are bound by the interpreter, where threads only fight over the GIL.
    """
    return THREADS if size >= WINDOW and size > _LEAST_BYTES_PER_STEP * steps else 1


def in_parallel(work: Callable[[Job], None], jobs: list[Job], threads: int) -> None:
    """Do all jobs on this thread and some new ones, or stop at the first error and raise it.

    No thread outlives the call. This is not an Executor: those refuse work once the interpreter
    begins to exit, which is when a background save has to finish, and a lasting one would be dead
    in a forked child.
    """
    remaining = iter(jobs)
    errors: list[BaseException] = []

    def do_jobs() -> None:
        try:
            for job in remaining:
                if errors:
                    break
                work(job)
        except BaseException as error:
            errors.append(error)

    def do_jobs_holding(busy: threading.Lock) -> None:
        with busy:
            do_jobs()

    busy_locks = [threading.Lock() for _ in range(min(threads, len(jobs)) - 1)]
    try:
        for busy in busy_locks:
            with suppress(RuntimeError):  # No more threads to be had: do with fewer.
                threading.Thread(target=do_jobs_holding, args=(busy,), name="mmweights").start()
        do_jobs()
    except BaseException as error:
        errors.append(error)
    _wait_until_free(busy_locks, errors)
    if errors:
        raise errors[0]


def _wait_until_free(locks: list[threading.Lock], errors: list[BaseException]) -> None:
    """Wait for each lock in turn. Add any interruption to `errors`, and go on waiting.

    Ctrl-C must not let the caller close files, or go on training, under a running thread.
    """
    while locks:
        try:
            with locks[-1]:
                locks.pop()
        except BaseException as error:
            errors.append(error)
