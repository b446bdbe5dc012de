"""The checkpoints that are waiting to go to a mirror, and the thread that sends them.

With several ranks, each has such a thread. The threads go in step, and the first rank chooses what
all of them send.
"""

from __future__ import annotations

import os
import threading
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import MirrorError
from mmweights.group import Group
from mmweights.mirror.remote import Mirror
from mmweights.mirror.upload import Upload, Uploader
from mmweights.run.failures import Failures
from mmweights.run.jobs import start_thread
from mmweights.store import fs, removal


class _Offer(NamedTuple):
    """What one rank says before each upload."""

    last_added: int
    is_awaited: bool


class _Choice(NamedTuple):
    number: int  # Of the upload to send.
    last_on_all_ranks: int  # The highest number that every rank has added.
    gone: list[int]  # Those that were retired or replaced while they waited.


class UploadQueue:
    """Sends a run's checkpoints one at a time, the newest first.

    Uploads are numbered in the order of their saves, which is the same on all ranks. One that fails
    stays in the queue, and is tried again after the next save.
    """

    def __init__(
        self, run: Path, mirror: Mirror, group: Group, failures: Failures, is_in_use: removal.InUse
    ) -> None:
        self._run = run
        self._group = group
        self._uploader = Uploader(mirror, group)
        self._failures = failures
        self._is_in_use = is_in_use
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._pending: dict[int, Upload] = {}
        self._last_added = 0
        self._failed_up_to = 0  # Nothing is tried again until there is a higher number.
        self._problem = ""  # Why those are pending. An error would keep its callers' frames alive.
        self._sending: Upload | None = None
        self._has_delayed_retention = False
        self._is_running = False
        self._is_awaited = False
        self._sent_newest_last = False

    def add(self, upload: Upload) -> int:
        """Queue an upload, and return its number."""
        with self._changed:
            self._last_added += 1
            number = self._last_added
            self._pending[number] = upload
            was_running = self._is_running
            self._is_running = True
        if not was_running:
            start_thread("mmweights-mirror", self._work)
        return number

    def is_sending(self, checkpoint: Path) -> bool:
        """Return whether retention has to spare a checkpoint. If so, it runs again afterwards."""
        with self._changed:
            if self._sending is None or self._sending.path.name != checkpoint.name:
                return False
            self._has_delayed_retention = True
            return True

    def join(self) -> None:
        """Wait until everything has been sent, or has failed."""
        if os.getpid() != self._pid:  # A forked child has no such thread.
            return
        with self._changed:
            self._is_awaited = self._is_running
            self._changed.wait_for(lambda: not self._is_running)

    def wait_for(self, number: int) -> None:
        """Wait, and raise unless an upload has arrived, or a later one has in its place."""
        self.join()
        is_safe = number not in self._pending and number <= self._uploader.latest_arrived
        if self._problem and not is_safe:
            self._failures.report_first_of(self._failures.of(self))
            raise MirrorError(f"the mirror still lacks this checkpoint: {self._problem}")

    def _work(self) -> None:
        while self._has_work():
            tried_up_to = self._last_added
            try:
                choice = self._group.all_reduce("choose an upload", self._offer, self._choose)
                tried_up_to = choice.last_on_all_ranks
                self._send(choice)
            except BaseException as error:
                self._failed_up_to = tried_up_to
                self._set_error(error)

    def _has_work(self) -> bool:
        """Return whether there is something to try. If not, count the thread as ended."""
        with self._changed:
            if max(self._pending, default=0) > self._failed_up_to:
                return True
            self._is_running = False
            self._is_awaited = False
            self._changed.notify_all()
            return False

    def _set_error(self, error: BaseException | None) -> None:
        """Replace the last failure, which a later try has made good or has met again."""
        for earlier in self._failures.of(self):
            self._failures.forget(earlier)
        self._problem = ""
        if error is not None:
            self._problem = str(error) or type(error).__name__
            self._failures.add(error, self)

    def _offer(self) -> _Offer:
        return _Offer(self._last_added, self._is_awaited)

    def _choose(self, offers: list[_Offer]) -> _Choice:
        """Choose the next upload.

        Alternate between the newest checkpoint and older ones that retention still keeps, such as
        the best, so that a slow mirror gets both. If somebody is waiting, the newest goes first.
        """
        last_on_all_ranks = min(offer.last_added for offer in offers)
        ready = {n: upload for n, upload in self._pending.copy().items() if n <= last_on_all_ranks}
        number = max(ready)
        gone = self._gone(ready)
        if self._sent_newest_last and not any(offer.is_awaited for offer in offers):
            keep = ready[number].policy.count
            lasting = [n for n in ready if keep and n <= last_on_all_ranks - keep and n not in gone]
            number = max(lasting, default=number)
        self._sent_newest_last = number == last_on_all_ranks
        return _Choice(number, last_on_all_ranks, sorted(gone - {number}))

    def _gone(self, uploads: dict[int, Upload]) -> set[int]:
        """Return the uploads whose checkpoints have been retired, or replaced by a later upload."""
        on_disk = set(fs.list_directory(self._run))
        last_by_name = {upload.path.name: number for number, upload in uploads.items()}
        return uploads.keys() - {n for name, n in last_by_name.items() if name in on_disk}

    def _send(self, choice: _Choice) -> None:
        upload = self._pending[choice.number]
        with self._changed:
            for number in choice.gone:
                del self._pending[number]
            self._sending = upload
        try:
            self._uploader.send(choice.number, upload)
        finally:
            self._release_checkpoint()
        with self._changed:
            del self._pending[choice.number]
            self._failed_up_to = 0
            if not self._pending:
                self._set_error(None)

    def _release_checkpoint(self) -> None:
        """Let retention have the checkpoint that was being sent."""
        with self._changed:
            self._sending = None
            was_delayed = self._has_delayed_retention
            self._has_delayed_retention = False
        if was_delayed:
            removal.retry_last_retention(self._run, self._is_in_use)


class Ticket:
    """One save's place in a queue. It is made at the call, and used once the save is durable."""

    def __init__(self, queue: UploadQueue) -> None:
        self._queue = queue
        self._number = 0

    def upload(self, upload: Upload) -> None:
        self._number = self._queue.add(upload)

    def wait(self) -> None:
        """Wait for the mirror, and raise for as long as it lacks the checkpoint."""
        self._queue.wait_for(self._number)
