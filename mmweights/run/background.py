"""The background work that this process has going in each directory, and its end at exit."""

from __future__ import annotations

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path

from mmweights.group import Group
from mmweights.mirror.remote import Mirror
from mmweights.run.failures import Failures
from mmweights.run.jobs import Job, start_thread
from mmweights.run.uploads import UploadQueue
from mmweights.store import room
from mmweights.store.checkpoint import STEP_NAME
from mmweights.store.url import Location

_by_process: dict[int, dict[Path, Background]] = {}  # A forked child owns nothing of its parent's.


class Background:
    """One directory's jobs, its uploads, and the failures of both."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.failures = Failures()
        self._jobs: list[Job] = []
        self._changing_jobs = threading.RLock()
        self._queues: dict[tuple[Location, Group], UploadQueue] = {}

    @staticmethod
    def at(directory: Path) -> Background:
        real_path = Path(os.path.realpath(directory))
        return _of_this_process().setdefault(real_path, Background(real_path))

    def submit(self, target: Path, work: Callable[[], None]) -> Job:
        job = Job(target, self.failures)
        start_thread("mmweights-save", partial(job.run, work))
        with self._changing_jobs:
            self._jobs = [*self.running_jobs(), job]
        return job

    def running_jobs(self) -> list[Job]:
        return [job for job in self._jobs if not job.is_done()]

    def join_jobs(self) -> None:
        for job in self.running_jobs():
            job.join()

    def join_uploads(self) -> None:
        for queue in list(self._queues.values()):
            queue.join()

    def queue(self, mirror: Location, group: Group) -> UploadQueue:
        """Return the uploads that a group of ranks makes to a mirror."""
        new = UploadQueue(self.directory, Mirror.at(mirror), group, self.failures, self.is_sending)
        return self._queues.setdefault((mirror, group), new)

    def is_sending(self, checkpoint: Path) -> bool:
        return any(queue.is_sending(checkpoint) for queue in list(self._queues.values()))


def _of_this_process() -> dict[Path, Background]:
    if os.getpid() not in _by_process:
        # Unlike atexit, this also runs in processes that multiprocessing started.
        Finalize(None, _finish_at_exit, exitpriority=-1000)
    return _by_process.setdefault(os.getpid(), {})


@contextmanager
def first_step(group: Group, name: str) -> Iterator[None]:
    """Take the first step of a call.

    Several ranks first wait for the saves to every run, as those talk over the same connection.
    """
    with group.step(name):
        if group.size > 1:
            for background in list(_of_this_process().values()):
                background.join_jobs()
        yield


def join_jobs_around(path: Path) -> None:
    """Wait for the jobs in a directory, and in any directory that it is in."""
    real_path = Path(os.path.realpath(path))
    for directory in (real_path, *real_path.parents):
        if background := _of_this_process().get(directory):
            background.join_jobs()


def failures_at(path: Path) -> Failures:
    """Return the failures of the run at a path, or of the run that it is a step of."""
    real_path = Path(os.path.realpath(path))
    known = _of_this_process()
    background = known.get(real_path)
    if not background and STEP_NAME.fullmatch(real_path.name):
        background = known.get(real_path.parent)
    return background.failures if background else Failures()


def _finish_at_exit() -> None:
    has_failed = False
    for background in list(_of_this_process().values()):
        background.join_jobs()  # First, since each may add an upload.
        background.join_uploads()
        for error in background.failures.unreported():
            has_failed = True
            where = background.directory
            print(f"mmweights: the background save to {where} failed:", file=sys.stderr)
            traceback.print_exception(error)
    room.give_back_spares()
    if has_failed:
        # The only way left to keep a job that lost its last checkpoint from reporting success.
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
