"""Find out, before any training, whether a Checkpointer will be able to save."""

from pathlib import Path

from mmweights.errors import CheckpointError
from mmweights.mirror.remote import Mirror
from mmweights.state import capture
from mmweights.state.live import Live
from mmweights.store import fs, listing, retention
from mmweights.store.draft import StepDraft
from mmweights.store.listing import Checkpoint
from mmweights.store.url import Location
from mmweights.tensors import folder


def check_path(run: Path) -> None:
    if fs.is_file(run) or listing.is_checkpoint(run):
        raise CheckpointError(
            f"cannot save into {run}: it is {'a file' if fs.is_file(run) else 'one checkpoint'}, "
            "and a Checkpointer needs a run's directory. To start a run from it, call load_flat "
            "before the with block."
        )


def check_state(live: Live, safetensors: bool) -> None:
    snapshot = capture.try_out(live)
    if safetensors:
        folder.plan(snapshot.contents, snapshot.table)


def check_disk(run: Path) -> None:
    """Take the lock and make a draft, as a save would."""
    with StepDraft(run) as draft:
        draft.try_out()


def checkpoints(run: Path, mirror: Location | None) -> list[Checkpoint]:
    """Return those of a run and of its mirror, newest first."""
    found = listing.scan(run) + (Mirror.at(mirror).known() if mirror else [])
    return retention.not_rolled_back(listing.newest_first(found))
