"""Which saves a run accepts, and which checkpoints it keeps."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from mmweights.errors import CheckpointError, UnreadableError, warn
from mmweights.format.records import Header
from mmweights.store import fs, listing
from mmweights.store.listing import Checkpoint, best_first, directory_name, is_ours, recorded_mode
from mmweights.store.reader import Reader, has_optimizer
from mmweights.store.url import Location

Check = Callable[[Checkpoint], bool]


def _passes_checks(checkpoint: Checkpoint, role: str | None = None) -> bool:
    """Read every byte of a checkpoint's files, or of those with one role."""
    try:
        with Reader(checkpoint.manifest) as reader:
            files = enumerate(reader.manifest.files)
            return not reader.find_damage(n for n, file in files if role in (None, file.role))
    except (UnreadableError, PermissionError):
        return False


@dataclass(frozen=True)
class Policy:
    keep: int | None = None
    keep_best: int = 1
    keep_every: int | None = None
    protected: int | None = None  # A step that the caller needs.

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
        if intact := _passes_checks(checkpoint):
            self.add(checkpoint.path)
        return intact


def _stamp(directory: Path) -> list[object]:
    names = (n for n in fs.list_directory(directory) if is_ours(n) or n.endswith(".safetensors"))
    files = ((name, fs.stat(directory / name)) for name in names)
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns) for name, s in files if s]


def _has_weights(checkpoint: Checkpoint) -> bool:
    """People delete the optimizer's files of a finished run, and mean to keep the rest."""
    return _passes_checks(checkpoint, "model")


def admit(
    run: Path, found: list[Checkpoint], new: Header, with_optimizer: bool, verified: Verified
) -> None:
    """Refuse a save that would cost the run something, as only `overwrite=True` may."""
    guard(run, found, new, verified.recheck, _has_weights)
    _warn_of_losses(run, found, new, with_optimizer)


def guard(
    run: Location, found: list[Checkpoint], new: Header, is_intact: Check, has_weights: Check
) -> None:
    assert new.step is not None
    for old in found:
        if not old.header:
            continue
        clashes = old.path.name == directory_name(new.step, new.prefix) and old.step != new.step
        # A converted checkpoint does not know its model.
        other = old.header.model not in (None, new.model)
        if old.step > new.step and (has_weights(old) if other else is_intact(old)):
            raise CheckpointError(
                f"cannot save step {new.step}: {run} already holds step {old.step}. Save a new run "
                "to another directory, or pass overwrite=True to drop the later checkpoints."
            )
        if (clashes or (other and old.step == new.step)) and has_weights(old):
            raise CheckpointError(
                f"cannot save step {new.step}: {old.location} holds a different "
                f"{'step' if clashes else 'model'}. Save several models in one call, as in "
                "save_flat({'gen': gen, 'disc': disc}, {'gen': opt_g, 'disc': opt_d}), use another "
                "directory, or pass overwrite=True to replace it."
            )
    mode = recorded_mode(found)
    if new.metric is not None and mode not in (None, new.mode):
        raise CheckpointError(
            f"{run} ranks its checkpoints with mode={mode!r}, and this save has mode={new.mode!r}. "
            "Pass the same mode, or overwrite=True to start a new ranking."
        )


def _warn_of_losses(run: Path, found: list[Checkpoint], new: Header, with_optimizer: bool) -> None:
    assert new.step is not None
    if not with_optimizer and any(c.step == new.step and has_optimizer(c.manifest) for c in found):
        warn(
            f"Step {new.step} of {run} has optimizer state, and is being replaced by a save that "
            "has none. Pass opt, or save the weights alone to another directory."
        )
    # Not refused: a model may gain or lose layers as it trains.
    newest = next((c.header for c in found if c.header and c.step < new.step), None)
    known = newest and None not in (new.model, newest.model)
    if newest and known and newest.model != new.model and newest.names != new.names:
        warn(
            f"{run} holds checkpoints of a model with other parameters, which retention will "
            "delete like any others. Save a new model to another directory."
        )


def _until_intact(ranked: list[Checkpoint], count: int, is_intact: Check) -> Iterable[Checkpoint]:
    """The head of a ranking that holds `count` intact checkpoints, damaged ones included."""
    if len(ranked) <= count:
        yield from ranked
        return
    intact = 0
    for checkpoint in ranked:
        if intact == count:
            return
        yield checkpoint
        try:
            # With that many to fall back on, a large `keep` need not have the whole run read.
            intact += intact >= listing.RECENT or is_intact(checkpoint)
        except OSError:
            continue  # Unreadable now, so nothing may be retired on its account.


def expired(found: list[Checkpoint], policy: Policy, is_intact: Check) -> list[Checkpoint]:
    """The checkpoints that the run no longer needs, oldest first."""
    # A link is not ours to remove, nor is a directory with no readable manifest.
    own = [c for c in found if c.header and not c.is_link]
    valid = standing(own)
    kept = set(_until_intact(valid, policy.keep or len(valid), is_intact))
    if len(kept) < len(valid):
        kept.update(_until_intact(best_first(valid), policy.keep_best, is_intact))
        kept.update(_until_intact([c for c in valid if c.header and c.header.finite], 1, is_intact))
    kept.update(c for c in own if (c.header and c.header.milestone) or policy.is_milestone(c.step))
    return [c for c in reversed(own) if c not in kept and c.step != policy.protected]


def after(found: list[Checkpoint], step: int) -> list[Checkpoint]:
    """What a roll-back drops. Oldest first, so that until the last is gone a load is as before."""
    return [c for c in reversed(found) if c.step > step]


def rolled_back(found: list[Checkpoint]) -> list[Checkpoint]:
    """Those that a roll-back dropped, and that a mirror, a Trainer or a kill has left behind."""
    marks = {c.header.rollbacks: c.header for c in found if c.header and c.header.rollbacks}
    return [c for c in found if c.header and any(h.undoes(c.header) for h in marks.values())]


def standing(found: list[Checkpoint]) -> list[Checkpoint]:
    """Those that no roll-back has dropped."""
    undone = set(rolled_back(found))
    return [c for c in found if c not in undone]
