"""Copy one checkpoint to a mirror.

The first rank plans the upload. Each file is sent by a rank that has it on its disk, and the first
writes the manifest when all are there.
"""

from __future__ import annotations

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import MirrorError, UnreadableError, join_first_few, log_done
from mmweights.format import manifest
from mmweights.format.records import DATA_FILE, MANIFEST, SHAREABLE, File, Manifest
from mmweights.group import Group
from mmweights.mirror import removal
from mmweights.mirror.backend import with_retries
from mmweights.mirror.remote import Mirror, key_of
from mmweights.store import fs
from mmweights.store.checkpoint import STEP_NAME, Checkpoint, directory_name, second_name
from mmweights.store.listing import RETIRED
from mmweights.store.manifests import read_header
from mmweights.store.reader import Reader

_WRITER = re.compile(r"-([0-9]+)[a-z0-9]*\.bin$")  # The rank, in a data file's name.


class _Wanted(NamedTuple):
    """A file that the mirror lacks."""

    number: int  # Its position in the manifest.
    name: str  # As it is stored.
    size: int
    writer: int  # The rank that is likeliest to have it.
    source: str | None  # The key of a file in the mirror that has the same bytes.


class Plan(NamedTuple):
    """What every rank needs to know of an upload."""

    name: str  # Of the checkpoint's directory in the run.
    id: str
    folder: str  # Where it goes in the mirror.
    files: list[_Wanted]
    is_new: bool  # This process has just saved it, so its bytes need no check.


class Upload:
    """The first rank's part in one upload. Call `begin` before `send_files`, and `publish` last."""

    def __init__(self, mirror: Mirror, path: Path, data: bytes, new: Manifest) -> None:
        self._mirror = mirror
        self._path = path
        self._data = data
        self._new = new
        self._side_files: list[str] = []  # They go as they are, and may have been deleted.
        self._began = time.perf_counter()

    @staticmethod
    def of(mirror: Mirror, checkpoint: Checkpoint) -> Upload | None:
        """Return the upload of a checkpoint on the disk, or None if it can no longer be read."""
        with suppress(FileNotFoundError, UnreadableError):
            data = checkpoint.manifest.read_bytes()
            new = manifest.decode(data, str(checkpoint.path))
            if new.header.id == checkpoint.id:
                return Upload(mirror, checkpoint.path, data, new)
        return None

    @property
    def is_thinned(self) -> bool:
        return self._new.header.thinned

    def was_thinned_meanwhile(self) -> bool:
        """Return whether the disk has the checkpoint still, but no longer its optimizer."""
        with suppress(UnreadableError):
            now = read_header(self._path)
            return now.id == self._new.header.id and now.thinned and not self.is_thinned
        return False

    def plan(self, is_new: bool, frozen_source: Checkpoint | None) -> Plan:
        """Choose the folder and the files. Frozen ones may be copied from `frozen_source`."""
        new = self._new
        earlier = next((c for c in self._mirror.seen() if c.id == new.header.id), None)
        folder = earlier.path.name if earlier else self._free_folder()
        arrived = self._arrived(folder, earlier)
        sources = self._frozen_keys(frozen_source) if frozen_source and not earlier else {}
        files = [
            _Wanted(number, file.stored, file.size, _writer_of(file), sources.get(file.stored))
            for number, file in enumerate(new.files)
            if file.stored not in arrived and not file.is_side_file
        ]
        self._side_files = [
            f.stored for f in new.files if f.is_side_file and f.stored not in arrived
        ]
        return Plan(self._path.name, new.header.id, folder, files, is_new)

    def _arrived(self, folder: str, earlier: Checkpoint | None) -> set[str]:
        """Return the files that an earlier upload of this checkpoint has put in its folder."""
        if self._new.header.id in self._mirror.damaged:
            return set()
        found = self._mirror.seen_files().get(folder, {})
        sizes = {name: item.size for name, item in found.items()}
        # An alias does not show whose file it is, unless the manifest is there too.
        files = [file for file in self._new.files if earlier or not file.alias]
        return {file.stored for file in files if sizes.get(file.stored) == file.size}

    def _free_folder(self) -> str:
        """Return the first folder for this step in which the upload would write over nothing."""
        header = self._new.header
        folder = directory_name(header.step or 0, header.prefix)
        while not self._can_share(folder):
            folder = second_name(folder)
            if not STEP_NAME.fullmatch(folder):
                raise MirrorError(
                    f"{self._mirror.location} has no folder left for step {header.step}: it must "
                    "be possible to delete the earlier saves of that step"
                )
        return folder

    def _can_share(self, folder: str) -> bool:
        """Return whether a folder has no other save's files that could clash with this one's.

        Data files have their checkpoint's id in their names, but files with aliases do not.
        """
        files = self._mirror.files_in(folder)
        if not self._new.aliases:
            return not any(name.endswith(".safetensors") for name in files)
        if MANIFEST in files:
            return False
        with suppress(UnreadableError):
            return self._mirror.read_manifest(folder, RETIRED).header.id == self._new.header.id
        return True

    def _frozen_keys(self, source: Checkpoint) -> dict[str, str]:
        """Return the mirror's key for each frozen file that one of its checkpoints has too."""
        shareable = [file for file in self._new.files if SHAREABLE.fullmatch(file.name)]
        if not shareable:
            return {}
        folder = source.path.name
        try:
            old_files = self._mirror.read_manifest(folder).files
        except UnreadableError:
            return {}
        faulty = self._mirror.faulty_files(source)
        keys = {f.extents: key_of(folder, f.stored) for f in old_files if f.stored not in faulty}
        return {file.stored: keys[file.extents] for file in shareable if file.extents in keys}

    def begin(self, plan: Plan) -> None:
        """Mark the folder as unfinished, unless a manifest is there to say what belongs in it."""
        files = self._mirror.seen_files().get(plan.folder, {})
        if MANIFEST not in files:
            listed = self._data if self._new.aliases else b""
            removal.mark_unfinished(self._mirror, plan.folder, files, listed)

    def publish(self, plan: Plan, sent: int) -> list[str]:
        """Write the manifest if all the files are there. Return the files that it makes unneeded.

        Any other save's files stay for now. Its writer may be about to put its manifest there.
        """
        mirror = self._mirror
        for name in self._side_files:
            if fs.is_file(self._path / name):
                with_retries(mirror.backend.send, key_of(plan.folder, name), self._path / name)
        replaced = mirror.checkpoint_in(plan.folder)
        self._require_files(plan.folder)
        old_files = mirror.listed_sizes(replaced) if replaced and replaced.id != plan.id else None
        with_retries(mirror.backend.write, key_of(plan.folder, MANIFEST), self._data)
        # Another writer may have cleared the files as a killed upload's. Retire nothing then.
        mirror.look_again([plan.folder])
        self._require_files(plan.folder)
        own_files = mirror.note_manifest(plan.folder, self._new)
        mirror.damaged.discard(plan.id)
        step = self._new.header.step
        log_done("Mirrored", step, mirror.location / plan.folder, sent, self._began)
        old_names = filter(DATA_FILE.fullmatch, old_files or ())
        return [*(name for name in old_names if name not in own_files), RETIRED]

    def _require_files(self, folder: str) -> None:
        files = self._mirror.seen_files().get(folder, {})
        sizes = {name: item.size for name, item in files.items()}
        if lost := [f.stored for f in self._new.vital_files if sizes.get(f.stored) != f.size]:
            raise MirrorError(
                f"{self._mirror.location / folder} lacks {join_first_few(lost)}, which were sent"
            )


def _writer_of(file: File) -> int:
    match = _WRITER.search(file.name)
    return int(match[1]) if match else 0


def is_on_disk(run: Path, plan: Plan) -> bool:
    """Return whether a checkpoint has been neither retired nor replaced since it was planned."""
    with suppress(UnreadableError):
        return read_header(run / plan.name).id == plan.id
    return False


def share_out(run: Path, plan: Plan, group: Group) -> list[_Wanted] | None:
    """Return the files that this rank is to send, or None if no rank has one of them intact."""
    own: list[_Wanted] = []

    def take_own() -> list[_Wanted]:
        written_here = [file for file in plan.files if file.writer % group.size == group.rank]
        own.extend(_intact(run, plan, written_here))
        return [file for file in written_here if file not in own]

    def deal(offers: list[list[_Wanted]]) -> list[list[_Wanted] | None]:
        senders = {file: rank for rank, files in enumerate(offers) for file in files}
        if len(senders) < len(elsewhere):
            return [None] * group.size
        return [[f for f in files if senders[f] == rank] for rank, files in enumerate(offers)]

    elsewhere = group.all_reduce("find the files", take_own, _joined)
    if not elsewhere:
        return own
    if group.size == 1:
        return None
    # After a restart, the ranks may be on other disks than they were.
    dealt = group.reduce_scatter("find the rest", lambda: _intact(run, plan, elsewhere), deal)
    return None if dealt is None else own + dealt


def _joined(files_by_rank: list[list[_Wanted]]) -> list[_Wanted]:
    return [file for files in files_by_rank for file in files]


def _intact(run: Path, plan: Plan, files: list[_Wanted]) -> list[_Wanted]:
    """Return those of some files that this rank's disk has, undamaged."""
    directory = run / plan.name
    present = []
    for file in files:
        status = fs.stat(directory / file.name)
        if status and status.st_size == file.size:
            present.append(file)
    if plan.is_new or not present:
        return present
    with suppress(UnreadableError), Reader.on_disk(directory / MANIFEST) as reader:
        if reader.manifest.header.id == plan.id:
            damage = reader.find_damage(file.number for file in present)
            damaged = {number for number, _ in damage}
            return [file for file in present if file.number not in damaged]
    return []


def send_files(mirror: Mirror, run: Path, plan: Plan, files: list[_Wanted]) -> int | None:
    """Return the bytes sent, or None if the checkpoint was replaced or retired meanwhile."""
    backend = mirror.backend
    sent = 0
    for file in files:
        key = key_of(plan.folder, file.name)
        if file.source and backend.copy(file.source, key):
            continue
        path = run / plan.name / file.name
        try:
            with_retries(backend.send, key, path)
        except (FileNotFoundError, MirrorError):
            if fs.stat(path):
                raise
            return None
        sent += file.size
    return sent
