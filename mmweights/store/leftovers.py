"""Remove what writers that failed or were killed left behind, and nothing of anybody else's."""

import re
from contextlib import ExitStack
from pathlib import Path

from mmweights.errors import CheckpointError
from mmweights.format.records import DATA_FILE, MANIFEST
from mmweights.store import fs, listing, spare
from mmweights.store.checkpoint import Checkpoint
from mmweights.store.listing import RETIRED
from mmweights.store.lock import Lock, is_abandoned
from mmweights.store.manifests import read_manifest
from mmweights.store.transaction import HIDDEN_NAME, Transaction, prefix_for, write_file

_LOCK_NAME = re.compile(r"(\.[0-9a-f]{16})\.lock")
_STILL_OPEN = (".nfs", ".fuse_hidden", ".smbdelete")  # What a deleted file is called meanwhile.


def clear(transaction: Transaction, checkpoints: list[Checkpoint]) -> None:
    """Remove abandoned hidden directories, these checkpoints' strays, and half-deleted ones."""
    names = fs.list_directory(transaction.directory)
    interrupted = _clear_hidden(transaction, names)
    for checkpoint in checkpoints + interrupted:
        if checkpoint.header and not checkpoint.is_link:
            with transaction.housekeeping(checkpoint.path):
                remove_strays(transaction, checkpoint.path, checkpoint.header.id)
    if not transaction.prefix:
        for directory in listing.half_retired(transaction.directory, names):
            with transaction.housekeeping(directory):
                clear_marked(directory)


def _clear_hidden(transaction: Transaction, names: list[str]) -> list[Checkpoint]:
    """Remove the abandoned hidden directories.

    Return the other checkpoints with no run around them that those were to replace.
    """
    hidden_names = [name for name in names if name.startswith(".")]
    with ExitStack() as cleanup:
        locks = _try_all_locks(transaction, hidden_names, cleanup)
        abandoned = []
        for match in _work_in_progress(hidden_names):
            if _is_abandoned(transaction.directory / match[0], match, locks.get(match["prefix"])):
                abandoned.append(match)
        if abandoned:
            fs.sync_directory(transaction.directory)  # Their last rename may not be durable yet.
        for match in abandoned:
            with transaction.housekeeping(transaction.directory / match[0]):
                delete_hidden(transaction.directory / match[0], match["was"])
        prefixes = {match["prefix"] for match in abandoned} - {transaction.prefix, "", None}
        if not prefixes:
            return []
        targets = [transaction.directory / name for name in names if prefix_for(name) in prefixes]
        return [c for target in targets if target.is_dir() for c in listing.locate(target)]


def _try_all_locks(
    transaction: Transaction, names: list[str], cleanup: ExitStack
) -> dict[str, Lock | None]:
    """Return the directory's locks by prefix. Those that are free are held until `cleanup` ends."""
    locks = {transaction.prefix: transaction.lock}
    for name in names:
        match = _LOCK_NAME.fullmatch(name)
        if match and match[1] not in locks:
            with transaction.housekeeping(transaction.directory / name):
                lock = Lock(transaction.directory / name, wait=False)
                locks[match[1]] = lock
                cleanup.callback(lock.release)
    return locks


def _work_in_progress(names: list[str]) -> list[re.Match[str]]:
    matches = [HIDDEN_NAME.fullmatch(name) for name in names]
    return [match for match in matches if match]


def _is_abandoned(hidden: Path, name: re.Match[str], lock: Lock | None) -> bool:
    return not name["id"] or bool(lock and lock.rules_out(hidden)) or is_abandoned(hidden)


def delete_hidden(hidden: Path, former_name: str | None) -> None:
    """Delete a hidden directory. Files that others put in a checkpoint go back to its name."""
    is_gone = spare.remove(hidden)
    if is_gone or not former_name or fs.stat(hidden.parent / former_name, follow=False):
        return
    others = [name for name in fs.list_directory(hidden) if not name.startswith(_STILL_OPEN)]
    if others:
        if listing.looks_copied(others):  # Such as manifest.msgpack.md5.
            write_file(hidden / RETIRED, b"", sync=False)
        fs.sync_directory(hidden)
        fs.rename(hidden, hidden.parent / former_name)


def remove_strays(transaction: Transaction, checkpoint: Path, checkpoint_id: str) -> None:
    """Delete data files of the checkpoint that this one replaced, or of one that failed to."""
    strays = {}  # The id in each one's name.
    for name in fs.list_directory(checkpoint):
        match = DATA_FILE.fullmatch(name)
        if match and match[2] != checkpoint_id:
            strays[name] = match[2]
    if not strays:
        return
    # In this order, a file that an unlocked writer is moving in is either still in
    # progress or already named by the manifest.
    busy_ids = {
        match["id"] for match in _work_in_progress(fs.list_directory(transaction.directory))
    }
    try:
        in_use = {file.name for file in read_manifest(checkpoint / MANIFEST).files}
    except CheckpointError:
        return
    fs.sync_directory(checkpoint)
    for name, stray_id in strays.items():
        if name not in in_use and stray_id not in busy_ids:
            fs.unlink(checkpoint / name)


def clear_marked(checkpoint: Path) -> None:
    """Delete a checkpoint where it stands, once its manifest has been renamed to RETIRED."""
    fs.sync_directory(checkpoint)
    spare.remove(checkpoint)
    if fs.list_directory(checkpoint) == [RETIRED]:
        fs.sync_directory(checkpoint)
        fs.unlink(checkpoint / RETIRED)
        fs.remove_directory(checkpoint)
