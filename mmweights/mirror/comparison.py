"""Compare a run with its mirror, and say what the mirror lacks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from mmweights.errors import CheckpointError
from mmweights.format.records import OVERWRITE, Header, Rollback
from mmweights.mirror.remote import Mirror
from mmweights.store import admission, fs, retention
from mmweights.store.checkpoint import (
    RECENT,
    Checkpoint,
    best_first,
    not_rolled_back,
    with_marks,
)
from mmweights.store.request import Policy


@dataclass(frozen=True)
class Comparison:
    """A run up to its newest checkpoint, beside what has been seen of its mirror."""

    mirror: Mirror
    local: list[Checkpoint]  # Newest first, with readable headers, and none that was rolled back.
    later: list[Checkpoint]  # Those that have been saved on the disk since.
    policy: Policy
    rollbacks: frozenset[Rollback]  # Of both places.

    @property
    def newest(self) -> Checkpoint:
        return self.local[0]

    @cached_property
    def steps_on_disk(self) -> frozenset[int]:
        return frozenset(checkpoint.step for checkpoint in self.local + self.later)

    def mirrored(self) -> list[Checkpoint]:
        """Return the mirror's checkpoints that have not been rolled back, newest first."""
        return not_rolled_back(with_marks(self.mirror.seen(), self.rollbacks))

    def kept_for_good(self) -> list[Checkpoint]:
        """Return the run's best checkpoints, and then its milestones."""
        policy = self.policy
        best = best_first(self.local)[: policy.keep_best]
        protected = [c for c in self.local if c.step == policy.protected]
        milestones = [c for c in self.local if retention.is_milestone(c, policy)]
        return list(dict.fromkeys(best + protected + milestones))

    def missing(self) -> list[Checkpoint]:
        """Return what is to be sent: the newest, those kept for good, and then the others."""
        mirrored = self.mirrored()
        by_step: dict[int, list[Checkpoint]] = {}
        for checkpoint in mirrored:
            by_step.setdefault(checkpoint.step, []).append(checkpoint)
        important = [self.newest, *self.kept_for_good()]
        # To learn that a checkpoint has all its files takes a download of its manifest.
        checked = {*important, *self.local[:RECENT]}
        missing = []
        for checkpoint in dict.fromkeys(important + self.local):
            copies = [c for c in by_step.get(checkpoint.step, ()) if not _gives_way(c, checkpoint)]
            if checkpoint in checked:
                copies = [copy for copy in copies if self._is_complete(copy, checkpoint)]
            if not any(map(self.mirror.may_be_intact, copies)):
                missing.append(checkpoint)
        return missing

    def _is_complete(self, mirrored: Checkpoint, local: Checkpoint) -> bool:
        """Return whether a copy is intact, and has each side file that is unchanged on the disk."""
        if not self.mirror.is_intact(mirrored):
            return False
        if mirrored.id != local.id:
            return True
        sizes = self.mirror.listed_sizes(mirrored) or {}
        for name in self.mirror.faulty_files(mirrored):
            status = fs.stat(local.path / name)
            if status and status.st_size == sizes.get(name):
                return False
        return True

    def has_newest(self) -> bool:
        """Return whether the mirror has the newest checkpoint, or a later save of it, intact."""
        new = self.newest.header
        assert new
        for checkpoint in self.mirrored():
            old = checkpoint.header
            is_as_good = old and old.step == new.step and _are_related(old, new)
            if is_as_good and not _gives_way(checkpoint, self.newest):
                return self.mirror.is_intact(checkpoint)
        return False

    def admit_newest(self) -> None:
        """Raise if the mirror holds another writer's work that the newest checkpoint would undo."""
        new = self.newest.header
        assert new
        own_ids = {new.id, *(checkpoint.id for checkpoint in self.later)}
        others = []
        for checkpoint in self.mirrored():
            old = checkpoint.header
            is_replaced = checkpoint.step == new.step and _gives_way(checkpoint, self.newest)
            if old and old.id not in own_ids and not old.is_peer_of(new) and not is_replaced:
                others.append(checkpoint)
        copy = self.mirror.as_copy([c for c in others if c.step >= self.newest.step])
        admission.check_headers(copy, new)
        same_step = copy.at_step(new.step)
        if same_step and copy.is_intact(same_step):
            raise CheckpointError(
                f"cannot send step {new.step}: {same_step.location} holds another save of it, "
                "which this run did not know of. Use another mirror, or pass overwrite=True."
            )


def _are_related(old: Header, new: Header) -> bool:
    """Return whether two saves of a step are the same, or one was allowed to replace the other."""
    return old.first_id == new.first_id or old.is_peer_of(new)


def _gives_way(mirrored: Checkpoint, local: Checkpoint) -> bool:
    """Return whether a checkpoint in the mirror is to be replaced by the run's of the same step."""
    old = mirrored.header
    new = local.header
    if not old or not new:
        return True
    return old.time < new.time and (new.origin == OVERWRITE or _are_related(old, new))
