"""List and open checkpoints wherever they are: on the run's disk, in its mirror, or in both."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from mmweights.errors import UnreadableError
from mmweights.format.records import MANIFEST, Rollback
from mmweights.mirror import fetch
from mmweights.mirror.remote import Mirror
from mmweights.store import fs, listing, rollbacks
from mmweights.store.checkpoint import (
    RECENT,
    STEP_NAME,
    Checkpoint,
    newest_first,
    rolled_back,
    with_marks,
)
from mmweights.store.manifests import read_header
from mmweights.store.reader import Reader
from mmweights.store.url import Location, Url


def locate(path: Location, mirror: Location | None, step: int | str | None) -> list[Checkpoint]:
    """Return the checkpoints at a path and in its mirror, as `listing.locate` does for a disk.

    One that is in both places comes twice: first with its local files, and then without them.
    """
    if isinstance(path, Url):
        local, mirror = [], path
        marks: frozenset[Rollback] = frozenset()
    else:
        local = listing.locate(path, step)
        if not mirror or listing.is_checkpoint(path) or fs.is_file(path):
            return local
        marks = rollbacks.marked(fs.list_directory(path))
    mirrored = Mirror.at(mirror).scan(RECENT if step is None else None)
    both = with_marks(local + mirrored, marks | Mirror.at(mirror).marks)
    dropped = set(rolled_back(both))
    if dropped and step is None:  # What is left of the run may lie behind the newest folders.
        return locate(path, mirror, "all")
    mirrored = [c for c in both if c.mirror and c not in dropped]
    twins = {checkpoint.id: checkpoint for checkpoint in mirrored if checkpoint.header}
    checkpoints = []
    for checkpoint in both[: len(local)]:
        twin = twins.get(checkpoint.id)
        checkpoints.append(replace(twin, local_name=checkpoint.path.name) if twin else checkpoint)
    return mirrored if isinstance(path, Url) else newest_first(checkpoints + mirrored)


def is_still_there(checkpoint: Checkpoint, run: Path | None) -> bool:
    """Return whether a listing would surely show a checkpoint again, without making one."""
    if not checkpoint.mirror:
        return listing.has_same_header(checkpoint.manifest, checkpoint)
    if checkpoint.local_name:
        local_manifest = run and run / checkpoint.local_name / MANIFEST
        if not (local_manifest and listing.has_same_header(local_manifest, checkpoint)):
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
    local_copy = run / checkpoint.local_name if run and checkpoint.local_name else None
    reader = _open_if_whole(local_copy, checkpoint, io) if local_copy else None
    if reader:
        return reader
    mirror = Mirror.at(checkpoint.mirror)
    if isinstance(checkpoint.mirror, Url):
        reader = fetch.open_in_bucket(mirror, checkpoint.path.name, io, local_copy, run)
    else:
        reader = Reader.on_disk(checkpoint.mirror / checkpoint.manifest, io)
    mirror.last_loaded = reader.manifest
    return reader


def _open_if_whole(directory: Path, checkpoint: Checkpoint, io: str) -> Reader | None:
    """Open a local copy of a checkpoint, unless some of its files are on other ranks' disks."""
    with suppress(UnreadableError), ExitStack() as unless_returned:
        if read_header(directory).id == checkpoint.id:
            reader = unless_returned.enter_context(Reader.on_disk(directory / MANIFEST, io))
            if all(fs.stat(directory / file.stored) for file in reader.manifest.vital_files):
                unless_returned.pop_all()
                return reader
    return None


def is_complete(checkpoint: Checkpoint) -> bool:
    """Return whether the manifest reads and the files have their sizes. No data is read."""
    try:
        with open_checkpoint(checkpoint, "auto", None) as reader:
            for index, file in enumerate(reader.manifest.files):
                if not file.is_side_file:
                    reader.file(index)
    except UnreadableError:
        return False
    return True
