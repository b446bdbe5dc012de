"""The background work that this process has going in each directory, and its end at exit."""

from __future__ import annotations

import logging
import os
import sys
import traceback
import weakref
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
from mmweights.store.url import Location

_by_process: dict[int, dict[Path, Background]] = {}  # A forked child owns nothing of its parent's.


class Background:
    """One directory's jobs, its uploads, and the failures of both."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.failures = Failures()
        # Weakly, since a failed job's error holds on to the frames of whoever it was raised to.
        self._jobs: list[weakref.ref[Job]] = []
        self._queues: dict[tuple[Location, Group], UploadQueue] = {}

    @staticmethod
    def at(directory: Path) -> Background:
        real_path = Path(os.path.realpath(directory))
        return _of_this_process().setdefault(real_path, Background(real_path))

    def submit(self, name: str, work: Callable[[], None]) -> Job:
        job = Job(self.directory / name, self.failures)
        try:
            self._jobs.append(weakref.ref(job, self._jobs.remove))
            start_thread("mmweights-save", partial(job.run, work))
        except BaseException:  # Ctrl-C, which leaves it open whether there is a thread.
            job.cancel()
            raise
        return job

    def running_jobs(self) -> list[Job]:
        jobs = [reference() for reference in self._jobs.copy()]
        return [job for job in jobs if job and not job.is_done()]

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
def opening_step(group: Group, name: str) -> Iterator[None]:
    """Take the first step of a call.

    Several ranks first wait for the saves to every run, as those talk over the same connection.
    """
    with group.step(name):
        if group.size > 1:
            for background in list(_of_this_process().values()):
                background.join_jobs()
        yield


def around(path: Path) -> list[Background]:
    """Return the work in a directory, and in each directory that it is in."""
    real_path = Path(os.path.realpath(path))
    known = _of_this_process()
    return [known[directory] for directory in (real_path, *real_path.parents) if directory in known]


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
