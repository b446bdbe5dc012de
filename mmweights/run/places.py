"""List and open checkpoints wherever they are: on the run's disk, in its mirror, or in both."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from mmweights.errors import UnreadableError
from mmweights.format.records import MANIFEST
from mmweights.mirror import fetch
from mmweights.mirror.remote import Mirror
from mmweights.store import fs, listing
from mmweights.store.checkpoint import RECENT, STEP_NAME, Checkpoint, newest_first, not_rolled_back
from mmweights.store.manifests import read_header
from mmweights.store.reader import Reader
from mmweights.store.url import Location, Url


def locate(path: Location, mirror: Location | None, step: int | str | None) -> list[Checkpoint]:
    """Return the checkpoints at a path and in its mirror, as `listing.locate` does for a disk.

    One that is in both places comes twice: first with its local files, and then without them.
    """
    most = RECENT if step is None else None
    if isinstance(path, Url):
        return not_rolled_back(Mirror.at(path).scan(most))
    local = listing.locate(path, step)
    if not mirror or listing.is_checkpoint(path) or fs.is_file(path):
        return local
    mirrored = Mirror.at(mirror).scan(most)
    mirrored_by_id = {checkpoint.id: checkpoint for checkpoint in mirrored if checkpoint.header}
    checkpoints = []
    for checkpoint in local:
        if twin := mirrored_by_id.get(checkpoint.id):
            checkpoints.append(replace(twin, may_be_local=True))
        else:
            checkpoints.append(checkpoint)
    return newest_first(not_rolled_back(checkpoints + mirrored))


def is_still_there(checkpoint: Checkpoint, run: Path | None) -> bool:
    """Return whether a listing would surely show a checkpoint again, without making one."""
    if not checkpoint.mirror:
        return listing.has_same_header(checkpoint.manifest, checkpoint)
    is_also_here = run and listing.has_same_header(run / checkpoint.manifest, checkpoint)
    if checkpoint.may_be_local and not is_also_here:
        return False
    return Mirror.at(checkpoint.mirror).still_holds(checkpoint)


def open_checkpoint(checkpoint: Checkpoint, io: str, run: Path | None) -> Reader:
    """Open a checkpoint that any rank has listed.

    `run` is this rank's directory if there is a mirror, as each rank may then have its own.
    """
    if not checkpoint.mirror:
        if run and STEP_NAME.fullmatch(checkpoint.path.name):
            in_own_run = run / checkpoint.path.name / MANIFEST
            if fs.stat(in_own_run):
                return Reader.on_disk(in_own_run, io)
        return Reader.on_disk(checkpoint.manifest, io)
    local_copy = run / checkpoint.path if run and checkpoint.may_be_local else None
    reader = _open_if_whole(local_copy, checkpoint, io) if local_copy else None
    if reader:
        return reader
    if isinstance(checkpoint.mirror, Url):
        mirror = Mirror.at(checkpoint.mirror)
        return fetch.open_in_bucket(mirror, checkpoint.path.name, io, local_copy, run)
    return Reader.on_disk(checkpoint.mirror / checkpoint.manifest, io)


def _open_if_whole(directory: Path, checkpoint: Checkpoint, io: str) -> Reader | None:
    """Open a local copy of a checkpoint, unless some of its files are on other ranks' disks."""
    with suppress(UnreadableError), ExitStack() as unless_returned:
        if read_header(directory).id == checkpoint.id:
            reader = unless_returned.enter_context(Reader.on_disk(directory / MANIFEST, io))
            if all(fs.stat(directory / file.stored) for file in reader.manifest.files):
                unless_returned.pop_all()
                return reader
    return None


def is_complete(checkpoint: Checkpoint) -> bool:
    """Return whether the manifest reads and the files have their sizes. No data is read."""
    try:
        with open_checkpoint(checkpoint, "auto", None) as reader:
            for index in range(len(reader.manifest.files)):
                reader.file(index)
    except UnreadableError:
        return False
    return True
