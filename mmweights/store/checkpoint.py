"""A checkpoint as a listing shows it, its name, and the ways to order several. No disk is read."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from math import inf, isnan
from pathlib import Path

from mmweights.format.records import Header, Rollback
from mmweights.store import rollbacks
from mmweights.store.url import Location

STEP_NAME = re.compile(r"(?:step|checkpoint)-([0-9]{1,20})")  # The second is the Trainer's.
RECENT = 16  # How many of the newest checkpoints every call looks at.


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A directory as a scan saw it. Without a header, its manifest could not be read."""

    manifest: Path
    step: int
    header: Header | None
    is_link: bool = False
    is_empty: bool = False
    mirror: Location | None = None  # Where it is, if not here. `manifest` is then relative to that.
    local_name: str | None = None  # If the run has it too, where its files may be found there.
    marks: frozenset[Rollback] = frozenset()  # The roll-backs that the scan found marks of.

    @property
    def path(self) -> Path:
        return self.manifest.parent

    @property
    def location(self) -> Location:
        return self.mirror / self.path if self.mirror else self.path

    @property
    def id(self) -> str | None:
        return self.header.id if self.header else None

    @property
    def is_thinned(self) -> bool:
        return bool(self.header and self.header.thinned)

    @property
    def identity(self) -> Hashable:
        """Equal for two scans of one save in one place. Headers are not, if the metric is NaN."""
        return self.manifest, self.mirror, self.local_name, self.id, self.is_thinned

    def is_among(self, checkpoints: list[Checkpoint]) -> bool:
        """Return whether another scan saw this save too."""
        return any(other.identity == self.identity for other in checkpoints)


def directory_name(step: int, prefix: str = "step") -> str:
    return f"step-{step:08d}" if prefix == "step" else f"{prefix}-{step}"


def second_name(name: str) -> str:
    """Return the name under which a step can stand beside the checkpoint that it replaces."""
    return name.replace("-", "-0", 1)


def newest_first(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Sort the checkpoints of a run, and leave out the directories that are not part of it."""
    # What save() wrote has no step.
    steps = [c for c in checkpoints if not c.header or c.header.step is not None]
    # An empty directory is a copy that has only begun, unless it is the end of a deletion.
    newest = max((c.step for c in steps if c.header), default=0)
    steps = [c for c in steps if not c.is_empty or c.step >= newest]
    return sorted(steps, key=_step_and_time, reverse=True)


def _step_and_time(checkpoint: Checkpoint) -> tuple[int, float]:
    return checkpoint.step, checkpoint.header.time if checkpoint.header else 0


def later_than(step: int, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Return what a roll-back to a step drops.

    The oldest comes first, so that a load finds what it found before until the last is gone.
    """
    return [checkpoint for checkpoint in reversed(checkpoints) if checkpoint.step > step]


def of_steps(steps: set[int], checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Return the checkpoints of some steps, oldest first."""
    return [checkpoint for checkpoint in reversed(checkpoints) if checkpoint.step in steps]


def without(checkpoints: list[Checkpoint], others: Iterable[Checkpoint]) -> list[Checkpoint]:
    left_out = set(others)
    return [checkpoint for checkpoint in checkpoints if checkpoint not in left_out]


def with_marks(checkpoints: list[Checkpoint], marks: frozenset[Rollback]) -> list[Checkpoint]:
    """Return checkpoints that carry some marks too, so that `rolled_back` knows of those."""
    if not marks:
        return checkpoints
    return [replace(c, marks=c.marks | marks if c.marks else marks) for c in checkpoints]


def rollbacks_of(checkpoints: list[Checkpoint]) -> list[Rollback]:
    """Return the roll-backs that the marks and the headers record, oldest first."""
    records: set[Iterable[Rollback]] = {checkpoint.marks for checkpoint in checkpoints}
    records.update(checkpoint.header.rollbacks for checkpoint in checkpoints if checkpoint.header)
    return rollbacks.essential({rollback for record in records for rollback in record})


def rollback_to(step: int, now: float, checkpoints: list[Checkpoint]) -> Rollback:
    """Return a roll-back that drops the later of these checkpoints, whatever their clocks said."""
    times = [c.header.time for c in checkpoints if c.header and c.step > step]
    return step, max([now, *times])


def rolled_back(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Return those that a roll-back dropped, and that a mirror, a Trainer or a kill left behind."""
    recorded = rollbacks_of(checkpoints)
    return [c for c in checkpoints if c.header and any(map(c.header.is_dropped_by, recorded))]


def not_rolled_back(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    return without(checkpoints, rolled_back(checkpoints))


def not_replaced(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Leave out the earlier saves of a step, which a kill or a mirror may have left beside it."""
    latest_ids = {c.step: c.id for c in reversed(checkpoints) if c.header}
    return [c for c in checkpoints if not c.header or c.id == latest_ids[c.step]]


def recorded_mode(checkpoints: list[Checkpoint]) -> str | None:
    """Return "min" or "max", as the newest checkpoint with a metric has it."""
    for checkpoint in checkpoints:
        if checkpoint.header and checkpoint.header.metric is not None:
            return checkpoint.header.mode
    return None


def finite(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Return those whose parameters hold no NaN and no infinity."""
    return [c for c in checkpoints if c.header and c.header.finite]


def diverged(checkpoints: list[Checkpoint]) -> set[Checkpoint]:
    """Return those with NaN in a trained parameter, or that stopped being finite during the run.

    A model may hold infinity on purpose, but then it does so from its first checkpoint.
    """
    first_finite_step = min((checkpoint.step for checkpoint in finite(checkpoints)), default=inf)
    result = set()
    for checkpoint in checkpoints:
        header = checkpoint.header
        if header and not header.finite and (header.nan or checkpoint.step > first_finite_step):
            result.add(checkpoint)
    return result


def best_first(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Rank by metric, in the mode of the newest that has one. The earlier step wins a draw."""
    mode = recorded_mode(checkpoints)
    sign = 1 if mode == "min" else -1
    unfit = diverged(checkpoints)
    scores = {}
    for checkpoint in not_replaced(checkpoints):
        header = checkpoint.header
        if not header or header.mode != mode or checkpoint in unfit:
            continue
        if header.metric is not None and not isnan(header.metric):
            scores[checkpoint] = sign * header.metric
    return sorted(scores, key=lambda checkpoint: (scores[checkpoint], checkpoint.step))


def best_in_mirror(local: list[Checkpoint], mirrored: list[Checkpoint]) -> tuple[int, float] | None:
    """Return the step and the metric of a run's best checkpoint, if only its mirror has that."""
    local_steps = {checkpoint.step for checkpoint in local}
    if all(checkpoint.step in local_steps for checkpoint in mirrored):
        return None
    for best in best_first(not_rolled_back(newest_first(local + mirrored)))[:1]:
        if best.step not in local_steps and best.header and best.header.metric is not None:
            return best.step, best.header.metric
    return None


def better_step_in_mirror(local: list[Checkpoint]) -> int | None:
    """Return a step that beats all of these, and that their saves saw only in the mirror."""
    sign = -1 if recorded_mode(local) == "max" else 1
    local_steps = {checkpoint.step for checkpoint in local}
    recorded = [c.header.best_in_mirror for c in local if c.header and c.header.best_in_mirror]
    scores = [(sign * metric, step) for step, metric in recorded if step not in local_steps]
    for best in best_first(local)[:1]:
        if best.header and best.header.metric is not None:
            scores.append((sign * best.header.metric, best.step))
    _, best_step = min(scores, default=(None, None))
    return None if best_step in local_steps else best_step
