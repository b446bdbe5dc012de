"""Take checkpoints off a disk: by retention, by a roll-back, or by name."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mmweights.store import commit, fs, leftovers, listing, retention, spare
from mmweights.store.checkpoint import Checkpoint, later_than, rollback_to
from mmweights.store.request import Policy
from mmweights.store.transaction import Transaction

InUse = Callable[[Path], bool]  # Whether a checkpoint is being read, and has to stay for now.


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
        expired = [checkpoint for checkpoint in expired if not is_in_use(checkpoint.path)]
        for checkpoint in expired:
            with transaction.housekeeping(checkpoint.path):
                commit.retire(transaction, checkpoint.path, as_spare=checkpoint is expired[-1])


def retry_last_retention(run: Path, is_in_use: InUse) -> None:
    """Retire what stayed only because it was in use."""
    with suppress(OSError), Transaction(run) as transaction:
        transaction.take_lock(only_removing=True)
        apply_last_retention(transaction, is_in_use)
        transaction.warn_of_failures()


def prune(run: Path, policy: Policy) -> list[Checkpoint]:
    """Apply retention as a save would, and give back the spare. Return what went."""
    with Transaction(run) as transaction:
        transaction.take_lock(only_removing=True)
        with transaction.housekeeping(run / spare.NAME):
            spare.remove(run / spare.NAME)
        checkpoints = listing.scan(run)
        leftovers.clear(transaction, checkpoints)
        expired = retention.expired(checkpoints, policy, transaction.known.verified.is_intact)
        for checkpoint in expired:
            with transaction.housekeeping(checkpoint.path):
                commit.retire(transaction, checkpoint.path)
        if transaction.failures:
            raise transaction.failures[0]
        return expired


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
