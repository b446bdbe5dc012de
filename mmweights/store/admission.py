"""Refuse a save that would cost a run something, as only `overwrite=True` may."""

from dataclasses import replace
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


def admit(
    run: Path, checkpoints: list[Checkpoint], new: Header, request: SaveRequest, is_intact: Check
) -> None:
    """Make all the checks that can be made before the new checkpoint's files are written."""
    check_can_save(run, checkpoints, new, is_intact, _has_weights)
    for old in checkpoints:
        if old.header and old.step == new.step:
            problem = _why_irreplaceable(old, new, request.provenance)
            if problem and is_intact(old):
                raise CheckpointError(
                    f"cannot save step {new.step}: {old.location} {problem}, or pass "
                    "overwrite=True to replace it."
                )
    if request.policy.retires and _belongs_to_another_model(checkpoints, new, request.provenance):
        raise CheckpointError(
            f"cannot save step {new.step}: {run} holds the checkpoints of a model with other "
            "parameters, which this save would retire. Load from the run first, save to another "
            "directory, or pass overwrite=True."
        )


def check_can_save(
    run: Location, checkpoints: list[Checkpoint], new: Header, is_intact: Check, has_weights: Check
) -> None:
    """Make the checks that need only headers, and so can be made of any copy of a run."""
    assert new.step is not None
    for old in checkpoints:
        if not old.header:
            continue
        # A converted checkpoint does not know its model.
        is_other_model = old.header.model not in (None, new.model)
        is_worth_keeping = has_weights if is_other_model else is_intact
        if old.step > new.step and is_worth_keeping(old):
            raise CheckpointError(
                f"cannot save step {new.step}: {run} already holds step {old.step}. Save a new run "
                "to another directory, or pass overwrite=True to drop the later checkpoints."
            )
        if old.step == new.step:
            clash = "model" if is_other_model else None
        else:
            clash = "step" if old.path.name == directory_name(new.step, new.prefix) else None
        if clash and has_weights(old):
            raise CheckpointError(
                f"cannot save step {new.step}: {old.location} holds a different {clash}. Save "
                "several models in one call, as in save_flat({'gen': gen, 'disc': disc}, "
                "{'gen': opt_g, 'disc': opt_d}), use another directory, or pass overwrite=True to "
                "replace it."
            )
    if new.metric is not None:
        require_mode(run, checkpoints, new.mode)


def require_mode(run: Location, checkpoints: list[Checkpoint], mode: str) -> None:
    recorded = recorded_mode(checkpoints)
    if recorded not in (None, mode):
        raise CheckpointError(
            f"{run} ranks its checkpoints with mode={recorded!r}, and this save has mode={mode!r}. "
            "Pass the same mode, or overwrite=True to start a new ranking."
        )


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
    if could_inherit and has_same_weights(old, new, draft):
        header = replace(new.header, metric=old.header.metric, mode=old.header.mode)
        return replace(new, header=header)
    return new


def _has_weights(checkpoint: Checkpoint) -> bool:
    """Return whether the weights are intact. People delete a finished run's optimizer files."""
    return passes_checks(checkpoint, "model")


def _is_from_this_job(old: Header, new: Header) -> bool:
    """Return whether another rank saved it, in a job whose ranks each save by themselves."""
    if not (old.writer and new.writer):
        return False
    old_job, old_rank, _ = old.writer
    new_job, new_rank, _ = new.writer
    return old_job == new_job and old_rank != new_rank


def _why_irreplaceable(old: Checkpoint, new: Header, provenance: Provenance) -> str | None:
    assert old.header
    if old.header.id not in provenance.owned and not _is_from_this_job(old.header, new):
        return (
            "exists, and this model neither saved nor loaded it. Load it first, save to another "
            "step or directory"
        )
    try:
        lost = contents.held(read_manifest(old.manifest).contents) - provenance.holds
    except UnreadableError:
        return None
    if lost:
        return (
            f"holds {join_first_few(sorted(lost))}, which this save lacks. Pass what is missing, "
            "save to another directory"
        )
    return None


def _belongs_to_another_model(
    checkpoints: list[Checkpoint], new: Header, provenance: Provenance
) -> bool:
    headers = [checkpoint.header for checkpoint in checkpoints if checkpoint.header]
    if not headers or any(old.id in provenance.related for old in headers):
        return False
    newest = headers[0]
    is_known = None not in (newest.model, new.model)
    return is_known and newest.model != new.model and not _is_from_this_job(newest, new)
