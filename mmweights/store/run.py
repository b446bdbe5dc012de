"""What this process has going in one run: a save in flight, locks, a spare, checks done."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Protocol, TypeVar

from mmweights.store import fs, spare
from mmweights.store.listing import History
from mmweights.store.retention import Rule, Verified

T = TypeVar("T")
_MOST_SPARES = 4
_runs: dict[int, dict[Path, Run]] = {}  # By process: a forked child owns nothing of its parent's.


class Sender(Protocol):
    def holds(self, checkpoint: Path) -> bool:
        """Whether it is being copied to a mirror, and so is to be retired only afterwards."""

    def wait(self) -> None: ...


class Run:
    def __init__(self, directory: Path) -> None:
        self.directory, self.verified = directory, Verified()
        self.history = History()
        self.rule: Rule | None = None  # That of the latest commit.
        self.jobs: list[Job] = []  # Each until somebody has heard how it ended.
        self.uploads: dict[object, Sender] = {}
        self.warned: set[str] = set()  # Of housekeeping that failed, and is being tried again.
        self.writers = weakref.WeakValueDictionary[tuple[int, str], object]()  # By thread and lock.
        self._last_save = 0.0  # When, for as long as the spare is this process's to remove.

    @staticmethod
    def at(path: Path) -> Run:
        real = Path(os.path.realpath(path))
        return _own().setdefault(real, Run(real))

    def do(self, work: Callable[[], None], now: bool) -> Job | None:
        if not now:
            return Job(self, work)
        work()
        return None

    def unfinished(self) -> Iterator[Job | Sender]:
        """The saves first, since each may add an upload."""
        yield from self.jobs.copy()
        yield from self.uploads.copy().values()

    def claim_spare(self) -> None:
        """Take charge of the spare. Runs that were not saved to since our last save lose theirs."""
        others = [run for run in _own().copy().values() if run._last_save and run is not self]
        for place, run in enumerate(sorted(others, key=lambda run: -run._last_save), 1):
            if run._last_save < self._last_save or place >= _MOST_SPARES:
                run.give_back_spare()
        self._last_save = time.perf_counter()

    def give_back_spare(self) -> None:
        if self._last_save:
            self._last_save = 0.0
            with suppress(OSError):  # The next save to this run tries again.
                spare.remove(self.directory / spare.NAME)


class Job:
    """The part of a save that runs in the background."""

    def __init__(self, run: Run, work: Callable[[], None]) -> None:
        self._run, self._pid, self.done = run, os.getpid(), threading.Event()
        self._error: BaseException | None = None
        try:
            threading.Thread(target=self._do, args=(work,), name="mmweights-save").start()
        except RuntimeError:  # No more threads, or the interpreter is already exiting.
            self._do(work)
        run.jobs.append(self)

    def _do(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error
        finally:
            self.done.set()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def wait(self) -> None:
        if self._pid != os.getpid():
            return
        self.done.wait()
        with suppress(ValueError):
            self._run.jobs.remove(self)
        if self._error:
            raise self._error


def _own() -> dict[Path, Run]:
    if os.getpid() not in _runs:
        # Unlike atexit, this also runs in processes that multiprocessing started.
        Finalize(None, _at_exit, exitpriority=-1000)
    return _runs.setdefault(os.getpid(), {})


def wait_for_saves(path: Path | None) -> None:
    """Wait for the save in flight at a path (None: anywhere), and raise any unheard failure."""
    real = path and Path(os.path.realpath(path))
    for run in _own().copy().values():
        is_there = not real or real.is_relative_to(run.directory)
        for job in run.jobs.copy():
            if is_there or job.done.is_set():
                job.wait()


def give_back_spares() -> None:
    for run in _own().copy().values():
        run.give_back_spare()


def retry_if_disk_full(directory: Path, call: Callable[[], T]) -> T:
    """If the disk is full, give back the spares and call again. Not for a sync."""
    try:
        return call()
    except OSError as error:
        if error.errno not in fs.FULL:
            raise
    give_back_spares()
    with suppress(OSError):
        spare.remove(directory / spare.NAME)
    return call()


def _at_exit() -> None:
    failed = False
    for run in _own().copy().values():
        for job in run.unfinished():
            try:
                job.wait()
            except Exception:
                failed = True
                print(f"mmweights: the background save to {run.directory} failed:", file=sys.stderr)
                traceback.print_exc()
    give_back_spares()
    if failed:
        # The only way left to keep a job that lost its last checkpoint from reporting success.
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
