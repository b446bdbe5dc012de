"""Copy a run's checkpoints to its mirror, on a thread, one at a time and the newest first.

With several ranks, each has such a thread and sends its own files. The threads go in step: the
first rank chooses the checkpoint, and writes the manifest when all have sent.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from mmweights.errors import (
    CheckpointError,
    MirrorError,
    UnreadableError,
    join_first_few,
    log_done,
    warn,
)
from mmweights.format import manifest
from mmweights.format.records import MANIFEST, SHAREABLE, File, Header
from mmweights.mirror.backend import with_retries
from mmweights.mirror.remote import Mirror, key_of
from mmweights.store import commit, fs, listing, retention
from mmweights.store.listing import RETIRED, Checkpoint
from mmweights.store.reader import read_header
from mmweights.store.retention import Policy
from mmweights.store.run import Run
from mmweights.store.url import Location

Exchange = Callable[[Callable[[], Any], Callable[[list[Any]], list[Any]]], Any]  # As a channel's.


def alone(offer: Callable[[], Any], answer: Callable[[list[Any]], list[Any]]) -> Any:
    return answer([offer()])[0]


@dataclass(frozen=True)
class Upload:
    """A committed checkpoint."""

    path: Path
    header: Header
    files: list[File]  # Those that this rank wrote.
    policy: Policy
    overwrite: bool


class Uploads:
    def __init__(self, run: Run, mirror: Location, exchange: Exchange) -> None:
        self._run, self._mirror, self._exchange = run, Mirror.at(mirror), exchange
        self._changed = threading.Condition()
        self._pending: dict[int, Upload] = {}  # By the number of the save, the same on all ranks.
        self._added = self._failed_at = 0
        self._published = 0, Policy()  # The number and the policy of the latest that has arrived.
        self._ours: set[str] = set()
        self._sending: Upload | None = None
        self._is_running = self._is_awaited = self._was_spared = self._took_newest = False
        self._error: BaseException | None = None
        self._earlier_error: BaseException | None = None

    @staticmethod
    def of(run: Run, mirror: Location, exchange: Exchange = alone) -> Uploads:
        found = run.uploads.setdefault((mirror, exchange), Uploads(run, mirror, exchange))
        return cast(Uploads, found)

    def for_a_save(self) -> Uploads:
        """The save is to raise what has failed so far, once it has done its own work."""
        with self._changed:
            self._earlier_error, self._error = self._error or self._earlier_error, None
        return self

    def add(self, upload: Upload) -> None:
        with self._changed:
            self._added += 1
            self._pending[self._added] = upload
            self._ours.add(upload.header.id)
            if self._is_running:
                return
            self._is_running = True
        try:
            threading.Thread(target=self._work, name="mmweights-mirror").start()
        except RuntimeError:  # No more threads, or the interpreter is already exiting.
            self._work()

    def holds(self, checkpoint: Path) -> bool:
        with self._changed:
            held = self._sending is not None and self._sending.path.name == checkpoint.name
            self._was_spared |= held
            return held

    def wait(self) -> None:
        with self._changed:
            self._is_awaited = self._is_running
            self._changed.wait_for(lambda: not self._is_running)
        self.for_a_save().raise_earlier_failure()

    def raise_earlier_failure(self) -> None:
        error, self._earlier_error = self._earlier_error, None
        if error:
            raise error

    def _work(self) -> None:
        while True:
            with self._changed:
                # What failed stays pending, and is tried again after the next save.
                if max(self._pending, default=0) <= self._failed_at:
                    self._is_running = self._is_awaited = False
                    self._changed.notify_all()
                    return
            everyone_has = self._added
            try:
                number, everyone_has = self._exchange(self._offer, self._choose)
                self._copy(number)
            except BaseException as error:
                self._error, self._failed_at = error, everyone_has

    def _offer(self) -> tuple[int, bool]:
        return self._added, self._is_awaited

    def _choose(self, offers: list[tuple[int, bool]]) -> list[tuple[int, int]]:
        """The newest, by turns with what has outlived its place among the newest."""
        everyone_has = min(added for added, _ in offers)
        number = max(ready := [n for n in self._pending.copy() if n <= everyone_has])
        policy = self._pending[number].policy
        keep = policy.rolling.keep if policy.rolling else policy.keep
        lasting = [n for n in ready if keep and n <= everyone_has - keep and self._is_here(n)]
        if lasting and self._took_newest and not any(awaited for _, awaited in offers):
            number = lasting[-1]
        self._took_newest = number == everyone_has
        return [(number, everyone_has)] * len(offers)

    def _is_here(self, number: int) -> bool:
        with suppress(UnreadableError):
            return read_header(self._pending[number].path).id == self._pending[number].header.id
        return False

    def _copy(self, number: int) -> None:
        began, upload = time.perf_counter(), self._pending[number]

        def prepare(here: list[bool]) -> list[Any]:
            return [self._prepare(upload) if all(here) else None] * len(here)

        def publish(sizes: list[int | None]) -> list[None]:
            if None not in sizes and self._is_here(number):
                # Not a later save's policy, whose best checkpoint may never arrive.
                if number > self._published[0]:
                    self._published = number, upload.policy
                self._publish(upload, sum(filter(None, sizes)), began)
            return [None] * len(sizes)

        with self._changed:
            self._sending = upload
        try:
            if plan := self._exchange(lambda: self._is_here(number), prepare):
                self._exchange(lambda: self._send(upload, *plan), publish)
        finally:
            with self._changed:
                self._sending, was_spared, self._was_spared = None, self._was_spared, False
            if was_spared:
                self._retire_spared()
        with self._changed:
            del self._pending[number]
            self._failed_at = 0
            if not self._pending:  # Whatever failed has been sent since, or is not needed.
                self._error = None

    def _prepare(self, upload: Upload) -> tuple[str, dict[str, str]] | None:
        """Return the folder to send to, and the mirror's keys for the files that it has already."""
        mirror, header = self._mirror, upload.header
        try:
            self._data = (upload.path / MANIFEST).read_bytes()
        except FileNotFoundError:
            return None
        self._manifest = manifest.decode(self._data, str(upload.path))
        if self._manifest.header.id != header.id:
            return None
        found = mirror.scan()
        if "" in (c.path.name for c in found):
            raise CheckpointError(f"the mirror {mirror.location} is one checkpoint, not a run")
        if not upload.overwrite:
            mirror.refuse(header, [c for c in found if not self._is_ours(c, header)], [])
        folder, aliases = upload.path.name, self._manifest.aliases
        held = mirror.folders.get(folder, {})
        # Files with aliases cannot stand beside those of the checkpoint that they replace.
        if MANIFEST in held and (aliases or any(n.endswith(".safetensors") for n in held)):
            folder = listing.second_name(folder)
            for old in (c for c in found if c.path.name == folder):
                mirror.retire(old)
            found = [c for c in found if c.path.name != folder]
        elif MANIFEST not in held and RETIRED in held and not header.writer:
            mirror.clear(folder, held)
        mirror.mark(folder, self._data if aliases else b"")
        self._folder = folder
        return folder, self._already_there(found, header)

    def _already_there(self, found: list[Checkpoint], header: Header) -> dict[str, str]:
        mirror = self._mirror
        usable = next((c for c in found if mirror.is_intact(c)), None)
        shareable = [file for file in self._manifest.files if SHAREABLE.fullmatch(file.name)]
        # A load that met damage may have met it in a file that these checkpoints share.
        if not usable or not shareable or (mirror.damaged and not self._is_ours(usable, header)):
            return {}
        try:
            theirs = {f.extents: f.stored for f in mirror.read_manifest(usable.path.name).files}
        except UnreadableError:
            return {}
        same = (file for file in shareable if file.extents in theirs)
        return {file.name: key_of(usable.path.name, theirs[file.extents]) for file in same}

    def _is_ours(self, checkpoint: Checkpoint, new: Header) -> bool:
        old = checkpoint.header
        same_job = old and old.writer and new.writer and old.writer[0] == new.writer[0]
        return bool(same_job or (old and old.id in self._ours))

    def _send(self, upload: Upload, folder: str, copies: dict[str, str]) -> int | None:
        """Return the bytes sent, or None if the checkpoint was replaced or dropped meanwhile."""
        backend, sent = self._mirror.backend, 0
        for file in upload.files:
            key = key_of(folder, file.stored)
            if file.name not in copies or not backend.copy(copies[file.name], key):
                try:
                    with_retries(backend.send, key, upload.path / file.stored)
                except (FileNotFoundError, MirrorError):
                    if fs.stat(upload.path / file.stored):
                        raise
                    return None
                sent += file.size
        return sent

    def _publish(self, upload: Upload, sent: int, began: float) -> None:
        mirror, folder, header = self._mirror, self._folder, upload.header
        held = mirror.contents(folder).get(folder, {})
        sizes = {name: item.size for name, item in held.items()}
        if lost := [f.stored for f in self._manifest.files if sizes.get(f.stored) != f.size]:
            raise MirrorError(
                f"{mirror.location / folder} lacks {join_first_few(lost)}, which were sent"
            )
        with_retries(mirror.backend.write, key_of(folder, MANIFEST), self._data)
        log_done("Mirrored", header.step, mirror.location / folder, sent, began)
        # Ranks that save each by itself may be sending the same step.
        strays = set() if header.writer else held.keys() - {f.stored for f in self._manifest.files}
        mirror.clear(folder, strays)
        try:
            self._retire_mirrored(upload)
        except MirrorError as error:
            if str(error) not in self._run.warned:
                self._run.warned.add(str(error))
                warn(f"Could not tidy up: {error}. Later saves will try again.")

    def _retire_mirrored(self, upload: Upload) -> None:
        mirror, header, found = self._mirror, upload.header, self._mirror.scan()
        later = retention.after(found, header.step or 0) if upload.overwrite else []
        undone = [c for c in later if not self._is_ours(c, header)] + retention.rolled_back(found)
        undone += [c for c in found if c.step == header.step and c.path.name != self._folder]
        for checkpoint in dict.fromkeys(undone):
            mirror.retire(checkpoint)
        # Any that are later than all of ours are damaged, and must not count against them.
        newest = max(
            (c.step for c in found if c not in undone and self._is_ours(c, header)), default=0
        )
        earlier = [c for c in found if c not in undone and c.step <= newest]
        for checkpoint in retention.expired(earlier, self._published[1], mirror.is_intact):
            mirror.retire(checkpoint)
        mirror.clear_leftovers(before=newest)

    def _retire_spared(self) -> None:
        with suppress(OSError), commit.Transaction(self._run.directory) as change:
            change.take_lock(only_removing=True)
            change.apply_rule()
            change.warn_of_failures()
