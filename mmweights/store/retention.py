"""Which checkpoints a run keeps, and which of those keep their optimizers.

A checkpoint expires unless a rule in `reasons_to_keep` keeps it. A save asks only if its policy
`retires`, so a setting that can make a checkpoint expire belongs in that property too.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from mmweights.store.checkpoint import (
    RECENT,
    Checkpoint,
    best_first,
    diverged,
    finite,
    not_rolled_back,
)
from mmweights.store.manifests import has_optimizer
from mmweights.store.request import Policy

Check = Callable[[Checkpoint], bool]


def expired(checkpoints: list[Checkpoint], policy: Policy, is_intact: Check) -> list[Checkpoint]:
    """Return the checkpoints that the run no longer needs, oldest first."""
    if policy.count is None:
        return []
    kept = reasons_to_keep(checkpoints, policy, is_intact)
    return [checkpoint for checkpoint in reversed(checkpoints) if checkpoint not in kept]


def reasons_to_keep(
    checkpoints: list[Checkpoint], policy: Policy, is_intact: Check
) -> dict[Checkpoint, str]:
    """Return the checkpoints that stay. The reason is empty for those that `keep` itself covers."""
    reasons: dict[Checkpoint, str] = {}

    def keep(chosen: Iterable[Checkpoint], reason: str) -> None:
        for checkpoint in chosen:
            reasons.setdefault(checkpoint, reason)

    keep((c for c in checkpoints if not c.header), "its manifest cannot be read")
    keep((c for c in checkpoints if c.is_link), "it is a link")
    removable = [checkpoint for checkpoint in checkpoints if checkpoint not in reasons]
    loadable = not_rolled_back(removable)
    counted, count = _counted(loadable, policy)
    beyond_count = set(counted[count:])
    keep((c for c in loadable if c not in beyond_count), "")
    if beyond_count:
        too_few = f"damaged ones do not count, and fewer than {count} later ones are intact"
        keep(_until_intact(counted, count, is_intact), too_few)
    keep((c for c in removable if is_milestone(c, policy)), "it is a milestone")
    keep((c for c in removable if c.step == policy.protected), "the trainer needs it")
    if all(checkpoint in reasons for checkpoint in loadable):
        return reasons  # Nothing is left for the other rules to keep, and they may have to read.
    keep(_until_intact(best_first(loadable), policy.keep_best, is_intact), "it is among the best")
    keep(_until_intact(finite(loadable), 1, is_intact), "no later intact one has finite weights")
    keep(_until_intact(_resumable(loadable), 1, is_intact), "no later one can resume training")
    return reasons


def to_thin(checkpoints: list[Checkpoint], policy: Policy, is_intact: Check) -> list[Checkpoint]:
    """Return those that are to have no optimizer, oldest first. Some may have none already."""
    if policy.keep_optimizer is None:
        return []
    candidates = not_rolled_back([c for c in checkpoints if c.header and not c.is_link])
    with_optimizer = list(filter(_has_optimizer, candidates))
    kept = set(_until_intact(with_optimizer, policy.keep_optimizer, is_intact))
    if len(kept) < len(with_optimizer):  # Otherwise there is no need to read any.
        kept.update(_until_intact(finite(with_optimizer), 1, is_intact))
    dropped = set(with_optimizer) - kept
    # A thinning that was killed has left its files.
    return [c for c in reversed(candidates) if c in dropped or c.is_thinned]


def _counted(checkpoints: list[Checkpoint], policy: Policy) -> tuple[list[Checkpoint], int]:
    """Return the checkpoints that the policy counts, and how many of those it keeps."""
    if policy.rolling:
        checkpoints = [c for c in checkpoints if c.header and c.header.rolling]
    return checkpoints, policy.count or len(checkpoints)


def is_milestone(checkpoint: Checkpoint, policy: Policy) -> bool:
    was_saved_as_one = bool(checkpoint.header and checkpoint.header.milestone)
    return was_saved_as_one or policy.is_milestone(checkpoint.step)


def _resumable(checkpoints: list[Checkpoint]) -> Iterator[Checkpoint]:
    unfit = diverged(checkpoints)
    return (c for c in checkpoints if c not in unfit and _has_optimizer(c))


def _has_optimizer(checkpoint: Checkpoint) -> bool:
    assert checkpoint.header
    if checkpoint.header.resumable is not None:
        return checkpoint.header.resumable
    # An older header does not say. In a mirror, finding out would take a download.
    return bool(checkpoint.mirror) or _lists_optimizer(checkpoint.manifest, checkpoint.header.id)


@lru_cache(4096)
def _lists_optimizer(manifest: Path, checkpoint_id: str) -> bool:
    """Read a manifest only once. The id tells a later checkpoint at the same path from this one."""
    return has_optimizer(manifest)


def _until_intact(
    ranked: Iterable[Checkpoint], count: int, is_intact: Check
) -> Iterator[Checkpoint]:
    """Yield the head of a ranking that holds `count` intact checkpoints, damaged ones included."""
    intact_count = 0
    previous = None
    for checkpoint in ranked:
        # Each is checked only now, when the answer decides whether another has to stay.
        if previous:
            with suppress(OSError):  # One that is unreadable now must not have another retired.
                # With many to fall back on, a large `keep` need not have the whole run read.
                if intact_count >= RECENT or is_intact(previous):
                    intact_count += 1
        if intact_count >= count:
            return
        yield checkpoint
        previous = checkpoint
