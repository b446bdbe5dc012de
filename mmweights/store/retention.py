"""Which checkpoints a run keeps."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import UnreadableError
from mmweights.store import fs, listing
from mmweights.store.listing import Checkpoint, best_first, is_ours
from mmweights.store.reader import Reader, has_optimizer

Check = Callable[[Checkpoint], bool]


def passes_checks(checkpoint: Checkpoint, role: str | None = None) -> bool:
    """Read every byte of a checkpoint's files, or of those with one role."""
    try:
        with Reader(checkpoint.manifest) as reader:
            files = enumerate(reader.manifest.files)
            return not reader.find_damage(n for n, file in files if role in (None, file.role))
    except (UnreadableError, PermissionError):
        return False


class Rolling(NamedTuple):
    """How a Checkpointer thins out the saves that it makes of its own accord."""

    includes_this_save: bool
    keep: int = 3


@dataclass(frozen=True)
class Policy:
    keep: int | None = None
    keep_best: int = 1
    keep_every: int | None = None
    protected: int | None = None  # A step that the caller needs.
    rolling: Rolling | None = None

    @property
    def retires(self) -> bool:
        return self.keep is not None or self.rolling is not None

    def is_milestone(self, step: int) -> bool:
        return bool(self.keep_every and step % self.keep_every == 0)


Sweep = Callable[[Path, int, Policy], None]  # Deletes, from a run, what a trainer's limit covers.


@dataclass(frozen=True)
class Rule:
    """The retention that one save asked for."""

    step: int
    policy: Policy
    sweep: Sweep | None


class Verified(dict[str, list[object]]):
    """The checkpoints that this process wrote or checked, so that a save need not read them."""

    def add(self, directory: Path) -> None:
        self[directory.name] = _stamp(directory)

    def is_intact(self, checkpoint: Checkpoint) -> bool:
        stamp = self.get(checkpoint.path.name)
        return bool(stamp and stamp == _stamp(checkpoint.path)) or self.recheck(checkpoint)

    def recheck(self, checkpoint: Checkpoint) -> bool:
        self.pop(checkpoint.path.name, None)
        if intact := passes_checks(checkpoint):
            self.add(checkpoint.path)
        return intact


def _stamp(directory: Path) -> list[object]:
    names = (n for n in fs.list_directory(directory) if is_ours(n) or n.endswith(".safetensors"))
    files = ((name, fs.stat(directory / name)) for name in names)
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns) for name, s in files if s]


def expired(found: list[Checkpoint], policy: Policy, is_intact: Check) -> list[Checkpoint]:
    """The checkpoints that the run no longer needs, oldest first."""
    kept = reasons_to_keep(found, policy, is_intact)
    return [checkpoint for checkpoint in reversed(found) if checkpoint not in kept]


def reasons_to_keep(
    found: list[Checkpoint], policy: Policy, is_intact: Check
) -> dict[Checkpoint, str]:
    """Return the checkpoints that stay. The reason is empty for those that `keep` itself covers."""
    reasons = {c: "it is a link" for c in found if c.is_link}
    reasons |= {c: "its manifest cannot be read" for c in found if not c.header}
    own = [c for c in found if c not in reasons]
    valid = not_rolled_back(own)
    counted, count = valid, policy.keep or len(valid)
    if policy.rolling:
        counted, count = [c for c in valid if c.header and c.header.rolling], policy.rolling.keep
        reasons |= {c: "" for c in valid if c.header and not c.header.rolling}
    reasons |= dict.fromkeys(counted[:count], "")

    def keep(checkpoints: Iterable[Checkpoint], reason: str) -> None:
        for checkpoint in checkpoints:
            reasons.setdefault(checkpoint, reason)

    if len(counted) > count:
        short = f"damaged ones do not count, and fewer than {count} later ones are intact"
        keep(_until_intact(counted, count, is_intact), short)
    keep((c for c in own if _is_milestone(c, policy)), "it is a milestone")
    keep((c for c in own if c.step == policy.protected), "the trainer needs it")
    if any(c not in reasons for c in valid):
        keep(_until_intact(best_first(valid), policy.keep_best, is_intact), "it is among the best")
        finite = (c for c in valid if c.header and c.header.finite)
        keep(_until_intact(finite, 1, is_intact), "no later intact one has finite weights")
        diverged = listing.diverged(valid)
        resumable = (c for c in valid if c not in diverged and _has_optimizer(c))
        keep(_until_intact(resumable, 1, is_intact), "no later one can resume training")
    return reasons


def _is_milestone(checkpoint: Checkpoint, policy: Policy) -> bool:
    was_saved_as_one = bool(checkpoint.header and checkpoint.header.milestone)
    return was_saved_as_one or policy.is_milestone(checkpoint.step)


def _has_optimizer(checkpoint: Checkpoint) -> bool:
    assert checkpoint.header
    if checkpoint.header.resumable is not None:
        return checkpoint.header.resumable
    # An older header does not say. In a mirror, finding out would take a download.
    return bool(checkpoint.mirror) or _lists_optimizer(checkpoint.manifest, checkpoint.header.id)


@lru_cache(4096)
def _lists_optimizer(manifest: Path, checkpoint_id: str) -> bool:
    return has_optimizer(manifest)


def _until_intact(ranked: Iterable[Checkpoint], count: int, check: Check) -> Iterator[Checkpoint]:
    """Yield the head of a ranking that holds `count` intact checkpoints, damaged ones included."""
    rest = iter(ranked)
    intact, checkpoint = 0, next(rest, None)
    while checkpoint and intact < count:
        yield checkpoint
        following = next(rest, None)
        # The last has none to make way for. With many to fall back on, a large `keep` need not
        # have the whole run read. One that is unreadable now must not have another retired.
        with suppress(OSError):
            intact += not following or intact >= listing.RECENT or check(checkpoint)
        checkpoint = following


def after(found: list[Checkpoint], step: int) -> list[Checkpoint]:
    """What a roll-back drops. Oldest first, so that until the last is gone a load is as before."""
    return [c for c in reversed(found) if c.step > step]


def rolled_back(found: list[Checkpoint]) -> list[Checkpoint]:
    """Those that a roll-back dropped, and that a mirror, a Trainer or a kill has left behind."""
    marks = {c.header.rollbacks: c.header for c in found if c.header and c.header.rollbacks}
    return [c for c in found if c.header and any(h.undoes(c.header) for h in marks.values())]


def not_rolled_back(found: list[Checkpoint]) -> list[Checkpoint]:
    """Those that no roll-back has dropped."""
    undone = set(rolled_back(found))
    return [c for c in found if c not in undone]
