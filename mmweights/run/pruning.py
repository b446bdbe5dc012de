"""Thin out a run, or roll it back, on its disk and in its mirror alike."""

import json
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import CheckpointError, NoCheckpointError, UnreadableError, warn
from mmweights.format.side_files import TRAINER_STATE, best_step
from mmweights.mirror import removal as mirror_removal
from mmweights.mirror.remote import Mirror, step_of
from mmweights.run import places
from mmweights.store import listing, removal, retention
from mmweights.store.checkpoint import (
    Checkpoint,
    later_than,
    newest_first,
    not_rolled_back,
    rollback_to,
)
from mmweights.store.directory import KnownDirectory
from mmweights.store.request import Policy
from mmweights.store.url import Location, Url


class Pruned(NamedTuple):
    """What went, or would go in a dry run, and what stays. Each is oldest first."""

    removed: list[Checkpoint]
    kept: list[Checkpoint]
    reasons: dict[Location, str]  # For those that stay although `keep` does not cover them.


class _Copy(ABC):
    """One of the places that hold a run."""

    def __init__(self, location: Location) -> None:
        self.location = location

    @abstractmethod
    def scan(self) -> list[Checkpoint]: ...

    @abstractmethod
    def is_intact(self, checkpoint: Checkpoint) -> bool: ...

    @abstractmethod
    def prune(self, policy: Policy, dry_run: bool) -> list[Checkpoint]: ...

    @abstractmethod
    def roll_back(self, step: int) -> list[Checkpoint]: ...


class _OnDisk(_Copy):
    location: Path

    def scan(self) -> list[Checkpoint]:
        return listing.locate(self.location)

    def is_intact(self, checkpoint: Checkpoint) -> bool:
        return KnownDirectory.at(self.location).verified.is_intact(checkpoint)

    def prune(self, policy: Policy, dry_run: bool) -> list[Checkpoint]:
        if dry_run:
            return retention.expired(listing.scan(self.location), policy, self.is_intact)
        return removal.prune(self.location, policy)

    def roll_back(self, step: int) -> list[Checkpoint]:
        return removal.roll_back(self.location, step)


class _InMirror(_Copy):
    def scan(self) -> list[Checkpoint]:
        return Mirror.at(self.location).scan()

    def is_intact(self, checkpoint: Checkpoint) -> bool:
        return places.is_complete(checkpoint)

    def prune(self, policy: Policy, dry_run: bool) -> list[Checkpoint]:
        checkpoints = self.scan()
        expired = mirror_removal.expired(checkpoints, policy, self.is_intact)
        if not dry_run:
            self._retire(expired, checkpoints[0].step)
        return expired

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
    reasons: dict[Location, str] = {}
    removed = []
    for copy, checkpoints in listings.items():
        kept = retention.reasons_to_keep(checkpoints, policy, copy.is_intact)
        reasons |= {checkpoint.location: reason for checkpoint, reason in kept.items() if reason}
        removed += copy.prune(policy, dry_run)
    return Pruned(removed, _remaining(listings, removed), reasons)


def roll_back(listings: Listings, step: int, dry_run: bool) -> Pruned:
    _require_something_left(listings, step)
    removed = []
    for copy, checkpoints in listings.items():
        removed += later_than(step, checkpoints) if dry_run else copy.roll_back(step)
    return Pruned(removed, _remaining(listings, removed), {})


def _require_something_left(listings: Listings, step: int) -> None:
    first_step = min(c.step for checkpoints in listings.values() for c in checkpoints)
    if first_step > step:
        raise CheckpointError(f"--after {step} would leave nothing: the first step is {first_step}")
    for copy, checkpoints in listings.items():
        if any(
            checkpoint.step <= step and copy.is_intact(checkpoint)
            for checkpoint in not_rolled_back(checkpoints)
        ):
            return
    raise CheckpointError(
        f"--after {step} would leave nothing intact: every checkpoint up to that step is damaged"
    )


def _remaining(listings: Listings, removed: list[Checkpoint]) -> list[Checkpoint]:
    gone = {checkpoint.location for checkpoint in removed}
    remaining = []
    for copy in listings:
        remaining += [c for c in reversed(copy.scan()) if c.location not in gone]
    return remaining
