"""Copy one checkpoint to a mirror, and retire what the mirror then no longer needs.

With several ranks, each sends its own files. The first prepares the folder, and writes the manifest
when all have sent.
"""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import CheckpointError, MirrorError, UnreadableError, join_first_few, log_done
from mmweights.format import manifest
from mmweights.format.records import MANIFEST, SHAREABLE, Header, Manifest
from mmweights.group import Group
from mmweights.mirror import remote
from mmweights.mirror.backend import with_retries
from mmweights.mirror.remote import TOP, Mirror, key_of
from mmweights.store import fs
from mmweights.store.checkpoint import Checkpoint, later_than, rolled_back, second_name
from mmweights.store.directory import KnownDirectory
from mmweights.store.listing import RETIRED
from mmweights.store.manifests import read_header
from mmweights.store.request import Policy


@dataclass(frozen=True)
class Upload:
    """A published checkpoint that is to go to a mirror."""

    path: Path
    header: Header
    sizes: dict[str, int]  # Of the files that this rank wrote, by the names that they have there.
    policy: Policy
    overwrite: bool

    def is_on_disk(self) -> bool:
        """Return whether it has been neither retired nor replaced since."""
        with suppress(UnreadableError):
            return read_header(self.path).id == self.header.id
        return False


class _Plan(NamedTuple):
    """Where an upload goes, and the mirror's keys for those of its files that it has already."""

    folder: str
    copies: dict[str, str]


class _Prepared(NamedTuple):
    """What the first rank keeps from preparing an upload until it publishes it."""

    plan: _Plan
    manifest: Manifest
    manifest_bytes: bytes


class Uploader:
    """Sends one run's checkpoints to one mirror, one at a time."""

    def __init__(self, mirror: Mirror, group: Group) -> None:
        self._mirror = mirror
        self._group = group
        self._sent_ids: set[str] = set()  # Of this process's checkpoints, while they are there.
        self.latest_arrived = 0  # The highest number of an upload that has arrived.
        self._policy = Policy()  # That upload's. A later save's best checkpoint may never arrive.

    def send(self, number: int, upload: Upload) -> None:
        """Copy a checkpoint, unless it leaves the disk first. Later saves have higher numbers."""
        began = time.perf_counter()
        prepared: _Prepared | None = None

        def prepare(is_on_each_disk: list[bool]) -> _Plan | None:
            nonlocal prepared
            prepared = self._prepare(upload) if all(is_on_each_disk) else None
            return prepared.plan if prepared else None

        def publish(sent_by_rank: list[int | None]) -> bool:
            assert prepared
            if None in sent_by_rank or not upload.is_on_disk():
                return False
            self._publish(upload, prepared, sum(filter(None, sent_by_rank)), began)
            return True

        plan = self._group.all_reduce("prepare an upload", upload.is_on_disk, prepare)
        if not plan:
            return
        if not self._group.all_reduce("upload", lambda: self._send_files(upload, plan), publish):
            return
        if number > self.latest_arrived:
            self.latest_arrived = number
            self._policy = upload.policy
        self._group.broadcast("tidy the mirror", lambda: self._tidy_up(upload, plan.folder))

    def _prepare(self, upload: Upload) -> _Prepared | None:
        """Check that the mirror may take a checkpoint, and make a folder ready for it."""
        try:
            data = (upload.path / MANIFEST).read_bytes()
        except FileNotFoundError:
            return None
        new = manifest.decode(data, str(upload.path))
        if new.header.id != upload.header.id:
            return None
        mirror = self._mirror
        mirrored = mirror.scan()
        if any(checkpoint.path.name == TOP for checkpoint in mirrored):
            raise CheckpointError(f"the mirror {mirror.location} is one checkpoint, not a run")
        self._sent_ids &= {checkpoint.id for checkpoint in mirrored}
        self._sent_ids.add(new.header.id)
        if not upload.overwrite:
            others = [c for c in mirrored if not self._is_ours(c, new.header)]
            mirror.check_against(new.header, others, [])
        folder = self._free_folder(upload.path.name, new, mirrored)
        mirror.mark_unfinished(folder, data if new.aliases else b"")
        remaining = [c for c in mirrored if c.path.name in mirror.folders]
        return _Prepared(_Plan(folder, self._already_there(remaining, new)), new, data)

    def _free_folder(self, name: str, new: Manifest, mirrored: list[Checkpoint]) -> str:
        """Return the folder to send to, with nothing in it that would be in the way."""
        files = self._mirror.folders.get(name, {})
        if MANIFEST not in files:
            # Ranks that save each by itself may be sending the same step.
            if RETIRED in files and not new.header.writer:
                self._mirror.clear(name, files)
            return name
        if not new.aliases and not any(file.endswith(".safetensors") for file in files):
            return name
        # Files with aliases cannot stand beside those of the checkpoint that they replace.
        for checkpoint in mirrored:
            if checkpoint.path.name == second_name(name):
                self._mirror.retire(checkpoint)
        return second_name(name)

    def _already_there(self, mirrored: list[Checkpoint], new: Manifest) -> dict[str, str]:
        """Return the mirror's key for each frozen file that its newest checkpoint has too."""
        mirror = self._mirror
        newest = next(filter(mirror.is_intact, mirrored), None)
        shareable = [file for file in new.files if SHAREABLE.fullmatch(file.name)]
        if not newest or not shareable:
            return {}
        if mirror.damaged and not self._is_ours(newest, new.header):
            return {}  # A load may have met the damage in a file that these checkpoints share.
        folder = newest.path.name
        try:
            old_files = mirror.read_manifest(folder).files
        except UnreadableError:
            return {}
        keys = {file.extents: key_of(folder, file.stored) for file in old_files}
        return {file.stored: keys[file.extents] for file in shareable if file.extents in keys}

    def _is_ours(self, checkpoint: Checkpoint, new: Header) -> bool:
        """Return whether this process sent a checkpoint, or another rank of its job did."""
        old = checkpoint.header
        if old and old.writer and new.writer and old.writer[0] == new.writer[0]:
            return True
        return checkpoint.id in self._sent_ids

    def _send_files(self, upload: Upload, plan: _Plan) -> int | None:
        """Return the bytes sent, or None if the checkpoint was replaced or retired meanwhile."""
        backend = self._mirror.backend
        sent = 0
        for name, size in upload.sizes.items():
            key = key_of(plan.folder, name)
            if name in plan.copies and backend.copy(plan.copies[name], key):
                continue
            try:
                with_retries(backend.send, key, upload.path / name)
            except (FileNotFoundError, MirrorError):
                if fs.stat(upload.path / name):
                    raise
                return None
            sent += size
        return sent

    def _publish(self, upload: Upload, prepared: _Prepared, sent: int, began: float) -> None:
        """Write the manifest if all the files are there, and delete those that it does not name."""
        mirror = self._mirror
        folder = prepared.plan.folder
        sizes = {name: item.size for name, item in mirror.files_in(folder).items()}
        expected = {file.stored: file.size for file in prepared.manifest.files}
        if lost := [name for name, size in expected.items() if sizes.get(name) != size]:
            raise MirrorError(
                f"{mirror.location / folder} lacks {join_first_few(lost)}, which were sent"
            )
        with_retries(mirror.backend.write, key_of(folder, MANIFEST), prepared.manifest_bytes)
        log_done("Mirrored", upload.header.step, mirror.location / folder, sent, began)
        # Ranks that save each by itself may be sending the same step.
        strays = set() if upload.header.writer else sizes.keys() - expected.keys()
        mirror.clear(folder, strays)

    def _tidy_up(self, upload: Upload, folder: str) -> None:
        try:
            self._retire_others(upload, folder)
        except MirrorError as error:
            run = KnownDirectory.at(upload.path.parent)
            run.warn_once(f"Could not tidy up: {error}. Later saves will try again.")

    def _retire_others(self, upload: Upload, folder: str) -> None:
        mirror = self._mirror
        header = upload.header
        mirrored = mirror.scan()
        undone = rolled_back(mirrored)
        undone += [c for c in mirrored if c.step == header.step and c.path.name != folder]
        if upload.overwrite:
            later = later_than(header.step or 0, mirrored)
            undone = [c for c in later if not self._is_ours(c, header)] + undone
        rest = [checkpoint for checkpoint in mirrored if checkpoint not in undone]
        # Any that are later than all of ours are damaged, and must not count against them.
        newest_step = max((c.step for c in rest if self._is_ours(c, header)), default=0)
        earlier = [checkpoint for checkpoint in rest if checkpoint.step <= newest_step]
        expired = remote.expired(earlier, self._policy, mirror.is_intact)
        mirror.retire_all(list(dict.fromkeys(undone + expired)), newest_step)
