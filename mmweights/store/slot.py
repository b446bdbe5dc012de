"""The place of one new checkpoint, held under the lock from admission to retention."""

from __future__ import annotations

import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mmweights.errors import CheckpointError, DamageError
from mmweights.format.manifest import checksum
from mmweights.format.records import MAX_STEP, Header
from mmweights.store import fs, known, retention, run, spare
from mmweights.store.commit import Desk, new_id
from mmweights.store.reader import read_header


@dataclass(frozen=True)
class Request:
    """What a save asks of a run."""

    step: int | None = None
    metric: float | None = None
    mode: str = "min"
    keep: int | None = None
    keep_best: int = 1
    overwrite: bool = False
    model: int | None = None
    with_optimizer: bool = True
    writer: tuple[str, int, int] | None = None  # Job, rank and call, if ranks save on their own.


class Slot:
    """For a checkpoint that stands alone at `target`. `draft` is None if there is nothing to do."""

    desk: Desk
    draft: Path | None = None
    previous: Path | None = None
    first = True  # No earlier save vouches for the path that leads here.

    def __init__(self, target: Path) -> None:
        if fs.stat(target) and not fs.is_directory(target):
            raise CheckpointError(
                f"cannot save to {target}: a checkpoint is a directory, and that is a file"
            )
        if run.scan(target):
            raise CheckpointError(f"cannot save to {target}: it is a run that save_flat wrote")
        with suppress(DamageError):
            if read_header(target).step is not None:
                raise CheckpointError(
                    f"cannot save to {target}: it is a checkpoint that save_flat wrote"
                )
        self.target, self.header = target, Header(new_id(), time.time())
        self._turn = threading.RLock()

    def begin(self) -> None:
        """Take the lock and make the draft. Call `close` afterwards, even if this fails."""
        # Not the name itself: other tools take whatever contains it for one of their checkpoints.
        self.desk = Desk(self.target.parent, f".{checksum(os.fsencode(self.target.name)):016x}")
        found = run.locate(self.target) if run.is_checkpoint(self.target) else []
        self.desk.clear_leftovers(found)
        self.first = not any(c.header for c in found)
        self.draft = self.desk.begin(self.header.id)

    def commit(self, manifest: bytes) -> None:
        # Ctrl-C can make the caller close the slot just as a background thread takes it over.
        with self._turn:
            if not self.draft:
                raise CheckpointError(f"the save of {self.target} was interrupted")
            if self.first:
                self.desk.anchor()
            self.desk.commit(self.draft, self.header.id, manifest, self.target)
            self._retire()

    def _retire(self) -> None:
        """Nothing else depends on a checkpoint that stands alone."""

    def close(self) -> None:
        with self._turn:
            draft, self.draft = self.draft, None
            try:
                if draft:
                    with suppress(OSError):  # The next save clears it.
                        spare.remove(draft)
            finally:
                if hasattr(self, "desk"):
                    self.desk.lock.release()


class RunSlot(Slot):
    """For a step of a run."""

    def __init__(self, directory: Path, request: Request) -> None:
        if run.is_checkpoint(directory):
            raise CheckpointError(
                f"cannot save into {directory}: it is one checkpoint, not a run. "
                f"Pass a run directory, such as {directory.parent}."
            )
        self.directory, self.request, self._turn = directory, request, threading.RLock()

    def begin(self) -> None:
        directory, request = self.directory, self.request
        self.desk = Desk(directory)
        found = run.scan(directory)
        self.desk.clear_leftovers(found)
        spare.inherit(directory)
        if (peer := self._saved_by_peer(found)) and peer.header:
            self.target, self.header = peer.path, peer.header
            return
        step, metric = request.step, request.metric
        if step is None:
            peer, loadable = self._same_call(found), found or run.locate(directory)
            step = peer.step if peer else loadable[0].step + 1 if loadable else 1
        if step > MAX_STEP:
            raise CheckpointError(f"{directory} has no step after {step - 1}")
        same = next((c for c in found if c.step == step), None)
        header = Header(
            new_id(), time.time(), step, metric, request.mode, request.model, request.writer
        )
        if not request.overwrite:
            retention.admit(directory, found, header, request.with_optimizer)
            if metric is None and same and same.header:  # A final save must not unseat the best.
                header = replace(header, metric=same.header.metric, mode=same.header.mode)
        self.target = same.path if same else directory / run.directory_name(step)
        if fs.stat(self.target, follow=False) and not fs.is_directory(self.target, follow=False):
            raise CheckpointError(
                f"cannot save step {step}: {self.target} is a link or a file; remove it"
            )
        self.header = header
        self.previous = next((c.manifest for c in found if c.header), None)
        self.first = self.previous is None
        self.draft = self.desk.begin(header.id)

    def _peers(self, found: list[run.Checkpoint]) -> list[tuple[run.Checkpoint, int]]:
        """What other ranks of this job saved of the same model, with the number of each call."""
        mine = self.request.writer
        return [
            (c, theirs[2])
            for c in found
            if mine and c.header and (theirs := c.header.writer)
            if theirs[0] == mine[0]
            and theirs[1] != mine[1]
            and c.header.model == self.request.model
        ]

    def _same_call(self, found: list[run.Checkpoint]) -> run.Checkpoint | None:
        mine = self.request.writer
        return next((c for c, call in self._peers(found) if mine and call == mine[2]), None)

    def _saved_by_peer(self, found: list[run.Checkpoint]) -> run.Checkpoint | None:
        """When every rank of DDP makes the same call, one checkpoint is enough.

        Rank 0's replaces another's, because DDP takes its buffers from rank 0, unless the others
        have already saved a later step.
        """
        if not (mine := self.request.writer):
            return None
        (_, rank, own_call), step = mine, self.request.step
        same, later = None, None
        for peer, call in self._peers(found):
            ahead = call - own_call if step is None else peer.step - step
            if ahead == 0 and call >= own_call:
                same = peer
            elif ahead > 0 and call > own_call:
                later = peer
        return (same or later) if rank or later else None

    def _retire(self) -> None:
        known.remember(self.target)
        request, step = self.request, self.header.step or 0
        found = run.scan(self.desk.directory)
        # Oldest first: until the last is gone, a crash leaves the run as it was.
        if request.overwrite:
            for later in reversed(found):
                if later.step > step:
                    self.desk.retire(later.path)
        if request.keep is not None:
            # Any that are later are damaged, and must not count against this one.
            earlier = [c for c in found if c.step <= step]
            expired = retention.expired(earlier, request.keep, request.keep_best)
            for checkpoint in expired:
                known.forget(checkpoint.path)
                try:
                    self.desk.retire(checkpoint.path, reuse=checkpoint is expired[-1])
                except PermissionError:
                    if sys.platform != "win32":  # There it is open: the next save looks again.
                        raise
