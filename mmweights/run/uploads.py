"""The thread that brings a mirror into line with its run, and who waits for it.

With several ranks, each has such a thread. The threads go in step, and the first rank chooses what
all of them send.
"""

from __future__ import annotations

import os
import threading
from contextlib import nullcontext
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import MirrorError
from mmweights.group import Group
from mmweights.mirror import upload
from mmweights.mirror.remote import Mirror
from mmweights.mirror.sync import Goal, Progress, Sync
from mmweights.mirror.upload import Plan
from mmweights.run.failures import Failures
from mmweights.run.jobs import start_thread
from mmweights.store import removal


class _Offer(NamedTuple):
    """What one rank says before each upload."""

    last_added: int
    is_awaited: bool


class UploadQueue:
    """Works towards the latest goal until the mirror lacks nothing, or something fails.

    Goals are numbered in the order of their saves, which is the same on all ranks. After a failure,
    the work goes on with the next goal.
    """

    def __init__(
        self, run: Path, mirror: Mirror, group: Group, failures: Failures, is_in_use: removal.InUse
    ) -> None:
        self._run = run
        self._mirror = mirror
        self._group = group
        self._sync = Sync(run, mirror)  # Only the first rank uses it.
        self._failures = failures
        self._is_in_use = is_in_use
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._new_goals: dict[int, Goal] = {}
        self._last_goal: Goal | None = None
        self._last_added = 0
        self._done_up_to = 0  # Well or badly. Nothing is done until there is a higher number.
        self._arrived_up_to = 0
        self._oldest_missing_step = inf
        self._problem = ""  # Why the work stopped. An error would keep its callers' frames alive.
        self._sending: Plan | None = None
        self._has_delayed_retention = False
        self._is_running = False
        self._is_awaited = False

    def add(self, goal: Goal) -> int:
        """Set a new goal, and return its number."""
        with self._changed:
            self._last_added += 1
            number = self._last_added
            self._new_goals[number] = goal
            self._last_goal = goal
            was_running = self._is_running
            self._is_running = True
        if not was_running:
            start_thread("mmweights-mirror", self._work)
        return number

    def is_sending(self, checkpoint: Path) -> bool:
        """Return whether retention has to spare a checkpoint. If so, it runs again afterwards."""
        with self._changed:
            if self._sending is None or self._sending.name != checkpoint.name:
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

    def wait_for(self, number: int, step: int) -> None:
        """Wait, and raise unless a goal has arrived with all that the run keeps up to its step."""
        # Of several ranks only some may wait, and those cannot try again without the others.
        is_alone = self._group.size == 1 and os.getpid() == self._pid
        with self._changed:
            goal = self._last_goal
            has_stopped_short = not self._is_running and not self._has_arrived(number, step)
        # The first wait after a failure reports it, and a later one tries again.
        if is_alone and goal and has_stopped_short and not self._failures.of(self):
            self.add(goal._replace(is_first=False))
        self.join()
        if not self._has_arrived(number, step):
            self._failures.report_first_of(self._failures.of(self))
            raise MirrorError(f"the mirror still lacks this checkpoint: {self._problem}")

    def _has_arrived(self, number: int, step: int) -> bool:
        if not self._problem:  # The work ends only when nothing is missing, or on a failure.
            return True
        return number <= self._arrived_up_to and step < self._oldest_missing_step

    def _work(self) -> None:
        while self._has_work():
            number = self._last_added
            plan = None
            try:
                number, is_awaited = self._group.all_reduce("agree on a goal", self._offer, _agree)
                self._take_goals(number)
                # Another group of ranks may be saving to this run too.
                with self._mirror.turn if self._group.rank == 0 else nullcontext():
                    plan = self._choose(number, is_awaited)
                    if plan:
                        self._send(number, plan)
                if not plan:
                    self._done_up_to = number
                    self._set_error(None)
            except BaseException as error:
                self._done_up_to = number
                self._sync.note_failure(plan)
                self._set_error(error)

    def _has_work(self) -> bool:
        """Return whether there is something to try. If not, count the thread as ended."""
        with self._changed:
            if self._last_added > self._done_up_to:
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

    def _take_goals(self, last: int) -> None:
        for number in sorted(self._new_goals.copy()):
            if number <= last:
                goal = self._new_goals.pop(number)
                if self._group.rank == 0:
                    self._sync.aim_at(goal)

    def _choose(self, number: int, is_awaited: bool) -> Plan | None:
        plan, progress = self._group.broadcast("compare", lambda: self._sync.choose(is_awaited))
        self._note(number, progress)
        return plan

    def _note(self, number: int, progress: Progress) -> None:
        self._oldest_missing_step = progress.oldest_missing_step
        if progress.has_goal:
            self._arrived_up_to = number

    def _send(self, number: int, plan: Plan) -> None:
        """Copy a checkpoint, unless it leaves the disk first or is damaged there."""
        with self._changed:
            self._sending = plan
        try:
            sent = self._send_files(plan)
            progress = self._group.broadcast("publish the upload", lambda: self._finish(plan, sent))
        finally:
            self._release_checkpoint()
        if progress:
            self._note(number, progress)

    def _send_files(self, plan: Plan) -> int | None:
        """Return the bytes that all the ranks have sent, or None if one could not send its part."""
        files = upload.share_out(self._run, plan, self._group)
        if files is None:
            return None
        self._group.broadcast("begin the upload", lambda: self._sync.begin(plan))
        send = partial(upload.send_files, self._mirror, self._run, plan, files)
        return self._group.all_reduce("upload", send, _total)

    def _finish(self, plan: Plan, sent: int | None) -> Progress | None:
        if sent is None or not upload.is_on_disk(self._run, plan):
            self._sync.give_up(plan.id)
            return None
        return self._sync.finish(plan, sent)

    def _release_checkpoint(self) -> None:
        """Let retention have the checkpoint that was being sent."""
        with self._changed:
            self._sending = None
            was_delayed = self._has_delayed_retention
            self._has_delayed_retention = False
        if was_delayed:
            removal.retry_last_retention(self._run, self._is_in_use)


def _agree(offers: list[_Offer]) -> _Offer:
    """Return the highest number that every rank has added, and whether any rank is waiting."""
    last_added = min(offer.last_added for offer in offers)
    return _Offer(last_added, any(offer.is_awaited for offer in offers))


def _total(sent_by_rank: list[int | None]) -> int | None:
    return None if None in sent_by_rank else sum(filter(None, sent_by_rank))


class Ticket:
    """One save's place in a queue. It is made at the call, and used once the save is durable."""

    def __init__(self, queue: UploadQueue) -> None:
        self._queue = queue
        self._number = 0
        self._step = 0

    def upload(self, goal: Goal) -> None:
        self._step = goal.header.step or 0
        self._number = self._queue.add(goal)

    def wait(self) -> None:
        """Wait for the mirror, and raise for as long as it lacks the checkpoint."""
        self._queue.wait_for(self._number, self._step)
