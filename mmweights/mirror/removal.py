"""Take things out of a mirror: checkpoints, and what killed uploads and retirements left behind.

Each function looks at a folder just before it deletes there, and deletes only what mmweights wrote.
"""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from mmweights.errors import UnreadableError, log_done
from mmweights.format import manifest, thinning
from mmweights.format.records import DATA_FILE, MANIFEST, Rollback
from mmweights.mirror.backend import with_retries
from mmweights.mirror.folder import PARTIAL
from mmweights.mirror.remote import THREADS, TOP, Mirror, key_of
from mmweights.store import listing, retention, rollbacks, windows
from mmweights.store.checkpoint import Checkpoint, not_rolled_back, rolled_back
from mmweights.store.listing import RETIRED
from mmweights.store.request import Policy


def expired(
    checkpoints: list[Checkpoint], policy: Policy, is_intact: retention.Check
) -> list[Checkpoint]:
    """Return what a mirror no longer needs: all that was rolled back, and what retention drops."""
    rest = not_rolled_back(checkpoints)
    return rolled_back(checkpoints) + retention.expired(rest, policy, is_intact)


def to_thin(
    mirror: Mirror, checkpoints: list[Checkpoint], policy: Policy, is_intact: retention.Check
) -> list[Checkpoint]:
    """Return those that have files of an optimizer that they are not to keep."""
    chosen = retention.to_thin(checkpoints, policy, is_intact)
    seen = mirror.seen_files()
    return [c for c in chosen if _own_optimizer_files(c, seen.get(c.path.name, ()))]


def mark_rollbacks(mirror: Mirror, recorded: Iterable[Rollback]) -> None:
    """Give the mirror a mark for each roll-back, which holds even if nothing can be deleted."""
    for rollback in rollbacks.essential(mirror.marks.union(recorded)):
        if rollback not in mirror.marks:
            with_retries(mirror.backend.write, rollbacks.mark_name(rollback), b"")
            mirror.marks |= {rollback}


def clear_covered_marks(mirror: Mirror) -> None:
    """Delete the marks of roll-backs that a later one has gone back as far as."""
    for rollback in mirror.marks.difference(rollbacks.essential(mirror.marks)):
        with_retries(mirror.backend.delete, rollbacks.mark_name(rollback))
        mirror.marks -= {rollback}


def retire(mirror: Mirror, checkpoint: Checkpoint) -> None:
    """Delete a checkpoint from a scan, unless it has been replaced since."""
    began = time.perf_counter()
    if not mirror.still_holds(checkpoint):
        return
    folder = checkpoint.path.name
    files = mirror.seen_files().get(folder, {})
    listed = b""
    if not all(listing.is_ours(name) or name == RETIRED for name in files):
        with suppress(UnreadableError):
            listed = manifest.encode(mirror.read_manifest(folder))
    mark_unfinished(mirror, folder, files, listed)
    with_retries(mirror.backend.delete, key_of(folder, MANIFEST))
    _clear(mirror, folder, files)
    size = sum(item.size for item in files.values())
    log_done("Retired", checkpoint.step, checkpoint.location, size, began)


def thin(mirror: Mirror, checkpoint: Checkpoint) -> bool:
    """Drop the optimizer of a checkpoint that `to_thin` chose. Return False if it has changed."""
    folder = checkpoint.path.name
    names = _own_optimizer_files(checkpoint, mirror.seen_files().get(folder, ()))
    try:
        old = mirror.read_manifest(folder)
        new = thinning.without_optimizers(old)
    except UnreadableError:
        return False
    if old.header.id != checkpoint.id:
        return False
    if len(new.files) < len(old.files):
        with_retries(mirror.backend.write, key_of(folder, MANIFEST), manifest.encode(new))
    try:
        delete(mirror, folder, set(names) - {file.stored for file in new.files})
    finally:
        mirror.look_again([folder])
    return True


def _own_optimizer_files(checkpoint: Checkpoint, names: Iterable[str]) -> list[str]:
    """Return the optimizer's files in a checkpoint's folder, without those of other uploads."""
    return [name for name in thinning.optimizer_files(names) if not _may_be_stray(name, checkpoint)]


def mark_unfinished(mirror: Mirror, folder: str, files: Collection[str], listed: bytes) -> None:
    """Give a folder that has these files RETIRED. With aliases, it holds the manifest for those."""
    if listed or RETIRED not in files:
        with_retries(mirror.backend.write, key_of(folder, RETIRED), listed)


def clear_unfinished(mirror: Mirror, is_abandoned: Callable[[str], bool]) -> None:
    """Delete what uploads and retirements left in some folders that have no manifest."""
    for folder, seen in mirror.seen_files().items():
        if folder != TOP and _is_unfinished(seen) and is_abandoned(folder):
            files = mirror.files_in(folder)
            if _is_unfinished(files):
                _clear(mirror, folder, files)


def _is_unfinished(files: Collection[str]) -> bool:
    return RETIRED in files and MANIFEST not in files


def clear_strays(mirror: Mirror, checkpoints: list[Checkpoint]) -> None:
    """Delete what other uploads of the same steps left in these checkpoints' folders."""
    seen = mirror.seen_files()
    for checkpoint in checkpoints:
        folder = checkpoint.path.name
        has_strays = any(_may_be_stray(name, checkpoint) for name in seen.get(folder, ()))
        if has_strays and mirror.still_holds(checkpoint):
            listed = mirror.listed_sizes(checkpoint)
            if listed is not None:
                strays = [name for name in seen[folder] if _may_be_stray(name, checkpoint)]
                delete(mirror, folder, [name for name in strays if name not in listed])


def _may_be_stray(name: str, checkpoint: Checkpoint) -> bool:
    if match := DATA_FILE.fullmatch(name):
        return match[2] != checkpoint.id
    return name == RETIRED or PARTIAL.fullmatch(name) is not None


def _clear(mirror: Mirror, folder: str, names: Collection[str]) -> None:
    """Delete those of a folder's files that mmweights wrote, and then RETIRED."""
    ours = {name for name in names if DATA_FILE.fullmatch(name) or PARTIAL.fullmatch(name)}
    if set(names) - ours - {MANIFEST, RETIRED}:
        with suppress(UnreadableError):
            ours |= mirror.read_manifest(folder, RETIRED).aliases.keys() & names
    delete(mirror, folder, ours)
    with_retries(mirror.backend.delete, key_of(folder, RETIRED))
    mirror.look_again([folder])


def delete(mirror: Mirror, folder: str, names: Iterable[str]) -> None:
    keys = [key_of(folder, name) for name in names]
    windows.in_parallel(lambda key: with_retries(mirror.backend.delete, key), keys, THREADS)
