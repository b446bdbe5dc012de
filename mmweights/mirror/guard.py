"""Show a save what the mirror holds, so that the rules for a run's steps protect that too.

A save never waits long for this. What it could not learn, the upload checks later.
"""

from dataclasses import replace

from mmweights.errors import DamageError
from mmweights.format.records import OVERWRITE, Header, Manifest
from mmweights.mirror.remote import Mirror
from mmweights.store import admission
from mmweights.store.admission import Copy
from mmweights.store.checkpoint import RECENT, Checkpoint, not_rolled_back
from mmweights.store.request import SaveRequest


def copy_for_save(
    mirror: Mirror, new: Header, request: SaveRequest, local: list[Checkpoint]
) -> Copy:
    """Return the mirror's checkpoints in a form that asks the mirror for nothing more."""

    def relevant() -> list[Checkpoint]:
        both = not_rolled_back(local + mirror.seen())
        return [c for c in both if c.mirror and not _is_covered(c, new, request, both)]

    def look_closely() -> Copy:
        mirror.scan(RECENT, retry=False)  # They may have been pruned since.
        checkpoints = relevant()
        in_the_way = [c for c in checkpoints if c.step >= step][:RECENT]
        damaged = {c for c in in_the_way if not mirror.is_intact(c)}
        without_weights = {c for c in damaged if not mirror.has_weights(c)}
        same_step = [c for c in in_the_way if c.step == step and c not in without_weights]
        manifests = {c: mirror.read_manifest(c.path.name) for c in same_step}
        return Copy(
            mirror.location,
            checkpoints,
            is_intact=lambda c: c not in damaged and mirror.may_be_intact(c),
            has_weights=lambda c: c not in without_weights and mirror.may_be_intact(c),
            read_manifest=lambda c: manifests.get(c) or _unread(c),
        )

    step = new.step or 0
    checkpoints = relevant()
    is_intact = mirror.may_be_intact
    as_seen = Copy(mirror.location, checkpoints, is_intact, is_intact, _unread)
    ids_in_the_way = {checkpoint.id for checkpoint in checkpoints if checkpoint.step >= step}
    if request.overwrite or not ids_in_the_way:
        return as_seen
    loaded = mirror.last_loaded
    is_saved_again = loaded and loaded.header.step == step and ids_in_the_way == {loaded.header.id}
    if loaded and is_saved_again and loaded.header.id in request.provenance.owned:
        return replace(as_seen, read_manifest=lambda _: loaded)
    # With no answer, the save must not become the successor of a checkpoint that it has not seen.
    unanswered = replace(as_seen, checkpoints=[c for c in checkpoints if c.step != step])
    return mirror.if_answered(look_closely) or unanswered


def _is_covered(
    mirrored: Checkpoint, new: Header, request: SaveRequest, checkpoints: list[Checkpoint]
) -> bool:
    """Return whether the disk has this save of the new step, or a successor, to check against."""
    if mirrored.step != new.step or not mirrored.header:
        return False
    if mirrored.header.is_peer_of(new):
        return True
    for checkpoint in checkpoints:
        old = checkpoint.header
        if old and not checkpoint.mirror and old.step == new.step:
            is_successor = old.origin == OVERWRITE or old.first_id == mirrored.header.first_id
            is_as_new = old.time >= mirrored.header.time
            if is_successor and is_as_new and admission.is_own(old, new, request.provenance):
                return True
    return False


def _unread(checkpoint: Checkpoint) -> Manifest:
    raise DamageError(f"the manifest of {checkpoint.location} cannot be read")
