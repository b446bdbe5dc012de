"""Refuse a save that would cost a run something, as only `overwrite=True` may."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mmweights.errors import CheckpointError, UnreadableError, join_first_few
from mmweights.format import contents
from mmweights.format.records import Header, Manifest
from mmweights.store.checkpoint import Checkpoint, directory_name, recorded_mode
from mmweights.store.manifests import read_manifest
from mmweights.store.request import Provenance, SaveRequest
from mmweights.store.retention import Check
from mmweights.store.same_weights import has_same_weights
from mmweights.store.url import Location
from mmweights.store.verified import passes_checks


@dataclass(frozen=True)
class Copy:
    """The checkpoints of a run that one place holds, and the ways to look into them."""

    location: Location
    checkpoints: list[Checkpoint]  # Newest first, without those that were rolled back.
    is_intact: Check
    has_weights: Check  # Whether those are intact. People delete a finished run's optimizer files.
    read_manifest: Callable[[Checkpoint], Manifest]

    @staticmethod
    def on_disk(run: Path, checkpoints: list[Checkpoint], is_intact: Check) -> "Copy":
        return Copy(
            run,
            checkpoints,
            is_intact,
            has_weights=lambda checkpoint: passes_checks(checkpoint, "model"),
            read_manifest=lambda checkpoint: read_manifest(checkpoint.manifest),
        )

    def at_step(self, step: int | None) -> Checkpoint | None:
        return next((c for c in self.checkpoints if c.header and c.step == step), None)


def admit(copies: list[Copy], new: Header, request: SaveRequest) -> None:
    """Make all the checks that need no new files, against each copy of a run. Its disk is first."""
    for copy in copies:
        check_headers(copy, new)
        _check_replacement(copy, new, request.provenance)
    # A run's mode and model are those of its disk, as a mirror may be behind.
    ranked = next((copy for copy in copies if recorded_mode(copy.checkpoints)), None)
    if ranked and new.metric is not None:
        require_mode(ranked.location, ranked.checkpoints, new.mode)
    first = next((copy for copy in copies if copy.checkpoints), None)
    if first and request.policy.retires and _is_another_model(first, new, request.provenance):
        raise CheckpointError(
            f"cannot save step {new.step}: {first.location} holds the checkpoints of a model with "
            "other parameters, which this save would retire. Load from the run first, save to "
            "another directory, or pass overwrite=True."
        )


def _check_replacement(copy: Copy, new: Header, provenance: Provenance) -> None:
    for old in copy.checkpoints:
        if old.header and old.step == new.step:
            problem = _why_irreplaceable(copy, old, new, provenance)
            if problem and copy.is_intact(old):
                raise CheckpointError(
                    f"cannot save step {new.step}: {old.location} {problem}, or pass "
                    "overwrite=True to replace it."
                )


def check_headers(copy: Copy, new: Header) -> None:
    """Refuse a save that would precede a checkpoint, or take the place of another model's."""
    assert new.step is not None
    for old in copy.checkpoints:
        if not old.header:
            continue
        # A converted checkpoint does not know its model.
        is_other_model = old.header.model not in (None, new.model)
        is_worth_keeping = copy.has_weights if is_other_model else copy.is_intact
        if old.step > new.step and is_worth_keeping(old):
            raise CheckpointError(
                f"cannot save step {new.step}: {copy.location} already holds step {old.step}. Save "
                "a new run to another directory, or pass overwrite=True to drop the later "
                "checkpoints."
            )
        if old.step == new.step:
            clash = "model" if is_other_model else None
        else:
            clash = "step" if old.path.name == directory_name(new.step, new.prefix) else None
        if clash and copy.has_weights(old):
            raise CheckpointError(
                f"cannot save step {new.step}: {old.location} holds a different {clash}. Save "
                "several models in one call, as in save_flat({'gen': gen, 'disc': disc}, "
                "{'gen': opt_g, 'disc': opt_d}), use another directory, or pass overwrite=True to "
                "replace it."
            )


def require_mode(run: Location, checkpoints: list[Checkpoint], mode: str) -> None:
    recorded = recorded_mode(checkpoints)
    if recorded not in (None, mode):
        raise CheckpointError(
            f"{run} ranks its checkpoints with mode={recorded!r}, and this save has mode={mode!r}. "
            "Pass the same mode, or overwrite=True to start a new ranking."
        )


def replacement(copy: Copy, old: Checkpoint, new: Manifest, draft: Path) -> Manifest:
    """Make the checks that need the new files, and return the manifest that is to replace `old`."""
    assert old.header
    if old.header.finite and not new.header.finite and copy.has_weights(old):
        raise CheckpointError(
            f"cannot save step {old.step}: the parameters hold NaN or infinity, and those in "
            f"{old.location} are finite. Load them, or pass overwrite=True to replace them."
        )
    # A last save with no metric must not unseat the best.
    if new.header.metric is None and old.header.metric is not None:
        with suppress(UnreadableError, FileNotFoundError):
            if has_same_weights(copy.read_manifest(old), new, draft):
                header = replace(new.header, metric=old.header.metric, mode=old.header.mode)
                return replace(new, header=header)
    return new


def is_own(old: Header, new: Header, provenance: Provenance) -> bool:
    """Return whether this model saved or loaded a checkpoint, or a replica of it saved that."""
    return old.id in provenance.owned or old.is_peer_of(new)


def _why_irreplaceable(
    copy: Copy, old: Checkpoint, new: Header, provenance: Provenance
) -> str | None:
    assert old.header
    if not is_own(old.header, new, provenance):
        return (
            "exists, and this model neither saved nor loaded it. Load it first, save to another "
            "step or directory"
        )
    try:
        lost = contents.held(copy.read_manifest(old).contents) - provenance.holds
    except UnreadableError:
        return None
    if lost:
        return (
            f"holds {join_first_few(sorted(lost))}, which this save lacks. Pass what is missing, "
            "save to another directory"
        )
    return None


def _is_another_model(copy: Copy, new: Header, provenance: Provenance) -> bool:
    headers = [checkpoint.header for checkpoint in copy.checkpoints if checkpoint.header]
    if not headers or any(old.id in provenance.related for old in headers):
        return False
    newest = headers[0]
    is_known = None not in (newest.model, new.model)
    return is_known and newest.model != new.model and not newest.is_peer_of(new)
