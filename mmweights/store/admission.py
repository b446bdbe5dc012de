"""Refuse a save that would cost a run something, as only `overwrite=True` may."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import CheckpointError, UnreadableError, join_first_few
from mmweights.format import contents, records
from mmweights.format.manifest import checksum
from mmweights.format.records import Header, Manifest, Shard
from mmweights.store.listing import Checkpoint, directory_name, recorded_mode
from mmweights.store.reader import read_manifest
from mmweights.store.retention import Check, passes_checks
from mmweights.store.url import Location


class Claim(NamedTuple):
    """What a save holds, and what its model has had to do with earlier checkpoints."""

    holds: frozenset[str] = frozenset()  # As `contents.held` names it.
    owned: frozenset[str] = frozenset()  # The ids of those that this model saved or loaded.
    related: frozenset[str] = frozenset()  # The same for any part of the model.


def admit(
    run: Path, found: list[Checkpoint], new: Header, claim: Claim, retires: bool, is_intact: Check
) -> None:
    guard(run, found, new, is_intact, _has_weights)
    for old in found:
        problem = old.header and old.step == new.step and _why_irreplaceable(old, new, claim)
        if problem and is_intact(old):
            raise CheckpointError(
                f"cannot save step {new.step}: {old.location} {problem}, or pass overwrite=True "
                "to replace it."
            )
    if retires and _belongs_to_another_model(found, new, claim):
        raise CheckpointError(
            f"cannot save step {new.step}: {run} holds the checkpoints of a model with other "
            "parameters, which this save would retire. Load from the run first, save to another "
            "directory, or pass overwrite=True."
        )


def guard(
    run: Location, found: list[Checkpoint], new: Header, is_intact: Check, has_weights: Check
) -> None:
    """Make the checks that need only headers, which a mirror can make too."""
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
    if new.metric is not None:
        require_mode(run, found, new.mode)


def require_mode(run: Location, found: list[Checkpoint], mode: str) -> None:
    if (recorded := recorded_mode(found)) not in (None, mode):
        raise CheckpointError(
            f"{run} ranks its checkpoints with mode={recorded!r}, and this save has mode={mode!r}. "
            "Pass the same mode, or overwrite=True to start a new ranking."
        )


def _has_weights(checkpoint: Checkpoint) -> bool:
    """People delete the optimizer's files of a finished run, and mean to keep the rest."""
    return passes_checks(checkpoint, "model")


def _is_from_this_job(old: Header, new: Header) -> bool:
    """Return whether another rank saved it, in a job whose ranks each save by themselves."""
    if not (old.writer and new.writer):
        return False
    return old.writer[0] == new.writer[0] and old.writer[1] != new.writer[1]


def _why_irreplaceable(old: Checkpoint, new: Header, claim: Claim) -> str | None:
    assert old.header
    if old.header.id not in claim.owned and not _is_from_this_job(old.header, new):
        return (
            "exists, and this model neither saved nor loaded it. Load it first, save to another "
            "step or directory"
        )
    try:
        lost = contents.held(read_manifest(old.manifest).contents) - claim.holds
    except UnreadableError:
        return None
    if lost:
        return (
            f"holds {join_first_few(sorted(lost))}, which this save lacks. Pass what is missing, "
            "save to "
            "another directory"
        )
    return None


def _belongs_to_another_model(found: list[Checkpoint], new: Header, claim: Claim) -> bool:
    headers = [c.header for c in found if c.header]
    if not headers or any(old.id in claim.related for old in headers):
        return False
    newest = headers[0]
    is_known = None not in (newest.model, new.model)
    return is_known and newest.model != new.model and not _is_from_this_job(newest, new)


def replacement(old: Checkpoint, new: Manifest, draft: Path) -> Manifest:
    """Make the checks that need the new files, and return the manifest that is to replace `old`."""
    assert old.header
    if old.header.finite and not new.header.finite and _has_weights(old):
        raise CheckpointError(
            f"cannot save step {old.step}: the parameters hold NaN or infinity, and those in "
            f"{old.location} are finite. Load them, or pass overwrite=True to replace them."
        )
    # A last save with no metric must not unseat the best.
    could_inherit = new.header.metric is None and old.header.metric is not None
    if could_inherit and _has_the_same_weights(old, new, draft):
        header = replace(new.header, metric=old.header.metric, mode=old.header.mode)
        return replace(new, header=header)
    return new


def _has_the_same_weights(old: Checkpoint, new: Manifest, draft: Path) -> bool:
    try:
        before = read_manifest(old.manifest)
        ours = _StoredWeights(new, [draft / file.name for file in new.files])
        theirs = _StoredWeights(before, [old.path / file.stored for file in before.files])
        return ours.equal(theirs)
    except (UnreadableError, FileNotFoundError):
        return False


class _StoredWeights(NamedTuple):
    """The weights of a manifest, and where its files are."""

    manifest: Manifest
    paths: list[Path]

    def shards(self) -> dict[tuple[object, ...], tuple[Shard, int]]:
        """Return each shard with its size in bytes, by all that says what those bytes mean."""
        found: dict[tuple[object, ...], tuple[Shard, int]] = {}
        for name, node in self.manifest.contents.weights.items():
            for number, row in enumerate(contents.rows(node)):
                info = self.manifest.tensors[row]
                for shard in info.shards:
                    elements = records.span(shard.shape, shard.strides)
                    key = name, number, info.dtype, shard.start, shard.shape, shard.strides
                    found[key] = shard, elements * records.ITEM_SIZES[info.dtype]
        return found

    def equal(self, other: "_StoredWeights") -> bool:
        ours, theirs = self.shards(), other.shards()
        # Recorded checksums spare the reading, but they depend on where in its file a shard lies.
        return ours.keys() == theirs.keys() and all(
            self.recorded(ours[key][0]) == other.recorded(theirs[key][0])
            or self.read(*ours[key]) == other.read(*theirs[key])
            for key in ours
        )

    def recorded(self, shard: Shard) -> tuple[int, tuple[int, ...]]:
        extent = self.manifest.files[shard.file].extent_at(shard.offset)
        return shard.offset - extent.offset, extent.checksums

    def read(self, shard: Shard, size: int) -> list[int]:
        with open(self.paths[shard.file], "rb") as file:
            file.seek(shard.offset)
            cuts = records.pieces(0, size, records.WINDOW)
            return [checksum(file.read(stop - start)) for start, stop in cuts]
