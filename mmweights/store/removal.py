"""Take checkpoints, or their optimizers, off a disk: by retention, by a roll-back, or by name."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import UnreadableError
from mmweights.format import thinning
from mmweights.store import commit, fs, leftovers, listing, retention, spare
from mmweights.store.checkpoint import Checkpoint, later_than, of_steps, rollback_to, without
from mmweights.store.manifests import read_manifest
from mmweights.store.request import Policy
from mmweights.store.transaction import Transaction

InUse = Callable[[Path], bool]  # Whether a checkpoint is being read, and has to stay for now.


class Removed(NamedTuple):
    """The checkpoints that went, and those that lost their optimizers. Each is oldest first."""

    whole: list[Checkpoint]
    thinned: list[Checkpoint]


def apply_last_retention(transaction: Transaction, is_in_use: InUse) -> None:
    """Retire what the run's latest save does not keep. The last to go becomes the spare."""
    known = transaction.known
    if not known.last_retention or not known.last_retention.policy.retires:
        return
    step, policy = known.last_retention
    with transaction.housekeeping(transaction.directory):
        checkpoints = known.history.scan(transaction.directory)
        # Any that are later are damaged, and must not count against the new one.
        earlier = [checkpoint for checkpoint in checkpoints if checkpoint.step <= step]
        expired = retention.expired(earlier, policy, known.verified.is_intact)
        retiring = [checkpoint for checkpoint in expired if not is_in_use(checkpoint.path)]
        for checkpoint in retiring:
            with transaction.housekeeping(checkpoint.path):
                commit.retire(transaction, checkpoint.path, as_spare=checkpoint is retiring[-1])
        to_thin = retention.to_thin(without(earlier, expired), policy, known.verified.is_intact)
        to_thin = [c for c in to_thin if c.id not in known.thinned_ids and not is_in_use(c.path)]
        for checkpoint in to_thin:
            _thin(transaction, checkpoint, as_spare=checkpoint is to_thin[-1])


def _thin(transaction: Transaction, checkpoint: Checkpoint, as_spare: bool = False) -> bool:
    """Drop a checkpoint's optimizer, all at once. Return whether that deleted any file."""
    known = transaction.known
    path = checkpoint.path
    with transaction.housekeeping(path), suppress(UnreadableError):
        known.history.forget(path)
        names = thinning.optimizer_files(fs.list_directory(path))
        if names or not checkpoint.is_thinned:
            was_trusted = known.verified.is_trusted(path)
            old = read_manifest(checkpoint.manifest)
            new = thinning.without_optimizers(old)
            if len(new.files) < len(old.files):
                commit.replace_manifest(transaction, path, new)
            names = sorted(set(names) - {file.stored for file in new.files})
            is_locked = bool(transaction.lock and transaction.lock.held)
            commit.drop_files(path, names, as_spare and is_locked)
            if was_trusted:
                known.verified.trust(path)
        known.thinned_ids.add(checkpoint.id)
        return bool(names)
    return False


def retry_last_retention(run: Path, is_in_use: InUse) -> None:
    """Retire what stayed only because it was in use."""
    with suppress(OSError), Transaction(run) as transaction:
        transaction.take_lock(only_removing=True)
        apply_last_retention(transaction, is_in_use)
        transaction.warn_of_failures()


def prune(run: Path, policy: Policy) -> Removed:
    """Apply retention as a save would, and give back the spare."""
    with Transaction(run) as transaction:
        transaction.take_lock(only_removing=True)
        with transaction.housekeeping(run / spare.NAME):
            spare.remove(run / spare.NAME)
        checkpoints = listing.scan(run)
        leftovers.clear(transaction, checkpoints)
        is_intact = transaction.known.verified.is_intact
        expired = retention.expired(checkpoints, policy, is_intact)
        for checkpoint in expired:
            with transaction.housekeeping(checkpoint.path):
                commit.retire(transaction, checkpoint.path)
        to_thin = retention.to_thin(without(checkpoints, expired), policy, is_intact)
        thinned = [checkpoint for checkpoint in to_thin if _thin(transaction, checkpoint)]
        if transaction.failures:
            raise transaction.failures[0]
        return Removed(expired, thinned)


def drop_steps(run: Path, steps: set[int]) -> list[Checkpoint]:
    """Retire the checkpoints of some steps, whatever retention would say. Return them."""
    with Transaction(run) as transaction:
        transaction.take_lock(only_removing=True)
        dropped = of_steps(steps, listing.scan(run))
        for checkpoint in dropped:
            commit.retire(transaction, checkpoint.path)
        if transaction.failures:
            raise transaction.failures[0]
        return dropped


def roll_back(run: Path, step: int) -> list[Checkpoint]:
    """Drop the checkpoints after a step, also from any copy of the run. Return those here."""
    with Transaction(run) as transaction:
        transaction.take_lock(only_removing=True)
        checkpoints = listing.scan(run)
        rollback = rollback_to(step, time.time(), checkpoints)
        with suppress(OSError):  # A full disk has room for the mark only afterwards.
            commit.mark_rollbacks(transaction, [rollback])
        later = later_than(step, checkpoints)
        for checkpoint in later:
            commit.retire(transaction, checkpoint.path)
        commit.mark_rollbacks(transaction, [rollback])
        transaction.warn_of_failures()
        return later


def remove(checkpoint: Path) -> None:
    """Take away a checkpoint with no run around it, all at once, or a file or a link."""
    if not fs.stat(checkpoint, follow=False):
        return
    with Transaction(checkpoint.parent, only=checkpoint.name) as transaction:
        with transaction.housekeeping(checkpoint):
            transaction.take_lock(only_removing=True)
            leftovers.clear(transaction, [])
            commit.retire(transaction, checkpoint)
        transaction.warn_of_failures()
