"""Bring a mirror into line with its run: compare them, send what is missing, retire what has gone.

This is the first rank's part. Three rules keep the mirror safe:

1. Nothing there changes unless the run's newest checkpoint is there, or may be sent there.
2. A checkpoint is retired only in favour of those that have arrived.
3. A checkpoint is never retired because the disk lacks it, since the disk may have been lost.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import CheckpointError, MirrorError, warn
from mmweights.format.records import Header, Rollback
from mmweights.mirror import removal
from mmweights.mirror.comparison import Comparison
from mmweights.mirror.remote import TOP, Mirror
from mmweights.mirror.upload import Plan, Upload
from mmweights.store import admission
from mmweights.store.checkpoint import (
    RECENT,
    Checkpoint,
    best_first,
    later_than,
    not_rolled_back,
    rollback_to,
    rollbacks_of,
    rolled_back,
    with_marks,
)
from mmweights.store.listing import History, has_same_header
from mmweights.store.request import SaveRequest


class Goal(NamedTuple):
    """The checkpoint that a mirror is to be brought up to."""

    header: Header
    request: SaveRequest | None = None  # If this process has saved it, and not only found it.
    is_first: bool = False  # The disk had no checkpoint before it.


class Progress(NamedTuple):
    """How far the mirror has got."""

    has_goal: bool
    oldest_missing_step: float


class Sync:
    """Call `aim_at` for each goal. Then repeat `choose`, `begin` and `finish` until it is done."""

    def __init__(self, run: Path, mirror: Mirror) -> None:
        self._run = run
        self._mirror = mirror
        self._history = History()
        self._goal: Goal | None = None
        self._unadmitted: Goal | None = None
        self._must_look = True
        self._saved_ids: set[str | None] = set()  # Of this process's saves, while on the disk.
        self._tried_ids: set[str | None] = set()  # Since the last goal was set.
        self._unsendable_ids: set[str | None] = set()
        self._failed_id: str | None = None
        self._last_sent_id: str | None = None
        self._comparison: Comparison | None = None
        self._upload: Upload | None = None
        self._sent_newest_last = False
        self._has_warned_of_tidying = False

    def aim_at(self, goal: Goal) -> None:
        self._goal = goal
        self._must_look = True
        self._tried_ids.clear()
        if not goal.request:
            return
        self._saved_ids.add(goal.header.id)
        if goal.request.overwrite:
            self._unadmitted = None
        elif goal.is_first and not self._unadmitted:
            self._unadmitted = goal

    def note_failure(self, plan: Plan | None) -> None:
        """Trust nothing that is known of the mirror, since something there has gone wrong."""
        self._mirror.forget()
        self._failed_id = plan.id if plan else None

    @property
    def _request(self) -> SaveRequest:
        """The goal's request. Where there was no save, that is one which retires nothing."""
        return (self._goal and self._goal.request) or SaveRequest()

    # Comparing

    def choose(self, is_awaited: bool) -> tuple[Plan | None, Progress]:
        """Return the next upload, or None if there is nothing left to do."""
        while comparison := self._compare():
            has_newest = comparison.has_newest()
            if not has_newest and not self._admit(comparison):
                break
            missing = self._to_send(comparison)
            if not missing:
                if not has_newest:
                    raise MirrorError(f"{self._mirror.location} has lost a checkpoint just sent")
                self._retire(comparison)
                break
            chosen = self._take_turns(comparison, missing, is_awaited)
            self._tried_ids.add(chosen.id)
            self._upload = Upload.of(self._mirror, chosen)
            if self._upload:
                self._clear_way_for(chosen, comparison)
                plan = self._upload.plan(chosen.id in self._saved_ids, self._frozen_source())
                return plan, Progress(has_newest, min(c.step for c in missing))
            self.give_up(chosen.id)
        return None, Progress(True, inf)

    def _compare(self) -> Comparison | None:
        """Compare the run up to the goal with the mirror. Return None if there is no such run."""
        mirror = self._mirror
        if self._must_look:
            mirror.scan(RECENT)
            if mirror.names == [TOP]:
                raise CheckpointError(f"the mirror {mirror.location} is one checkpoint, not a run")
        on_disk = [c for c in self._history.scan(self._run) if c.header and not c.is_link]
        ids = {checkpoint.id for checkpoint in on_disk}
        self._saved_ids &= ids
        self._unsendable_ids &= ids
        recorded = frozenset(rollbacks_of(on_disk + mirror.seen())) | mirror.marks
        local = self._up_to_goal(not_rolled_back(with_marks(on_disk, recorded)), recorded)
        if not local:
            return None
        comparison = Comparison(mirror, local, self._request.policy, recorded)
        self._look_at_older_folders(comparison)
        if self._request.overwrite:
            comparison = self._with_overwrite(comparison)
        self._comparison = comparison
        return comparison

    def _up_to_goal(
        self, checkpoints: list[Checkpoint], recorded: frozenset[Rollback]
    ) -> list[Checkpoint]:
        """Return the goal and the steps before it. If it has gone, a later save takes its place."""
        assert self._goal
        header = self._goal.header
        usable = [c for c in checkpoints if c.id not in self._unsendable_ids]
        itself = [c for c in usable if c.id == header.id]
        successors = [c for c in usable if c.header and c.header.time > header.time]
        newest = next(iter(itself + successors), None)
        if newest and newest.header and not newest.header.is_peer_of(self._own_header()):
            return [newest, *(c for c in checkpoints if c.step < newest.step)]
        is_mirrored = any(c.id == header.id for c in self._mirror.seen())
        is_dropped = any(map(header.is_dropped_by, recorded))
        if self._goal.request and not (newest or is_mirrored or is_dropped):
            raise MirrorError(
                f"step {header.step} was not sent to {self._mirror.location}: its files in "
                f"{self._run} were removed or damaged first"
            )
        return []

    def _own_header(self) -> Header:
        """Return a header that has this process as its writer, to tell its peers' saves by."""
        assert self._goal
        return replace(self._goal.header, writer=self._request.writer)

    def _look_at_older_folders(self, comparison: Comparison) -> None:
        """Look once at each folder that matters. For each goal, look at the best ones again."""
        mirror = self._mirror
        local_steps = {checkpoint.step for checkpoint in comparison.local}
        went_back_to = min((step for step, _ in comparison.rollbacks), default=inf)
        lowest = -1 if comparison.policy.retires else min(went_back_to, comparison.newest.step)
        if self._must_look:
            best = best_first(mirror.seen())[: comparison.policy.keep_best]
            mirror.look_again({c.path.name for c in best} - set(mirror.names[:RECENT]))
        mirror.look_once(lambda step: step > lowest or step in local_steps)
        self._must_look = False

    def _with_overwrite(self, comparison: Comparison) -> Comparison:
        """Roll back the later steps in the mirror that the save did not know of."""
        step = comparison.newest.step
        own = self._own_header()
        later = later_than(step, comparison.mirrored())
        later = [c for c in later if c.header and not c.header.is_peer_of(own)]
        if not later:
            return comparison
        rollback = rollback_to(step, own.time, later)
        return replace(comparison, rollbacks=comparison.rollbacks | {rollback})

    def _admit(self, comparison: Comparison) -> bool:
        """Return whether the newest checkpoint may be sent. If this process saved it, it must."""
        try:
            if self._unadmitted:
                self._admit_first_save(self._unadmitted, comparison)
            comparison.admit_newest()
        except CheckpointError as error:
            if isinstance(error, MirrorError) or (self._goal and self._goal.request):
                raise
            return False
        self._unadmitted = None
        return True

    def _admit_first_save(self, first: Goal, comparison: Comparison) -> None:
        """Refuse a new run in an old run's mirror, which its first save may not have heard from."""
        assert first.request
        mirrored = comparison.mirrored()
        if any(checkpoint.id in self._request.provenance.related for checkpoint in mirrored):
            return  # The model has been loaded from the mirror since.
        others = [c for c in mirrored if c.header and not c.header.is_peer_of(first.header)]
        copy = self._mirror.as_copy(others)
        admission.admit(copy, first.header, first.request.provenance)
        admission.require_same_model(copy, first.header, first.request)

    def _to_send(self, comparison: Comparison) -> list[Checkpoint]:
        skipped = self._tried_ids | self._unsendable_ids
        return [c for c in comparison.missing() if c.id not in skipped and self._is_to_send(c)]

    def _is_to_send(self, checkpoint: Checkpoint) -> bool:
        """Return whether this process is the one to send a checkpoint.

        Of ranks that save each by itself, each sends its own, and the first those of earlier jobs.
        """
        assert checkpoint.header
        writer = self._request.writer
        if not writer or checkpoint.id in self._saved_ids:
            return True
        _, rank, _ = writer
        return rank == 0 and not checkpoint.header.is_peer_of(self._own_header())

    def _take_turns(
        self, comparison: Comparison, missing: list[Checkpoint], is_awaited: bool
    ) -> Checkpoint:
        """Alternate between the newest and those kept for good, so that a slow mirror gets both.

        If somebody is waiting, the newest goes first.
        """
        chosen = missing[0]
        if chosen is comparison.newest and self._sent_newest_last and not is_awaited:
            for_good = set(comparison.kept_for_good())
            chosen = next((c for c in missing[1:] if c in for_good), chosen)
        self._sent_newest_last = chosen is comparison.newest
        return chosen

    # Sending

    def _clear_way_for(self, chosen: Checkpoint, comparison: Comparison) -> None:
        """Free the room that killed uploads take, before it is needed."""
        if self._request.writer:
            # This rank's peers may be sending any step that is not behind the mirror's newest.
            newest_step = max((c.step for c in comparison.mirrored()), default=0)
            with self._tidying():
                removal.clear_unfinished(self._mirror, lambda step: step < newest_step)
            return
        # Another writer of the same step may be about to publish. If this upload then lost its
        # place to that one's manifest, the files of neither would be whole.
        spared_step = None if chosen.id == self._failed_id else chosen.step
        with self._tidying():
            removal.clear_unfinished(self._mirror, lambda step: step != spared_step)

    def _frozen_source(self) -> Checkpoint | None:
        """Return the checkpoint in the mirror that frozen files may be copied from."""
        mirror = self._mirror
        newest = next(filter(mirror.may_be_intact, mirror.seen()), None)
        # A load may have met its damage in a file that the checkpoints of that time share.
        if newest and mirror.damaged and newest.id != self._last_sent_id:
            return None
        return newest

    def begin(self, plan: Plan) -> None:
        assert self._upload
        self._upload.begin(plan)

    def give_up(self, checkpoint_id: str | None) -> None:
        """Note that a checkpoint has left the disk, or is damaged there."""
        assert self._comparison
        self._upload = None
        self._unsendable_ids.add(checkpoint_id)
        for checkpoint in self._comparison.kept_for_good():
            is_lost = checkpoint.id == checkpoint_id and checkpoint is not self._comparison.newest
            if is_lost and has_same_header(checkpoint.manifest, checkpoint):
                warn(f"{checkpoint.path} is damaged or incomplete, so the mirror does not get it.")

    def finish(self, plan: Plan, sent: int) -> Progress:
        """Publish an upload whose files have been sent, and retire what it makes unneeded."""
        assert self._upload and self._comparison
        comparison = self._comparison
        unneeded = self._upload.publish(plan, sent)
        self._upload = None
        self._last_sent_id = plan.id
        has_newest = comparison.has_newest()
        with self._tidying():
            removal.delete(self._mirror, plan.folder, unneeded)
        if has_newest:
            self._retire(comparison)
        missing_steps = [checkpoint.step for checkpoint in self._to_send(comparison)]
        return Progress(has_newest, min(missing_steps, default=inf))

    # Retiring

    def _retire(self, comparison: Comparison) -> None:
        """Retire what the mirror no longer needs, now that it has the run's newest checkpoint."""
        mirror = self._mirror
        removal.mark_rollbacks(mirror, comparison.rollbacks)
        newest_step = comparison.newest.step
        replaced = _replaced(mirror, comparison.mirrored())
        with self._tidying():
            for checkpoint in rolled_back(mirror.seen()) + replaced:
                removal.retire(mirror, checkpoint)
            if comparison.policy.retires:
                # Any that are later are damaged or another writer's, and do not count.
                earlier = [c for c in comparison.mirrored() if c.step <= newest_step]
                for checkpoint in removal.expired(earlier, comparison.policy, mirror.is_intact):
                    removal.retire(mirror, checkpoint)
            removal.clear_unfinished(mirror, lambda step: step < newest_step)
            removal.clear_strays(mirror, [c for c in mirror.seen() if c.step < newest_step])
            removal.clear_covered_marks(mirror)

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        """Delete what nothing depends on the absence of. Keys that may not delete will do."""
        try:
            yield
        except MirrorError as error:
            if not self._has_warned_of_tidying:
                self._has_warned_of_tidying = True
                warn(f"Could not tidy up: {error}. Later saves will try again.")


def _replaced(mirror: Mirror, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Return those that stand beside a later, intact save of their step in another folder."""
    replaced = []
    latest: dict[int, Checkpoint] = {}
    for checkpoint in checkpoints:
        successor = latest.setdefault(checkpoint.step, checkpoint)
        if successor is not checkpoint and mirror.is_intact(successor):
            replaced.append(checkpoint)
    return replaced
