"""Bring a mirror into line with its run: compare them, send what is missing, retire what has gone.

This is the first rank's part. Three rules keep the mirror safe:

1. Nothing there changes unless the run's newest checkpoint is there, or may be sent there.
2. A checkpoint is retired only in favour of those that have arrived.
3. A checkpoint is never retired because the disk lacks it, since the disk may have been lost.
"""

from __future__ import annotations

from dataclasses import replace
from math import inf
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import CheckpointError, MirrorError, warn
from mmweights.format.records import Header, Rollback
from mmweights.mirror.comparison import Comparison
from mmweights.mirror.remote import TOP, Mirror
from mmweights.mirror.tidying import Tidying
from mmweights.mirror.upload import Plan, Upload
from mmweights.store import admission
from mmweights.store.checkpoint import (
    RECENT,
    Checkpoint,
    best_first,
    not_rolled_back,
    rollbacks_of,
    with_marks,
)
from mmweights.store.listing import History, has_same_header
from mmweights.store.request import SaveRequest


class Goal(NamedTuple):
    """The checkpoint that a mirror is to be brought up to."""

    header: Header
    request: SaveRequest | None = None  # If a save has set this goal, and not a resume.
    is_first: bool = False  # The disk had no checkpoint before it.


class Progress(NamedTuple):
    """How far the mirror has got."""

    has_goal: bool
    oldest_missing_step: float


class Sync:
    """Call `aim_at` for each goal. Then repeat `choose`, `begin` and `finish` until it is done."""

    _goal: Goal
    _request: SaveRequest  # The goal's. For a resume, one that retires nothing.
    _comparison: Comparison  # The last.

    def __init__(self, run: Path, mirror: Mirror) -> None:
        self._run = run
        self._mirror = mirror
        self._history = History()
        self._tidying = Tidying(mirror)
        self._unadmitted: Goal | None = None  # A new run's first save, until the mirror takes it.
        self._must_look = True
        self._upload: Upload | None = None
        self._sent_newest_last = False
        self._last_sent_id: str | None = None
        # These two last for as long as their checkpoints are on the disk.
        self._saved_ids: set[str | None] = set()  # By this process.
        self._unsendable_ids: set[str | None] = set()
        self._tried_ids: set[str | None] = set()  # For this goal. None is sent twice for one.

    def aim_at(self, goal: Goal) -> None:
        self._goal = goal
        self._request = goal.request or SaveRequest()
        self._must_look = True
        self._tried_ids.clear()
        if goal.request:
            self._saved_ids.add(goal.header.id)
            self._tidying.note_save(goal.request)
        if self._request.overwrite:
            self._unadmitted = None
        elif goal.is_first and not self._unadmitted:
            self._unadmitted = goal

    def note_failure(self, plan: Plan | None) -> None:
        """Trust nothing that is known of the mirror, since something there has gone wrong."""
        self._mirror.distrust()
        self._tidying.failed_folder = plan.folder if plan else None

    # Comparing

    def choose(self, is_awaited: bool) -> tuple[Plan | None, Progress]:
        """Return the next upload, or None if this process has nothing left to do for the goal."""
        while comparison := self._compare():
            has_newest = comparison.has_newest()
            if not has_newest and not self._admit(comparison):
                break
            missing = self._to_send(comparison)
            if not missing:
                if not has_newest:
                    raise MirrorError(f"{self._mirror.location} has lost a checkpoint just sent")
                self._tidying.retire(comparison)
                break
            chosen = self._take_turns(comparison, missing, is_awaited)
            self._upload = Upload.of(self._mirror, chosen)
            if self._upload and self._upload.is_thinned != chosen.is_thinned:
                self._history.forget(chosen.path)  # It may no longer be the one to send.
                continue
            self._tried_ids.add(chosen.id)
            if self._upload:
                self._tidying.make_room(comparison, has_peers=bool(self._request.writer))
                plan = self._upload.plan(chosen.id in self._saved_ids, self._frozen_source())
                return plan, Progress(has_newest, min(c.step for c in missing))
            self.give_up(chosen.id)
        return None, Progress(True, inf)

    def _compare(self) -> Comparison | None:
        """Compare the run up to the goal with the mirror. Return None if the goal has lapsed."""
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
        standing = not_rolled_back(with_marks(on_disk, recorded))
        newest = self._goal_among(standing)
        if not newest:
            self._require_lapsed(standing, recorded)
            return None
        local = [newest, *(c for c in standing if c.step < newest.step)]
        later = [c for c in standing if c.step > newest.step]
        comparison = Comparison(mirror, local, later, self._request.policy, recorded)
        self._look_at_older_folders(comparison)
        self._comparison = self._with_overwrite(comparison)
        return self._comparison

    def _goal_among(self, checkpoints: list[Checkpoint]) -> Checkpoint | None:
        """Return the goal. If it has gone, the newest save that this process may send stands in."""
        goal = self._goal.header
        usable = [c for c in checkpoints if c.id not in self._unsendable_ids]
        itself = [c for c in usable if c.id == goal.id]
        later = [c for c in usable if c.header and c.header.time > goal.time]
        # If a peer has replaced it, what this rank saved before is still its own to send.
        earlier = [c for c in usable if c.id in self._saved_ids] if later else []
        # One that has lost its optimizer would not let the mirror resume.
        candidates = sorted(itself + later + earlier, key=lambda c: c.is_thinned)
        return next(filter(self._is_to_send, candidates), None)

    def _require_lapsed(self, standing: list[Checkpoint], recorded: frozenset[Rollback]) -> None:
        """Raise unless a save that is not on the disk has been sent, followed or rolled back."""
        goal = self._goal.header
        is_mirrored = any(checkpoint.id == goal.id for checkpoint in self._mirror.seen())
        is_followed = any(c.header and c.header.is_peer_of(goal) for c in standing)
        is_dropped = any(map(goal.is_dropped_by, recorded))
        if self._goal.request and not (is_mirrored or is_followed or is_dropped):
            raise MirrorError(
                f"step {goal.step} was not sent to {self._mirror.location}: its files in "
                f"{self._run} were removed or damaged first"
            )

    def _look_at_older_folders(self, comparison: Comparison) -> None:
        """Look once at each folder that matters. For each goal, look at the best ones again."""
        mirror = self._mirror
        policy = comparison.policy
        if self._must_look:
            best = best_first(mirror.seen())[: policy.keep_best]
            mirror.look_again({c.path.name for c in best} - set(mirror.names[:RECENT]))
        went_back_to = min((step for step, _ in comparison.rollbacks), default=inf)

        def matters(step: int) -> bool:
            may_be_retired = policy.retires or step > went_back_to
            is_in_the_way = step >= comparison.newest.step
            return may_be_retired or is_in_the_way or step in comparison.steps_on_disk

        mirror.look_once(matters)
        self._must_look = False

    def _with_overwrite(self, comparison: Comparison) -> Comparison:
        """Roll back the later steps in the mirror that a save with `overwrite` did not know of."""
        if not self._request.overwrite:
            return comparison
        goal = self._goal.header
        rollback = goal.step or 0, goal.time
        others = [c.header for c in comparison.mirrored() if c.header]
        if any(old.is_dropped_by(rollback) and not old.is_peer_of(goal) for old in others):
            return replace(comparison, rollbacks=comparison.rollbacks | {rollback})
        return comparison

    def _admit(self, comparison: Comparison) -> bool:
        """Return whether the newest checkpoint may be sent. For a save's goal, raise if not."""
        try:
            if self._unadmitted:
                self._admit_first_save(self._unadmitted, comparison)
            comparison.admit_newest()
        except CheckpointError as error:
            if isinstance(error, MirrorError) or self._goal.request:
                raise
            return False
        self._unadmitted = None
        return True

    def _admit_first_save(self, first: Goal, comparison: Comparison) -> None:
        """Refuse a new run in an old run's mirror, which its first save may not have heard from."""
        assert first.request
        mirrored = comparison.mirrored()
        if any(checkpoint.id in self._request.provenance.related for checkpoint in mirrored):
            return  # The model has been loaded from the mirror, or has got there.
        others = [c for c in mirrored if c.header and not c.header.is_peer_of(first.header)]
        admission.admit([self._mirror.as_copy(others)], first.header, first.request)

    def _to_send(self, comparison: Comparison) -> list[Checkpoint]:
        skipped = self._tried_ids | self._unsendable_ids
        return [c for c in comparison.missing() if c.id not in skipped and self._is_to_send(c)]

    def _is_to_send(self, checkpoint: Checkpoint) -> bool:
        """Return whether this process is one to send a checkpoint.

        Of ranks that save each by itself, the first sends any, and the others only their own.
        """
        _, rank, _ = self._request.writer or ("", 0, 0)
        return rank == 0 or checkpoint.id in self._saved_ids

    def _take_turns(
        self, comparison: Comparison, missing: list[Checkpoint], is_awaited: bool
    ) -> Checkpoint:
        """Alternate between the newest and those kept for good, so that a slow mirror gets both.

        If somebody is waiting, the newest goes first.
        """
        chosen = missing[0]
        if chosen is comparison.newest and self._sent_newest_last and not is_awaited:
            for_good = set(comparison.kept_for_good())
            # The mirror's newest has to be one that training can go on from.
            newest_there = max((c.step for c in comparison.mirrored()), default=0)
            may_go_first = [c for c in missing[1:] if not c.is_thinned or c.step < newest_there]
            chosen = next((c for c in may_go_first if c in for_good), chosen)
        self._sent_newest_last = chosen is comparison.newest
        return chosen

    # Sending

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
        """Note that a checkpoint has left the disk, or has lost files there."""
        upload = self._upload
        self._upload = None
        if upload and upload.was_thinned_meanwhile():
            self._tried_ids.discard(checkpoint_id)  # What is left of it is still to be sent.
            return
        self._unsendable_ids.add(checkpoint_id)
        for checkpoint in self._comparison.kept_for_good():
            is_lost = checkpoint.id == checkpoint_id and checkpoint is not self._comparison.newest
            if is_lost and has_same_header(checkpoint.manifest, checkpoint):
                warn(f"{checkpoint.path} is damaged or incomplete, so the mirror does not get it.")

    def finish(self, plan: Plan, sent: int) -> Progress:
        """Publish an upload whose files have been sent, and retire what it makes unneeded."""
        assert self._upload
        unneeded = self._upload.publish(plan, sent)
        self._upload = None
        self._last_sent_id = plan.id
        self._tidying.delete(plan.folder, unneeded)
        has_newest = self._comparison.has_newest()
        if has_newest:
            self._tidying.retire(self._comparison)
        missing_steps = [checkpoint.step for checkpoint in self._to_send(self._comparison)]
        return Progress(has_newest, min(missing_steps, default=inf))
