"""Saves that finish in the background: one at a time for a run, and never failing unheard."""

from __future__ import annotations

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.util import Finalize
from pathlib import Path

from mmweights.store import spare

_jobs: dict[tuple[int, str], Job] = {}  # By process, since threads do not survive a fork.
_exit_hooks: set[int] = set()


def _key(run: Path) -> tuple[int, str]:
    return os.getpid(), os.path.realpath(run)


class Job:
    def __init__(self, run: Path, work: Callable[[], None]) -> None:
        self._key = _key(run)
        self._done = threading.Event()
        self._error: BaseException | None = None
        try:
            threading.Thread(target=self._run, args=(work,), name="mmweights-save").start()
        except RuntimeError:  # No more threads, or the interpreter is already exiting.
            self._run(work)
        _jobs[self._key] = self

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()

    def wait(self) -> None:
        if self._key[0] != os.getpid():
            return
        self._done.wait()
        if _jobs.get(self._key) is self:
            _jobs.pop(self._key, None)
        if self._error:
            raise self._error


def settle(path: Path | None) -> None:
    """Wait for the save in flight at a path (None: anywhere), and raise any unreported failure."""
    pid, real = _key(path or Path())
    for (owner, run), job in list(_jobs.items()):
        related = path is None or Path(real).is_relative_to(run)
        if owner == pid and (related or job._done.is_set()):
            job.wait()


def finish_at_exit() -> None:
    if os.getpid() not in _exit_hooks:
        _exit_hooks.add(os.getpid())
        # Unlike atexit, this also runs in processes that multiprocessing started.
        Finalize(None, _at_exit, exitpriority=-1000)


def _at_exit() -> None:
    failed = False
    for (owner, run), job in list(_jobs.items()):
        try:
            if owner == os.getpid():
                job.wait()
        except Exception:
            failed = True
            print(f"mmweights: the background save to {run} failed:", file=sys.stderr)
            traceback.print_exc()
    spare.give_back()
    if failed:
        # The only way left to keep a job that lost its last checkpoint from reporting success.
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
