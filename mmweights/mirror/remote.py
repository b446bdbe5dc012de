"""The run that a mirror holds. It is laid out as on a disk, but nothing there can be renamed.

So a checkpoint's manifest is written last and deleted first. While a folder has data files and no
manifest, it has a file named RETIRED, which tells any reader that it is not a checkpoint.
"""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import CheckpointError, DamageError, UnreadableError, log_done
from mmweights.format import manifest
from mmweights.format.records import DATA_FILE, MANIFEST, MAX_MANIFEST_BYTES, Header, Manifest
from mmweights.mirror.backend import Backend, Item, with_retries
from mmweights.mirror.bucket import Bucket
from mmweights.mirror.folder import PARTIAL, Folder
from mmweights.store import admission, listing, retention, windows
from mmweights.store.checkpoint import (
    RECENT,
    STEP_NAME,
    Checkpoint,
    later_than,
    newest_first,
    not_rolled_back,
    rolled_back,
)
from mmweights.store.listing import RETIRED
from mmweights.store.request import Policy
from mmweights.store.url import Location, Url

THREADS = 8
TOP = ""  # As a folder's name: the mirror's location itself.
_CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")
_mirrors: dict[tuple[int, Location], Mirror] = {}  # By process: obstore does not survive a fork.

Folders = dict[str, dict[str, Item]]  # Each folder's files, by name.


class _ListedManifest(NamedTuple):
    """One version of one folder's manifest."""

    folder: str
    item: Item


class Mirror:
    """Lists, reads and retires the checkpoints in one bucket's folder or one directory."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.folders: Folders = {}  # As last listed.
        self.damaged: set[str] = set()  # The ids of checkpoints that a load could not use.
        self._headers: dict[_ListedManifest, Header | None] = {}
        self._listing: list[Checkpoint] | None = None
        self._bucket: Bucket | None = None
        self._bucket_settings: dict[str, str] = {}

    @staticmethod
    def at(location: Location) -> Mirror:
        return _mirrors.setdefault((os.getpid(), location), Mirror(location))

    @property
    def backend(self) -> Backend:
        if not isinstance(self.location, Url):
            return Folder(self.location)
        # A client keeps the keys that it was made with, so new keys need a new client.
        settings = {k: v for k, v in os.environ.items() if k.startswith(_CLOUD_VARIABLES)}
        if not self._bucket or settings != self._bucket_settings:
            self._bucket = Bucket(self.location)
            self._bucket_settings = settings
        return self._bucket

    def scan(self, most: int | None = None, retry: bool = True) -> list[Checkpoint]:
        """Return the checkpoints, newest first. If the location is one checkpoint, return that."""
        folders = self._list(TOP, retry)
        self.folders = folders
        manifests = [
            _ListedManifest(name, files[MANIFEST])
            for name, files in folders.items()
            if MANIFEST in files
        ]
        still_there = set(manifests)
        self._headers = {
            m: header for m, header in self._headers.copy().items() if m in still_there
        }
        at_top = [listed for listed in manifests if listed.folder == TOP]
        if at_top:  # The location is one checkpoint, and not a run.
            checkpoints = self._checkpoints_of(at_top)
        else:
            manifests.sort(key=lambda listed: _step_of(listed.folder), reverse=True)
            checkpoints = newest_first(self._checkpoints_of(manifests[:most]))
        self._listing = checkpoints
        return checkpoints

    def cached_listing(self) -> list[Checkpoint]:
        """Return the newest checkpoints for a save, which goes on if the mirror does not answer.

        The mirror is asked only if there is no listing of it yet.
        """
        if self._listing is None:
            self._listing = []
            with suppress(CheckpointError):
                self.scan(RECENT, retry=False)
        return self._listing[:RECENT]

    def files_in(self, folder: str) -> dict[str, Item]:
        """List one folder now, and return its files."""
        files = self._list(folder, retry=True).get(folder, {})
        self.folders[folder] = files
        return files

    def still_holds(self, checkpoint: Checkpoint) -> bool:
        """Return whether a checkpoint from a scan has been neither retired nor replaced since."""
        folder = checkpoint.path.name
        item = self.files_in(folder).get(MANIFEST)
        present = self._checkpoints_of([_ListedManifest(folder, item)]) if item else []
        return any(other.id == checkpoint.id for other in present)

    def _list(self, folder: str, retry: bool) -> Folders:
        items = with_retries(self.backend.items, folder) if retry else self.backend.items(folder)
        folders: Folders = defaultdict(dict)
        for key, item in items.items():
            first, slash, rest = key.partition("/")
            if slash and STEP_NAME.fullmatch(first):
                folders[first][rest] = item
            else:
                folders[TOP][key] = item
        return dict(folders)

    def _checkpoints_of(self, manifests: list[_ListedManifest]) -> list[Checkpoint]:
        """Read the headers that are not known yet. One that has just been retired is left out."""
        headers = self._headers

        def read(listed: _ListedManifest) -> None:
            with suppress(FileNotFoundError):
                headers[listed] = self._read_header(listed)

        windows.in_parallel(read, [m for m in manifests if m not in headers], THREADS)
        checkpoints = []
        for listed in manifests:
            if listed in headers:
                header = headers[listed]
                step = header.step if header else None
                if step is None:
                    step = _step_of(listed.folder)
                path = Path(listed.folder, MANIFEST)
                checkpoints.append(Checkpoint(path, step, header, mirror=self.location))
        return checkpoints

    def _read_header(self, listed: _ListedManifest) -> Header | None:
        key = key_of(listed.folder, MANIFEST)
        size = min(listed.item.size, manifest.HEAD_BYTES)
        try:
            head = bytes(with_retries(self.backend.read, key, 0, size))
            return manifest.decode_header(head, str(self.location / key))
        except DamageError:
            return None

    def read_manifest(self, folder: str) -> Manifest:
        location = self.location / key_of(folder, MANIFEST)
        data = self._read_small_file(folder, MANIFEST)
        if data is None:
            raise DamageError(f"{location} is missing")
        return manifest.decode(data, str(location))

    def _read_small_file(self, folder: str, name: str) -> bytes | None:
        item = self.files_in(folder).get(name)
        if item is None:
            return None
        size = min(item.size, MAX_MANIFEST_BYTES)
        try:
            return bytes(with_retries(self.backend.read, key_of(folder, name), 0, size))
        except FileNotFoundError:
            return None

    def check_can_save(self, new: Header, local: list[Checkpoint]) -> None:
        """Refuse a save that the mirror would refuse, as far as is known without waiting for it."""
        try:
            self.check_against(new, self.cached_listing(), local)
        except CheckpointError:
            self._listing = None  # It may have been pruned since.
            self.check_against(new, self.cached_listing(), local)

    def check_against(
        self, new: Header, mirrored: list[Checkpoint], local: list[Checkpoint]
    ) -> None:
        """Refuse a save that would replace or precede any of these mirrored checkpoints."""
        incoming = Checkpoint(Path(), new.step or 0, new)
        dropped = rolled_back([*mirrored, *local, incoming])
        counted = [checkpoint for checkpoint in mirrored if checkpoint not in dropped]
        admission.check_can_save(self.location, counted, new, self.is_intact, self.is_intact)

    def mark_later_as_damaged(self, loaded: Header) -> None:
        """Note that a load wanted the newest and took this one, so later ones block no save."""
        for checkpoint in later_than(loaded.step or 0, self._listing or []):
            if checkpoint.header and not loaded.undoes(checkpoint.header):
                self.damaged.add(checkpoint.header.id)

    def is_intact(self, checkpoint: Checkpoint) -> bool:
        """Return whether the header is readable and no load has found damage.

        Data files are not checked, as that would download them.
        """
        return bool(checkpoint.header and checkpoint.header.id not in self.damaged)

    def retire_all(self, checkpoints: list[Checkpoint], newest_step: int) -> None:
        """Retire checkpoints, and delete what killed uploads and retirements left behind.

        A folder after `newest_step` is left alone, as it may be on its way.
        """
        for checkpoint in checkpoints:
            self.retire(checkpoint)
        for folder, files in self.folders.copy().items():
            is_leftover = folder != TOP and RETIRED in files and MANIFEST not in files
            if is_leftover and _step_of(folder) < newest_step:
                self.clear(folder, files)

    def retire(self, checkpoint: Checkpoint) -> None:
        began = time.perf_counter()
        folder = checkpoint.path.name
        files = self.folders.get(folder, {})
        may_have_aliases = not all(listing.is_ours(name) or name == RETIRED for name in files)
        listed = self._read_small_file(folder, MANIFEST) if may_have_aliases else None
        self.mark_unfinished(folder, listed or b"")
        with_retries(self.backend.delete, key_of(folder, MANIFEST))
        self.clear(folder, files)
        self.folders.pop(folder, None)
        self._listing = [c for c in self._listing or () if c.identity != checkpoint.identity]
        size = sum(item.size for item in files.values())
        log_done("Retired", checkpoint.step, checkpoint.location, size, began)

    def mark_unfinished(self, folder: str, manifest_bytes: bytes) -> None:
        """Write RETIRED. If there are files with aliases, it holds the manifest that lists them."""
        with_retries(self.backend.write, key_of(folder, RETIRED), manifest_bytes)

    def clear(self, folder: str, names: Collection[str]) -> None:
        """Delete those of a folder's files that mmweights wrote, and then RETIRED."""
        ours = {name for name in names if DATA_FILE.fullmatch(name) or name == PARTIAL}
        if set(names) - ours - {MANIFEST, RETIRED}:
            with suppress(UnreadableError):
                listed = manifest.decode(self._read_small_file(folder, RETIRED) or b"", "")
                ours |= listed.aliases.keys() & names
        keys = [key_of(folder, name) for name in ours]
        windows.in_parallel(lambda key: with_retries(self.backend.delete, key), keys, THREADS)
        with_retries(self.backend.delete, key_of(folder, RETIRED))


def expired(
    checkpoints: list[Checkpoint], policy: Policy, is_intact: retention.Check
) -> list[Checkpoint]:
    """Return what a mirror no longer needs: all that was rolled back, and what retention drops."""
    rest = not_rolled_back(checkpoints)
    return rolled_back(checkpoints) + retention.expired(rest, policy, is_intact)


def key_of(folder: str, name: str) -> str:
    return f"{folder}/{name}".lstrip("/")


def _step_of(folder: str) -> int:
    return int(folder.partition("-")[2] or 0)
