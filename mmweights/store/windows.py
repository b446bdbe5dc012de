"""Work on data files one window at a time, on a few threads.

A window is mapped, used and unmapped, so resident memory does not grow with the file.
"""

import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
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
    whole: memory.Mapping | None = None  # A lasting mapping, used in place of windows.


class Task(NamedTuple):
    """Something to do with at most a window of bytes: `action(bytes, *args)`."""

    file: DataFile
    start: int
    stop: int
    action: Callable[..., object]
    args: tuple[Any, ...] = ()


def run(
    tasks: Iterable[Task],
    window: int,
    *,
    write: bool = False,
    writeback: bool = False,
    progress: Progress | None = None,
    steps: int = 0,
    threads: int = THREADS,
) -> None:
    """Run tasks, in their order within each window. To write, they must fill their windows.

    `steps` is how many pieces the tasks work through, if that is more than one each.
    """
    batches: dict[tuple[DataFile, int], list[Task]] = defaultdict(list)
    for task in tasks:
        batches[task.file, task.start // window].append(task)
    ranges = [(min(t.start for t in b), max(t.stop for t in b), b) for b in batches.values()]
    total, done, counting = sum(stop - start for start, stop, _ in ranges), 0, threading.Lock()
    scratch = threading.local()

    def work(job: tuple[int, int, list[Task]]) -> None:
        nonlocal done
        start, stop, batch = job
        file = batch[0].file
        try:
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

    steps = steps or sum(map(len, batches.values()))
    in_parallel(work, ranges, min(threads, threads_for(total, steps)))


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
    size = stop - start
    # A mapping would read a reused file's old bytes back from the disk. A plain write does not.
    only_cached = write and file.reused
    windowed = file.mapped and not file.whole
    mapping = memory.map_window(file.fd, start, size, write, only_cached) if windowed else None
    if file.whole:
        data = file.whole.bytes()[start:stop]
    elif mapping:
        data = mapping.bytes()
    else:
        if len(getattr(scratch, "buffer", b"")) < size:
            # Not from malloc, which would keep it after the call.
            scratch.buffer = memoryview(mmap.mmap(-1, size))
        data = scratch.buffer[:size]
        if not write and fs.read(file.fd, data, start) < size:
            raise DamageError(f"{file.path} was cut short while it was being read")
    for _, first, last, action, args in batch:
        action(data[first - start : last - start], *args)
    if mapping:
        mapping.release()  # Not left to its finalizer, where a Ctrl-C would be dropped.
    elif write and not file.whole:
        fs.write(file.fd, data, start)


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
