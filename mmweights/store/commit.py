"""Make a checkpoint appear whole or not at all, and make it disappear the same way.

The order of calls follows from three invariants:

1. A manifest is visible only when it and the files that it names are durable.
2. Nothing is retired until the checkpoint that replaces it is durable.
3. A file is deleted or reused only when no manifest that could survive a power cut names it.
"""

from __future__ import annotations

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from mmweights.errors import CheckpointError
from mmweights.format.records import DATA_FILE, MANIFEST
from mmweights.store import fs, spare
from mmweights.store.lock import Lock, is_abandoned, signature
from mmweights.store.reader import read_manifest
from mmweights.store.run import Checkpoint

_HIDDEN = r"\.(?:new|old-(?P<was>step-[0-9]+))-(?P<id>[0-9a-f]{8})-[0-9a-f]{8}-[0-9]{1,9}"


def new_id() -> str:
    return secrets.token_hex(4)


class Desk:
    """The right to write in a directory: its lock, and hidden names for work in progress."""

    def __init__(self, directory: Path, prefix: str = "") -> None:
        self.directory, self.prefix = directory, prefix
        _make_directories(directory)
        self.lock = Lock(directory / f"{prefix}.lock")
        self._settled = False  # Whether all the checkpoints that we can see are durable.

    def _hidden(self, kind: str, checkpoint_id: str) -> Path:
        return self.directory / f"{self.prefix}.{kind}-{checkpoint_id}-{signature()}"

    def _work_in_progress(self) -> dict[Path, re.Match[str]]:
        pattern = re.escape(self.prefix) + _HIDDEN
        matches = (re.fullmatch(pattern, name) for name in fs.list_directory(self.directory))
        return {self.directory / match[0]: match for match in matches if match}

    def clear_leftovers(self, found: list[Checkpoint]) -> None:
        """Remove what writers that failed or were killed left behind."""
        hidden = self._work_in_progress()
        dead = [directory for directory in hidden if self.lock.held or is_abandoned(directory)]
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

    def begin(self, checkpoint_id: str) -> Path:
        """Make the draft: the hidden directory that a checkpoint is written in."""
        draft = self._hidden("new", checkpoint_id)
        fs.make_directory(draft)
        return draft

    def commit(self, draft: Path, checkpoint_id: str, manifest: bytes, target: Path) -> None:
        """Publish a draft whose data files are durable."""
        self._publish(draft, checkpoint_id, manifest, target)
        self._settled = True

    def _publish(self, draft: Path, checkpoint_id: str, manifest: bytes, target: Path) -> None:
        fd = fs.open_file(draft / MANIFEST, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            fs.write(fd, memoryview(manifest), 0)
            fs.sync_file(fd)
        finally:
            fs.close(fd)
        if not fs.stat(target, follow=False):
            fs.sync_directory(draft)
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
        if not self._settled:
            fs.sync_directory(self.directory)  # The newest one's writer may have died too soon.
            self._settled = True
        if not fs.is_directory(checkpoint, follow=False):
            fs.unlink(checkpoint)  # The link, never what it points to.
            fs.sync_directory(self.directory)
            return
        retired = self._hidden(f"old-{checkpoint.name}", new_id())
        try:
            fs.rename(checkpoint, retired)
        except FileNotFoundError:
            return
        fs.sync_directory(self.directory)
        if reuse and self.lock.held:
            spare.adopt(retired)
        self._empty(retired, checkpoint.name)

    def anchor(self) -> None:
        """Make the path to the directory durable: whoever made it, us included, has not."""
        inner = Path(os.path.realpath(self.directory))
        for outer in inner.parents:
            if os.path.ismount(inner):
                return
            fs.sync_directory(outer)
            inner = outer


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
