"""Make a checkpoint appear whole or not at all, and make it disappear the same way.

The order of calls follows from three invariants:

1. A manifest is visible only when it and the files that it names are durable.
2. Nothing is retired until the checkpoint that replaces it is durable.
3. A file is deleted or reused only when no manifest that could survive a power cut names it.
"""

import os
import re
import secrets
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from mmweights.errors import CheckpointError
from mmweights.format.manifest import checksum
from mmweights.format.records import DATA_FILE, MANIFEST
from mmweights.store import fs, listing, retention, spare
from mmweights.store.listing import Checkpoint
from mmweights.store.lock import Lock, is_abandoned, signature
from mmweights.store.reader import read_manifest
from mmweights.store.run import Run

_HIDDEN = re.compile(
    r"(?P<prefix>\.[0-9a-f]{16}|)\.(?:new|old-(?P<was>step-[0-9]+|))-(?P<id>[0-9a-f]{8})"
    r"-[0-9a-f]{8}-[0-9]{1,9}|\.removed-[0-9a-f]{8}"  # The last from the Lightning plugin of 0.1.0.
)


def new_id() -> str:
    return secrets.token_hex(4)


class Transaction(ExitStack):
    """The right to change a run, or one checkpoint with no run around it, until it is closed."""

    def __init__(self, directory: Path, only: str | None = None) -> None:
        super().__init__()
        # Not the name itself: other tools take whatever contains it for one of their checkpoints.
        self.prefix = f".{checksum(os.fsencode(only)):016x}" if only else ""
        self.directory, self.run = directory, Run.at(directory)
        self._synced = False  # Whether all the checkpoints that we can see are durable.

    def take_lock(self) -> None:
        if (key := (threading.get_ident(), self.prefix)) in self.run.writers:
            raise CheckpointError(
                f"cannot save into {self.directory}: this thread is in the middle of a save there. "
                "In a signal handler, set a flag and save from the training loop."
            )
        self.callback(self.run.writers.pop, key, None)
        self.run.writers[key] = self
        _make_directories(self.directory)
        self.lock = Lock(self.directory / f"{self.prefix}.lock")
        self.callback(self.lock.release)

    def _hidden(self, kind: str, checkpoint_id: str) -> Path:
        return self.directory / f"{self.prefix}.{kind}-{checkpoint_id}-{signature()}"

    def _work_in_progress(self) -> dict[Path, re.Match[str]]:
        matches = map(_HIDDEN.fullmatch, fs.list_directory(self.directory))
        return {self.directory / match[0]: match for match in matches if match}

    def clear_leftovers(self, found: list[Checkpoint]) -> None:
        """Remove what writers that failed or were killed left behind."""
        hidden = self._work_in_progress()
        ours = {path for path in hidden if hidden[path]["prefix"] == self.prefix and self.lock.held}
        dead = [p for p in hidden if p in ours or not hidden[p]["id"] or is_abandoned(p)]
        if dead:
            fs.sync_directory(self.directory)  # Their last rename may not be durable yet.
        for directory in dead:
            self._empty(directory, hidden[directory]["was"])
        for checkpoint in found:
            if checkpoint.header and fs.is_directory(checkpoint.path, follow=False):
                self._remove_strays(checkpoint.path, checkpoint.header.id)

    def _empty(self, hidden: Path, was: str | None) -> None:
        """Delete a hidden directory. Files that others put in a checkpoint go back to its name."""
        if not spare.remove(hidden) and was and not fs.stat(self.directory / was, follow=False):
            fs.sync_directory(hidden)
            fs.rename(hidden, self.directory / was)

    def _remove_strays(self, directory: Path, checkpoint_id: str) -> None:
        """Delete data files of the checkpoint that this one replaced, or that failed to."""
        matches = filter(None, map(DATA_FILE.fullmatch, fs.list_directory(directory)))
        strays = [match for match in matches if match[2] != checkpoint_id]
        if not strays:
            return
        # In this order, a file that an unlocked writer is moving in is either still in
        # progress or already named by the manifest.
        busy = {match["id"] for match in self._work_in_progress().values()}
        try:
            named = {file.name for file in read_manifest(directory / MANIFEST).files}
        except CheckpointError:
            return
        fs.sync_directory(directory)
        for match in strays:
            if match[0] not in named and match[2] not in busy:
                fs.unlink(directory / match[0])

    def make_draft(self, checkpoint_id: str) -> Path:
        """Make the draft: the hidden directory that a checkpoint is written in."""
        draft = self._hidden("new", checkpoint_id)
        fs.make_directory(draft)
        return draft

    def publish(self, draft: Path, checkpoint_id: str, manifest: bytes, target: Path) -> None:
        """Publish a draft whose data files are durable."""
        fd = fs.open_file(draft / MANIFEST, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            fs.write(fd, memoryview(manifest), 0)
            fs.sync_file(fd)
        finally:
            fs.close(fd)
        self._synced = True  # Once this has returned, and nobody retires anything if it raises.
        if not fs.is_directory(target, follow=False):
            fs.sync_directory(draft)
            fs.unlink(target)  # No rename puts a directory in the place of a file or a link.
            fs.rename(draft, target)
            fs.sync_directory(self.directory)
            return
        # A rename cannot replace a directory, but it can replace the manifest. Data files have
        # the checkpoint's id in their names, so the old and the new can stand side by side.
        for name in filter(DATA_FILE.fullmatch, fs.list_directory(draft)):
            fs.rename(draft / name, target / name)
        fs.sync_directory(target)
        fs.rename(draft / MANIFEST, target / MANIFEST)
        fs.sync_directory(target)
        fs.sync_directory(self.directory)  # Whoever made the directory may have died too soon.
        fs.remove_directory(draft)
        with suppress(PermissionError):  # Windows cannot delete a file that is open.
            self._remove_strays(target, checkpoint_id)

    def retire(self, checkpoint: Path, reuse: bool = False) -> None:
        """Take a checkpoint out of the run. Files that others put in its directory stay."""
        self.run.verified.pop(checkpoint.name, None)
        if not self._synced:
            fs.sync_directory(self.directory)  # The newest one's writer may have died too soon.
            self._synced = True
        if not fs.is_directory(checkpoint, follow=False):
            fs.unlink(checkpoint)  # The link, never what it points to.
            fs.sync_directory(self.directory)
            return
        retired = self._hidden(f"old-{'' if self.prefix else checkpoint.name}", new_id())
        try:
            fs.rename(checkpoint, retired)
        except FileNotFoundError:
            return
        fs.sync_directory(self.directory)
        if reuse and self.lock.held:
            spare.adopt(retired)
        self._empty(retired, checkpoint.name)

    def retire_expired(
        self, found: list[Checkpoint], keep: int, keep_best: int, reuse: bool = False
    ) -> list[Checkpoint]:
        expired = retention.expired(found, keep, keep_best, self.run.verified)
        for checkpoint in expired:
            try:
                self.retire(checkpoint.path, reuse and checkpoint is expired[-1])
            except PermissionError:
                if sys.platform != "win32":  # There it is open: the next save looks again.
                    raise
        return expired

    def sync_parents(self) -> None:
        """Make the path to the directory durable: whoever made it, us included, has not."""
        inner = Path(os.path.realpath(self.directory))
        for outer in inner.parents:
            if os.path.ismount(inner):
                return
            fs.sync_directory(outer)
            inner = outer


def prune(directory: Path, keep: int, keep_best: int, dry_run: bool) -> list[Checkpoint]:
    """Apply retention as a save would, and give back the spare. Return what went."""
    with Transaction(directory) as change:
        if dry_run:
            return retention.expired(listing.scan(directory), keep, keep_best, change.run.verified)
        change.take_lock()
        change.clear_leftovers(found := listing.scan(directory))
        expired = change.retire_expired(found, keep, keep_best)
        spare.remove(directory / spare.NAME)
        return expired


def remove(checkpoint: Path) -> None:
    """Take away a checkpoint that stands alone, all at once, or a file or a link of that name."""
    if fs.stat(checkpoint, follow=False):
        with Transaction(checkpoint.parent, checkpoint.name) as change:
            change.take_lock()
            change.clear_leftovers([])
            change.retire(checkpoint)


def _make_directories(directory: Path) -> None:
    if fs.is_directory(directory):
        return
    if directory.parent != directory:
        _make_directories(directory.parent)
    try:
        fs.make_directory(directory)
    except FileExistsError:
        if not fs.is_directory(directory):
            raise CheckpointError(f"cannot save into {directory}: it is not a directory") from None
