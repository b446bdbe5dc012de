"""Decide what a run's uploads delete from its mirror.

No checkpoint depends on any of it, so a failure is a warning, and keys that may not delete will do.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from mmweights.errors import MirrorError, warn
from mmweights.format.records import DATA_FILE
from mmweights.mirror import removal
from mmweights.mirror.comparison import Comparison
from mmweights.mirror.remote import Mirror, step_of
from mmweights.store import retention
from mmweights.store.checkpoint import Checkpoint, rolled_back
from mmweights.store.request import SaveRequest


class Tidying:
    """The deletions of one process in one mirror."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self.failed_folder: str | None = None  # Of the last upload, if that failed.
        self._related_ids: frozenset[str] = frozenset()  # What the model has saved or loaded.
        self._own_models: set[int | None] = {None}  # Those that have been seen to be the run's.
        self._owns_all_models = False
        self._has_warned = False

    def note_save(self, request: SaveRequest) -> None:
        self._related_ids = request.provenance.related
        self._owns_all_models |= request.overwrite

    def make_room(self, comparison: Comparison, has_peers: bool) -> None:
        """Free the room that killed uploads take, before it is needed.

        A step that the disk has is spared, unless its upload has just failed. Either its files are
        those about to be sent, or they are another writer's, whose manifest may yet replace ours.
        """
        newest_there = max((checkpoint.step for checkpoint in comparison.mirrored()), default=0)

        def is_abandoned(folder: str) -> bool:
            if has_peers:  # They may be sending any step that is not behind the mirror's newest.
                return step_of(folder) < newest_there and not is_on_disk(folder)
            return not is_on_disk(folder) or self._is_blocked_by_others(folder, comparison)

        def is_on_disk(folder: str) -> bool:
            return step_of(folder) in comparison.steps_on_disk

        with self._warning_once():
            removal.clear_unfinished(self._mirror, is_abandoned)

    def _is_blocked_by_others(self, folder: str, comparison: Comparison) -> bool:
        """Return whether the last upload failed in a folder that has another save's files."""
        ids = {checkpoint.id for checkpoint in comparison.local}
        names = self._mirror.seen_files().get(folder, ())
        matches = [match for name in names if (match := DATA_FILE.fullmatch(name))]
        return folder == self.failed_folder and any(match[2] not in ids for match in matches)

    def delete(self, folder: str, names: list[str]) -> None:
        with self._warning_once():
            removal.delete(self._mirror, folder, names)

    def retire(self, comparison: Comparison) -> None:
        """Retire what the mirror no longer needs, now that it has the run's newest checkpoint."""
        mirror = self._mirror
        removal.mark_rollbacks(mirror, comparison.rollbacks)
        newest_step = comparison.newest.step

        def is_abandoned(folder: str) -> bool:
            return step_of(folder) < newest_step and step_of(folder) not in comparison.steps_on_disk

        with self._warning_once():
            for checkpoint in rolled_back(mirror.seen()) + self._replaced(comparison):
                removal.retire(mirror, checkpoint)
            for checkpoint in self._expired(comparison):
                removal.retire(mirror, checkpoint)
            own = self._own_checkpoints(comparison)
            for checkpoint in removal.to_thin(mirror, own, comparison.policy, mirror.is_intact):
                removal.thin(mirror, checkpoint)
            removal.clear_unfinished(mirror, is_abandoned)
            removal.clear_strays(mirror, [c for c in mirror.seen() if c.step < newest_step])
            removal.clear_covered_marks(mirror)

    def _replaced(self, comparison: Comparison) -> list[Checkpoint]:
        """Return those that stand beside a later, intact save of their step in another folder."""
        replaced = []
        latest: dict[int, Checkpoint] = {}
        for checkpoint in comparison.mirrored():
            successor = latest.setdefault(checkpoint.step, checkpoint)
            if successor is not checkpoint and self._mirror.is_intact(successor):
                replaced.append(checkpoint)
        return replaced

    def _expired(self, comparison: Comparison) -> list[Checkpoint]:
        """Return what retention drops, but for what the run still keeps."""
        own = self._own_checkpoints(comparison)
        expired = retention.expired(own, comparison.policy, self._mirror.is_intact)
        staying_ids = {checkpoint.id for checkpoint in comparison.local}
        return [checkpoint for checkpoint in expired if checkpoint.id not in staying_ids]

    def _own_checkpoints(self, comparison: Comparison) -> list[Checkpoint]:
        """Return the mirror's checkpoints that retention applies to: not other models' saves."""
        # Any that are later are damaged or another writer's, and must not count against ours.
        earlier = [c for c in comparison.mirrored() if c.step <= comparison.newest.step]
        related = [c for c in earlier if c.id in self._related_ids]
        self._own_models.update(c.header.model for c in comparison.local + related if c.header)
        return [c for c in earlier if self._owns_all_models or self._is_of_own_model(c)]

    def _is_of_own_model(self, checkpoint: Checkpoint) -> bool:
        return not checkpoint.header or checkpoint.header.model in self._own_models

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except MirrorError as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"Could not tidy up: {error}. Later saves will try again.")
