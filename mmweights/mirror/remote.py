"""The run that a mirror holds. It is laid out as on a disk, but nothing there can be renamed.

So a checkpoint's manifest is written last and deleted first. While a folder has data files and no
manifest, it has the mark that tells any reader that it is not a checkpoint.
"""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from mmweights.errors import CheckpointError, DamageError, UnreadableError, log_done
from mmweights.format import manifest
from mmweights.format.records import DATA_FILE, MANIFEST, MAX_MANIFEST_BYTES, Header, Manifest
from mmweights.mirror.backend import Backend, Item, with_retries
from mmweights.mirror.bucket import Bucket
from mmweights.mirror.folder import PARTIAL, Folder
from mmweights.store import admission, listing, retention, windows
from mmweights.store.listing import RETIRED, Checkpoint
from mmweights.store.url import Location, Url

THREADS = 8
_mirrors: dict[tuple[int, Location], Mirror] = {}  # By process: obstore does not survive a fork.


class Mirror:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.folders: dict[str, dict[str, Item]] = {}  # As last listed, by name.
        self.damaged: set[str] = set()  # The ids of checkpoints that a load could not use.
        self._headers: dict[tuple[str, Item], Header | None] = {}
        self._found: list[Checkpoint] | None = None
        self._backend: tuple[object, Backend] | None = None

    @staticmethod
    def at(location: Location) -> Mirror:
        return _mirrors.setdefault((os.getpid(), location), Mirror(location))

    @property
    def backend(self) -> Backend:
        if not isinstance(self.location, Url):
            return Folder(self.location)
        # A client keeps the keys that it was made with.
        settings = {
            k: v for k, v in os.environ.items() if k.startswith(("AWS_", "GOOGLE_", "AZURE_"))
        }
        if not self._backend or self._backend[0] != settings:
            self._backend = settings, Bucket(self.location)
        return self._backend[1]

    def contents(self, folder: str = "", patient: bool = True) -> dict[str, dict[str, Item]]:
        folders: dict[str, dict[str, Item]] = defaultdict(dict)
        items = with_retries(self.backend.items, folder) if patient else self.backend.items(folder)
        for key, item in items.items():
            first, slash, rest = key.partition("/")
            is_step = slash and listing.STEP_NAME.fullmatch(first)
            folders[first if is_step else ""][rest if is_step else key] = item
        return dict(folders)

    def scan(self, most: int | None = None, patient: bool = True) -> list[Checkpoint]:
        """Newest first. If the location is one checkpoint, that one."""
        self.folders = folders = self.contents(patient=patient)
        whole = [name for name, held in folders.items() if MANIFEST in held]
        names = [""] if "" in whole else [*filter(listing.STEP_NAME.fullmatch, whole)]
        names = sorted(names, key=_step_of, reverse=True)[:most]
        keys = [(name, folders[name][MANIFEST]) for name in names]
        windows.in_parallel(self._read_header, [k for k in keys if k not in self._headers], THREADS)
        found = []
        for key in filter(self._headers.__contains__, keys):
            header = self._headers[key]
            step = header.step if header and header.step is not None else _step_of(key[0])
            found.append(Checkpoint(Path(key[0], MANIFEST), step, header, mirror=self.location))
        self._found = found if names == [""] else listing.newest_first(found)
        return self._found

    def _read_header(self, key: tuple[str, Item]) -> None:
        name, size = key_of(key[0], MANIFEST), min(key[1].size, manifest.HEAD_BYTES)
        with suppress(FileNotFoundError):  # It has just been retired.
            try:
                head = bytes(with_retries(self.backend.read, name, 0, size))
                self._headers[key] = manifest.decode_header(head, str(self.location / name))
            except DamageError:
                self._headers[key] = None

    def read_manifest(self, folder: str) -> Manifest:
        where = self.location / key_of(folder, MANIFEST)
        if not (data := self._read(folder, MANIFEST)) and MANIFEST not in self.folders[folder]:
            raise DamageError(f"{where} is missing")
        return manifest.decode(data, str(where))

    def _read(self, folder: str, name: str) -> bytes:
        """Empty if it is not there."""
        self.folders[folder] = held = self.contents(folder).get(folder, {})
        with suppress(FileNotFoundError, KeyError):
            size = min(held[name].size, MAX_MANIFEST_BYTES)
            return bytes(with_retries(self.backend.read, key_of(folder, name), 0, size))
        return b""

    def known(self) -> list[Checkpoint]:
        """For a save, which asks the mirror once at most, and goes on if there is no answer."""
        if self._found is None:
            self._found = []
            with suppress(CheckpointError):
                self.scan(listing.RECENT, patient=False)
        return self._found[: listing.RECENT]

    def guard(self, new: Header, local: list[Checkpoint]) -> None:
        """Refuse a save that the mirror would refuse, as far as is known."""
        try:
            self.refuse(new, self.known(), local)
        except CheckpointError:
            self._found = None  # It may have been pruned since.
            self.refuse(new, self.known(), local)

    def refuse(self, new: Header, found: list[Checkpoint], local: list[Checkpoint]) -> None:
        undone = retention.rolled_back([*found, *local, Checkpoint(Path(), new.step or 0, new)])
        found = [c for c in found if c not in undone]
        admission.guard(self.location, found, new, self.is_intact, self.is_intact)

    def mark_later_as_damaged(self, loaded: Header) -> None:
        """A load wanted the newest and took this one. What is later must not block its saves."""
        later = retention.after(self._found or [], loaded.step or 0)
        self.damaged.update(c.header.id for c in later if c.header and not loaded.undoes(c.header))

    def is_intact(self, checkpoint: Checkpoint) -> bool:
        """To read it all back would cost as much as to send it."""
        return bool(checkpoint.header and checkpoint.header.id not in self.damaged)

    def retire(self, checkpoint: Checkpoint) -> None:
        began, folder = time.perf_counter(), checkpoint.path.name
        held = self.folders.get(folder, {})
        is_plain = all(listing.is_ours(name) or name == RETIRED for name in held)
        self.mark(folder, b"" if is_plain else self._read(folder, MANIFEST))
        with_retries(self.backend.delete, key_of(folder, MANIFEST))
        self.clear(folder, held)
        self.folders.pop(folder, None)
        self._found = [c for c in self._found or () if not c.is_same(checkpoint)]
        size = sum(item.size for item in held.values())
        log_done("Retired", checkpoint.step, checkpoint.location, size, began)

    def mark(self, folder: str, manifest: bytes) -> None:
        """If there are files with aliases, the mark holds the manifest that lists them."""
        with_retries(self.backend.write, key_of(folder, RETIRED), manifest)

    def clear(self, folder: str, names: Collection[str]) -> None:
        """Delete those of a folder's files that mmweights wrote, and then the mark."""
        own = {name for name in names if DATA_FILE.fullmatch(name) or name == PARTIAL}
        if set(names) - own - {MANIFEST, RETIRED}:
            with suppress(UnreadableError):
                own |= manifest.decode(self._read(folder, RETIRED), "").aliases.keys() & names
        keys = [key_of(folder, name) for name in own]
        windows.in_parallel(lambda key: with_retries(self.backend.delete, key), keys, THREADS)
        with_retries(self.backend.delete, key_of(folder, RETIRED))

    def clear_leftovers(self, before: int) -> None:
        """Delete what killed uploads and retirements left. A later step may be on its way."""
        for folder, held in self.folders.copy().items():
            is_left = (
                MANIFEST not in held and RETIRED in held and listing.STEP_NAME.fullmatch(folder)
            )
            if is_left and _step_of(folder) < before:
                self.clear(folder, held)


def key_of(folder: str, name: str) -> str:
    return f"{folder}/{name}".lstrip("/")


def _step_of(folder: str) -> int:
    return int(folder.partition("-")[2] or 0)
