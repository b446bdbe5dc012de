"""Make a checkpoint appear whole or not at all, and make it disappear the same way.

The order of calls follows from three invariants:

1. A manifest is visible only when it and the files that it names are durable.
2. Nothing is retired until the checkpoint that replaces it is durable.
3. A file is deleted or reused only when no manifest that could survive a power cut names it.
"""

from __future__ import annotations

import errno
import logging
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from mmweights.errors import CheckpointError, log, log_done
from mmweights.format.manifest import encode
from mmweights.format.records import DATA_FILE, MANIFEST, Manifest, Rollback
from mmweights.store import fs, leftovers, listing, rollbacks, spare
from mmweights.store.checkpoint import STEP_NAME, second_name
from mmweights.store.listing import RETIRED
from mmweights.store.room import retry_if_disk_full
from mmweights.store.transaction import Transaction, make_directories, new_id, write_file

_NO_RENAME = fs.UNSUPPORTED | {errno.EMFILE, errno.EPERM, errno.EXDEV}  # gcsfuse says EMFILE.


class Packed(NamedTuple):
    """A manifest's bytes, and what a commit needs to know of it."""

    data: bytes
    size: int = 0  # Of the checkpoint.
    aliases: Mapping[str, str] = MappingProxyType({})

    @staticmethod
    def of(manifest: Manifest) -> Packed:
        return Packed(encode(manifest), manifest.size, manifest.aliases)


def make_draft(transaction: Transaction, checkpoint_id: str, target: Path) -> Path:
    """Make the draft: the hidden directory that a checkpoint is written in."""
    draft = transaction.hidden_path("new", checkpoint_id)
    if fs.is_directory(target, follow=False):
        retry_if_disk_full(transaction.directory, partial(fs.make_directory, draft))
        return draft
    # Find out now whether the commit can work. Some mounts rename only empty directories.
    trial = transaction.hidden_path("old-", checkpoint_id)
    try:
        retry_if_disk_full(transaction.directory, partial(fs.make_directory, trial))
        retry_if_disk_full(
            transaction.directory, partial(write_file, trial / MANIFEST, b"", sync=False)
        )
        _require_rename(trial, draft)
    except BaseException:
        with suppress(OSError):
            spare.remove(trial)
        raise
    return draft


def _rename(source: Path, target: Path) -> None:
    """Rename a directory within a run. A new name may need a block of the disk."""
    retry_if_disk_full(source.parent, partial(fs.rename, source, target))


def _require_rename(source: Path, target: Path) -> None:
    try:
        _rename(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        raise CheckpointError(
            f"cannot save into {source.parent}: its filesystem cannot rename a directory "
            f"({error.strerror}), so no checkpoint could appear whole. Save to a local disk, and "
            "pass this directory or its bucket's URL as mirror=."
        ) from None


def publish(
    transaction: Transaction, draft: Path, checkpoint_id: str, manifest: Packed, target: Path
) -> None:
    """Make a draft, whose data files are durable, the checkpoint at `target`."""
    _complete(draft, manifest, sync=True)
    _copy_modes(target, draft)
    # It will be once this has returned, and nobody retires anything if this raises.
    transaction.is_synced = True
    if not fs.is_directory(target, follow=False):
        fs.sync_directory(draft)
        fs.unlink(target)  # No rename puts a directory in the place of a file or a link.
        _rename(draft, target)
        fs.sync_directory(transaction.directory)
    elif manifest.aliases or _has_aliases(target):
        # The old and the new have files of one name, so they stand side by side in the run.
        beside = target.with_name(second_name(target.name))
        fs.sync_directory(draft)
        _rename(draft, beside)
        replace_directory(transaction, beside, target)
    else:
        _replace_files(transaction, draft, checkpoint_id, target)


def _replace_files(transaction: Transaction, draft: Path, checkpoint_id: str, target: Path) -> None:
    """Replace a checkpoint within its directory.

    A rename cannot replace a directory, but it can replace the manifest. Data files have the
    checkpoint's id in their names, so the old and the new can stand side by side.
    """
    for name in filter(DATA_FILE.fullmatch, fs.list_directory(draft)):
        fs.rename(draft / name, target / name)
    fs.sync_directory(target)
    fs.rename(draft / MANIFEST, target / MANIFEST)
    fs.sync_directory(target)
    fs.sync_directory(transaction.directory)  # Whoever made the directory may have died too soon.
    with transaction.housekeeping(target):
        fs.unlink(target / RETIRED)
        leftovers.remove_strays(transaction, target, checkpoint_id)
        fs.remove_directory(draft)


def replace_directory(transaction: Transaction, new: Path, target: Path) -> None:
    """Replace a directory by a checkpoint of the run. Other people's files move across."""
    fs.sync_directory(transaction.directory)
    old = transaction.hidden_path("old-", new_id())
    if fs.is_directory(target, follow=False):
        ours = {Path(name).parts[0] for name in (*listing.own_files(target), RETIRED)}
        for name in set(fs.list_directory(target)) - ours:
            if not fs.stat(new / name, follow=False):
                fs.rename(target / name, new / name)
            elif not fs.is_directory(target / name, follow=False):
                fs.unlink(target / name)
        fs.rename(target, old)
    fs.rename(new, target)
    fs.sync_directory(transaction.directory)
    with transaction.housekeeping(target):
        fs.unlink(old / RETIRED)
        spare.remove(old)


def publish_unsynced(draft: Path, manifest: Packed, target: Path) -> None:
    """Have a checkpoint appear before it is durable, under a name that is free.

    This gives up the first invariant alone: after a power cut a load may find it damaged.
    """
    _complete(draft, manifest, sync=False)
    _rename(draft, target)


def make_durable(checkpoint: Path) -> None:
    """Sync all of a checkpoint or a draft, and its name."""
    files = [checkpoint / name for name in listing.own_files(checkpoint)]
    for file in files:
        fs.sync_path(file)
    for folder in (*{file.parent for file in files}, checkpoint.parent):
        fs.sync_directory(folder)


def sync_parents(directory: Path) -> None:
    """Make the path to a directory durable: whoever made it, this process included, has not."""
    inner = Path(os.path.realpath(directory))
    for outer in inner.parents:
        if os.path.ismount(inner):
            return
        fs.sync_directory(outer)
        inner = outer


def _complete(draft: Path, manifest: Packed, sync: bool) -> None:
    """Write the manifest, and give files their aliases.

    The manifest comes first, since only it shows that a file with an alias is ours.
    """
    write_file(draft / MANIFEST, manifest.data, sync)
    for alias, name in manifest.aliases.items():
        if not fs.stat(draft / name):
            continue  # It is on another rank's disk.
        make_directories((draft / alias).parent)
        fs.rename(draft / name, draft / alias)
        if sync:
            for folder in Path(alias).parents[:-1]:
                fs.sync_directory(draft / folder)


def _copy_modes(old: Path, draft: Path) -> None:
    """Give a draft the permissions of the checkpoint or the file that it is to replace."""
    if fs.is_file(old):
        file_mode = fs.mode_of(old) or 0
        folder_mode = file_mode | (file_mode & 0o444) >> 2  # Whoever may read may enter.
    elif fs.stat(old / MANIFEST):
        folder_mode = fs.mode_of(old) or 0
        file_mode = 0o666
        for name in listing.own_files(old):
            file_mode &= fs.mode_of(old / name) or file_mode
    else:
        return
    for name in listing.own_files(draft):
        status = fs.stat(draft / name)
        if status and status.st_nlink == 1:  # Any other belongs to more checkpoints than this.
            fs.set_mode(draft / name, file_mode)
    fs.set_mode(draft, folder_mode | 0o700)


def _has_aliases(checkpoint: Path) -> bool:
    return not all(map(listing.is_ours, listing.own_files(checkpoint)))


def mark_rollbacks(transaction: Transaction, recorded: Iterable[Rollback]) -> None:
    """Give the run a durable mark for each roll-back, and delete the marks that others cover."""
    run = transaction.directory
    marked = rollbacks.marked(fs.list_directory(run))
    wanted = set(rollbacks.essential(marked.union(recorded)))
    if wanted == marked:
        return
    for rollback in wanted - marked:
        write_file(run / rollbacks.mark_name(rollback), b"", sync=True)
    fs.sync_directory(run)
    for rollback in marked - wanted:
        fs.unlink(run / rollbacks.mark_name(rollback))


def _sync_the_run(transaction: Transaction) -> None:
    """Make the newest checkpoint's name durable. Its writer may have died too soon."""
    if not transaction.is_synced:
        fs.sync_directory(transaction.directory)
        transaction.is_synced = True


def replace_manifest(transaction: Transaction, checkpoint: Path, manifest: Manifest) -> None:
    """Give a checkpoint a manifest that names fewer files. Call `drop_files` for the others."""
    _sync_the_run(transaction)
    hidden = transaction.hidden_path("new", new_id())
    try:
        retry_if_disk_full(transaction.directory, partial(fs.make_directory, hidden))
        write_file(hidden / MANIFEST, encode(manifest), sync=False)
        fs.set_mode(hidden / MANIFEST, fs.mode_of(checkpoint / MANIFEST) or 0o600)
        fs.sync_path(hidden / MANIFEST)
        fs.rename(hidden / MANIFEST, checkpoint / MANIFEST)
    finally:
        with suppress(OSError):  # The next save clears it.
            spare.remove(hidden)


def drop_files(checkpoint: Path, names: list[str], as_spare: bool) -> None:
    """Delete files that a checkpoint's manifest no longer names."""
    fs.sync_directory(checkpoint)
    if as_spare:
        spare.add(checkpoint, names)
    for name in names:
        fs.unlink(checkpoint / name)


def retire(transaction: Transaction, checkpoint: Path, as_spare: bool = False) -> None:
    """Take a checkpoint out of its run. Files that others put in its directory stay."""
    _sync_the_run(transaction)
    transaction.known.verified.forget(checkpoint)
    began = time.perf_counter()
    size = _size_for_the_log(checkpoint)
    _take_out(transaction, checkpoint, as_spare)
    name = STEP_NAME.fullmatch(checkpoint.name)
    log_done("Retired", int(name[1]) if name else None, checkpoint, size, began)


def _take_out(transaction: Transaction, checkpoint: Path, as_spare: bool) -> None:
    if not fs.is_directory(checkpoint, follow=False):
        fs.unlink(checkpoint)  # The link, never what it points to.
        fs.sync_directory(transaction.directory)
        return
    if not fs.may_change(checkpoint):  # Renaming it would only hide it.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(checkpoint))
    former_name = "" if transaction.prefix else checkpoint.name
    hidden = transaction.hidden_path(f"old-{former_name}", new_id())
    try:
        fs.rename(checkpoint, hidden)
    except FileNotFoundError:
        return
    except OSError as error:
        # A lower layer of an image cannot be renamed, and a full disk has no room for a name.
        if error.errno not in (errno.EXDEV, *fs.FULL):
            raise
        fs.rename(checkpoint / MANIFEST, checkpoint / RETIRED)
        leftovers.clear_marked(checkpoint)
        return
    fs.sync_directory(transaction.directory)
    with transaction.housekeeping(checkpoint):
        if as_spare and transaction.lock and transaction.lock.held:
            spare.adopt(hidden)
        leftovers.delete_hidden(hidden, checkpoint.name)


def _size_for_the_log(checkpoint: Path) -> int:
    with suppress(OSError):
        if log.isEnabledFor(logging.INFO):
            return sum((checkpoint / name).stat().st_size for name in listing.own_files(checkpoint))
    return 0
