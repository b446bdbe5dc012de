"""Apply retention to a run, drop some steps, or roll it back, on its disk and in its mirror."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import (
    CheckpointError,
    NoCheckpointError,
    UnreadableError,
    join_first_few,
    warn,
)
from mmweights.format.side_files import TRAINER_STATE, best_step
from mmweights.format.thinning import optimizer_files
from mmweights.mirror import removal as mirror_removal
from mmweights.mirror.remote import Mirror, step_of
from mmweights.run import places, usage
from mmweights.store import fs, listing, removal, retention
from mmweights.store.checkpoint import (
    STEP_NAME,
    Checkpoint,
    later_than,
    newest_first,
    not_rolled_back,
    of_steps,
    rollback_to,
    without,
)
from mmweights.store.directory import KnownDirectory
from mmweights.store.removal import Removed
from mmweights.store.request import Policy
from mmweights.store.url import Location, Url


class Pruned(NamedTuple):
    """What went, or would go in a dry run, and what stays. Each is oldest first."""

    removed: list[Checkpoint]
    thinned: list[Checkpoint]  # These stay without their optimizers.
    kept: list[Checkpoint]  # As they were.
    reasons: dict[Location, str]  # For those that stay although `keep` does not cover them.
    freed: dict[Location, int]  # The bytes, for the run and for its mirror.


class _Copy(ABC):
    """One of the places that hold a run."""

    def __init__(self, location: Location) -> None:
        self.location = location

    @abstractmethod
    def scan(self) -> list[Checkpoint]: ...

    @abstractmethod
    def is_intact(self, checkpoint: Checkpoint) -> bool: ...

    @abstractmethod
    def unneeded(self, checkpoints: list[Checkpoint], policy: Policy) -> Removed:
        """Return what `prune` would remove."""

    @abstractmethod
    def prune(self, policy: Policy) -> Removed: ...

    @abstractmethod
    def drop_steps(self, steps: set[int]) -> list[Checkpoint]: ...

    @abstractmethod
    def roll_back(self, step: int) -> list[Checkpoint]: ...


class _OnDisk(_Copy):
    location: Path

    def scan(self) -> list[Checkpoint]:
        return listing.locate(self.location)

    def is_intact(self, checkpoint: Checkpoint) -> bool:
        return KnownDirectory.at(self.location).verified.is_intact(checkpoint)

    def unneeded(self, checkpoints: list[Checkpoint], policy: Policy) -> Removed:
        in_the_run = [c for c in checkpoints if STEP_NAME.fullmatch(c.path.name)]
        expired = retention.expired(in_the_run, policy, self.is_intact)
        to_thin = retention.to_thin(without(in_the_run, expired), policy, self.is_intact)
        return Removed(expired, [c for c in to_thin if optimizer_files(fs.list_directory(c.path))])

    def prune(self, policy: Policy) -> Removed:
        return removal.prune(self.location, policy)

    def drop_steps(self, steps: set[int]) -> list[Checkpoint]:
        return removal.drop_steps(self.location, steps)

    def roll_back(self, step: int) -> list[Checkpoint]:
        return removal.roll_back(self.location, step)


class _InMirror(_Copy):
    def scan(self) -> list[Checkpoint]:
        return Mirror.at(self.location).scan()

    def is_intact(self, checkpoint: Checkpoint) -> bool:
        return places.is_complete(checkpoint)

    def unneeded(self, checkpoints: list[Checkpoint], policy: Policy) -> Removed:
        mirror = Mirror.at(self.location)
        expired = mirror_removal.expired(checkpoints, policy, self.is_intact)
        rest = without(checkpoints, expired)
        return Removed(expired, mirror_removal.to_thin(mirror, rest, policy, self.is_intact))

    def prune(self, policy: Policy) -> Removed:
        checkpoints = self.scan()
        expired, to_thin = self.unneeded(checkpoints, policy)
        self._retire(expired, checkpoints[0].step)
        mirror = Mirror.at(self.location)
        return Removed(expired, [c for c in to_thin if mirror_removal.thin(mirror, c)])

    def drop_steps(self, steps: set[int]) -> list[Checkpoint]:
        checkpoints = self.scan()
        dropped = of_steps(steps, checkpoints)
        self._retire(dropped, checkpoints[0].step)
        return dropped

    def roll_back(self, step: int) -> list[Checkpoint]:
        checkpoints = self.scan()
        rollback = rollback_to(step, time.time(), checkpoints)
        mirror_removal.mark_rollbacks(Mirror.at(self.location), [rollback])
        later = later_than(step, checkpoints)
        self._retire(later, checkpoints[0].step)
        return later

    def _retire(self, checkpoints: list[Checkpoint], newest_step: int) -> None:
        mirror = Mirror.at(self.location)
        for checkpoint in checkpoints:
            mirror_removal.retire(mirror, checkpoint)
        # A folder after the newest step may be on its way.
        mirror_removal.clear_unfinished(mirror, lambda folder: step_of(folder) < newest_step)


Listings = dict[_Copy, list[Checkpoint]]


def scan_all(run: Location, mirror: Location | None) -> Listings:
    """List each place that holds checkpoints.

    The mirror comes first, so that the run is as it was if work on the mirror fails.
    """
    copies: list[_Copy] = [_InMirror(mirror)] if mirror else []
    copies.append(_InMirror(run) if isinstance(run, Url) else _OnDisk(run))
    listings = {copy: copy.scan() for copy in copies}
    if not any(listings.values()):
        raise NoCheckpointError(f"there is no mmweights checkpoint in {run}")
    for copy, checkpoints in listings.items():
        if any(copy.location in (c.location, c.manifest) for c in checkpoints):
            raise CheckpointError(f"{copy.location} is one checkpoint; pass the run directory")
    if mirror and not listings[copies[0]]:  # A slip would leave the real one as it is.
        warn(f"There is no mmweights checkpoint in the mirror {mirror}.")
    return {copy: checkpoints for copy, checkpoints in listings.items() if checkpoints}


def recorded_keep_best(listings: Listings) -> int:
    """Return the most that any save asked for. Older checkpoints do not say, and count as 1."""
    headers = [c.header for checkpoints in listings.values() for c in checkpoints if c.header]
    return max((1 if h.keep_best is None else h.keep_best for h in headers), default=1)


def trainers_best(listings: Listings) -> int | None:
    """Return the step that a Trainer will load at its end, as its newest checkpoint names it."""
    everything = [checkpoint for checkpoints in listings.values() for checkpoint in checkpoints]
    for checkpoint in not_rolled_back(newest_first(everything)):
        if checkpoint.header and checkpoint.header.prefix != "step":
            with suppress(UnreadableError, ValueError):
                return best_step(json.loads(_trainer_state(checkpoint)))
    return None


def _trainer_state(checkpoint: Checkpoint) -> bytes:
    with places.open_checkpoint(checkpoint, "auto", None) as reader:
        aliases = [file.alias for file in reader.manifest.files]
        return reader.read_as_it_is(aliases.index(TRAINER_STATE)) or b""


def prune(listings: Listings, policy: Policy, dry_run: bool) -> Pruned:
    """Apply retention in each place."""
    reasons: dict[Location, str] = {}
    outcomes = {}
    freed = {}
    for copy, checkpoints in listings.items():
        kept = retention.reasons_to_keep(checkpoints, policy, copy.is_intact)
        reasons |= {checkpoint.location: reason for checkpoint, reason in kept.items() if reason}
        planned = copy.unneeded(checkpoints, policy)
        freed[copy.location] = usage.freed_by(planned) + usage.of_spare(copy.location)
        outcomes[copy] = planned if dry_run else copy.prune(policy)
    return _summary(outcomes, reasons, freed)


def roll_back(listings: Listings, step: int, dry_run: bool) -> Pruned:
    """Drop the checkpoints after a step."""
    first_step = min(c.step for checkpoints in listings.values() for c in checkpoints)
    if first_step > step:
        raise CheckpointError(f"--after {step} would leave nothing: the first step is {first_step}")
    if not _has_intact(listings, lambda other: other <= step):
        raise CheckpointError(
            f"--after {step} would leave nothing intact: every checkpoint up to that step is "
            "damaged"
        )
    _require_an_optimizer(listings, lambda other: other <= step, f"--after {step}")
    return _drop(listings, partial(later_than, step), lambda copy: copy.roll_back(step), dry_run)


def drop_steps(listings: Listings, steps: set[int], dry_run: bool) -> Pruned:
    """Drop the checkpoints of some steps, even if they are milestones or the best."""
    known = {c.step for checkpoints in listings.values() for c in checkpoints}
    if unknown := steps - known:
        listed = join_first_few(map(str, sorted(known, reverse=True)))
        raise CheckpointError(f"there is no step {min(unknown)}; the run has {listed}")
    if not _has_intact(listings, lambda other: other not in steps):
        raise CheckpointError(
            "--step would leave no intact checkpoint. To delete a whole run, remove its directory."
        )
    _require_an_optimizer(listings, lambda other: other not in steps, "--step")
    return _drop(listings, partial(of_steps, steps), lambda copy: copy.drop_steps(steps), dry_run)


def _has_intact(listings: Listings, is_kept: Callable[[int], bool]) -> bool:
    """Return whether any place has an intact checkpoint of a step that is kept."""
    return any(
        is_kept(checkpoint.step) and copy.is_intact(checkpoint)
        for copy, checkpoints in listings.items()
        for checkpoint in not_rolled_back(checkpoints)
    )


def _require_an_optimizer(listings: Listings, is_kept: Callable[[int], bool], option: str) -> None:
    """Raise if a run that has been thinned would lose the last optimizer that it has."""
    everything = [c for checkpoints in listings.values() for c in not_rolled_back(checkpoints)]
    with_optimizer = [c.step for c in everything if c.header and c.header.resumable is not False]
    has_thinned = any(checkpoint.is_thinned for checkpoint in everything)
    if has_thinned and with_optimizer and not any(map(is_kept, with_optimizer)):
        raise CheckpointError(
            f"{option} would leave nothing that can resume training: keep_optimizer has dropped "
            "the optimizers of the other steps. To go on from the weights of one, convert it to "
            "safetensors, and start a new run from that file."
        )


def _drop(
    listings: Listings,
    choose: Callable[[list[Checkpoint]], list[Checkpoint]],
    act: Callable[[_Copy], list[Checkpoint]],
    dry_run: bool,
) -> Pruned:
    """Drop whole checkpoints in each place. `choose` picks those that `act` is going to drop."""
    outcomes = {}
    freed = {}
    for copy, checkpoints in listings.items():
        planned = Removed(choose(checkpoints), [])
        freed[copy.location] = usage.freed_by(planned)
        outcomes[copy] = planned if dry_run else Removed(act(copy), [])
    return _summary(outcomes, {}, freed)


def _summary(
    outcomes: dict[_Copy, Removed], reasons: dict[Location, str], freed: dict[Location, int]
) -> Pruned:
    removed = [checkpoint for outcome in outcomes.values() for checkpoint in outcome.whole]
    thinned = [checkpoint for outcome in outcomes.values() for checkpoint in outcome.thinned]
    changed = {checkpoint.location for checkpoint in removed + thinned}
    kept = [c for copy in outcomes for c in reversed(copy.scan()) if c.location not in changed]
    return Pruned(removed, thinned, kept, reasons, freed)
