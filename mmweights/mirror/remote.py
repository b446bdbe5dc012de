"""The run that a mirror holds. It is laid out as on a disk, but nothing there can be renamed.

So a checkpoint's manifest is written last and deleted first. While a folder has data files and no
manifest, it has a file named RETIRED, which tells any reader that it is not a checkpoint.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from mmweights.errors import CheckpointError, DamageError, UnreadableError
from mmweights.format import manifest
from mmweights.format.records import MANIFEST, MAX_MANIFEST_BYTES, Header, Manifest, Rollback
from mmweights.format.side_files import is_side_file
from mmweights.mirror.backend import Backend, Item, T, with_retries
from mmweights.mirror.bucket import Bucket
from mmweights.mirror.folder import Folder
from mmweights.store import rollbacks, windows
from mmweights.store.admission import Copy
from mmweights.store.checkpoint import RECENT, STEP_NAME, Checkpoint, newest_first, with_marks
from mmweights.store.url import Location, Url

THREADS = 8
TOP = ""  # As a folder's name: the mirror's location itself.
LONGEST_WAIT = 5.0  # The seconds that a save waits to hear from a mirror.
_CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")
_clock = count(1)  # Puts the looks at mirrors in order.
_mirrors: dict[tuple[int, Location], Mirror] = {}  # By process: obstore does not survive a fork.


@dataclass
class _Folder:
    """What the last look at one folder showed."""

    began: int  # When the look did.
    files: dict[str, Item]
    checkpoint: Checkpoint | None = None
    sizes: dict[str, int] | None = None  # Of the files that the manifest lists, once it is read.


class Mirror:
    """Lists and reads the checkpoints in one bucket's folder or one directory.

    It remembers what it has seen, so that a save need look only at the newest folders. Loads, saves
    and uploads all look, on their own threads. What one saw never replaces what a later look saw.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self.names: list[str] = []  # Of the folders as last listed, highest step first.
        self.marks: frozenset[Rollback] = frozenset()
        self.damaged: set[str] = set()  # The ids of checkpoints that a load could not use.
        self.last_loaded: Manifest | None = None  # In case that step is saved again.
        self.turn = threading.Lock()  # Held for each round of comparing and sending.
        self._folders: dict[str, _Folder] = {}  # Those that have been looked into.
        self._top_began = 0
        self._trusted_since = 0  # A look that began earlier is to be repeated.
        self._noting = threading.Lock()
        self._has_answered = False
        self._question: threading.Thread | None = None  # The last one that `if_answered` asked.
        self._backend: Backend | None = None
        self._settings: dict[str, str] = {}

    @staticmethod
    def at(location: Location) -> Mirror:
        return _mirrors.setdefault((os.getpid(), location), Mirror(location))

    @property
    def backend(self) -> Backend:
        # A client keeps the settings that it was made with, so new ones need a new client.
        settings = {k: v for k, v in os.environ.items() if k.startswith(_CLOUD_VARIABLES)}
        if not self._backend or settings != self._settings:
            location = self.location
            self._backend = Bucket(location) if isinstance(location, Url) else Folder(location)
            self._settings = settings
        return self._backend

    # Listing

    def scan(self, most: int | None = None, retry: bool = True) -> list[Checkpoint]:
        """Return the checkpoints, newest first. If the location is one checkpoint, return that.

        With `most`, look into only that many folders, unless none of those is a checkpoint.
        """
        names = self._list_top(retry)
        checkpoints = self._look_into(names[:most])
        if most and not any(checkpoint.header for checkpoint in checkpoints):
            checkpoints += self._look_into(names[most:])
        self._has_answered = True
        return with_marks(checkpoints if names == [TOP] else newest_first(checkpoints), self.marks)

    def look_again(self, folders: Iterable[str]) -> None:
        self._look_into(list(folders))

    def look_once(self, is_wanted: Callable[[int], bool]) -> None:
        """Look into the folders of some steps, unless that has been done before."""
        folders = self._folders.copy()
        trusted = {name for name, folder in folders.items() if folder.began > self._trusted_since}
        unseen = [name for name in self.names if name not in trusted]
        self._look_into([name for name in unseen if is_wanted(step_of(name))])

    def distrust(self) -> None:
        """Have `look_once` look again at the folders that have been seen so far."""
        self._trusted_since = next(_clock)

    def seen(self) -> list[Checkpoint]:
        """Return the checkpoints in the folders that have been looked into, newest first."""
        folders = self._folders.copy().values()
        checkpoints = [folder.checkpoint for folder in folders if folder.checkpoint]
        return with_marks(newest_first(checkpoints), self.marks)

    def seen_files(self) -> dict[str, dict[str, Item]]:
        """Return, by folder, the files that the last look showed."""
        return {name: folder.files for name, folder in self._folders.copy().items()}

    def known(self, ask_again: bool = False) -> list[Checkpoint] | None:
        """Return `seen` for a save, or None if the mirror has never answered. It is asked once."""
        if ask_again or not (self._has_answered or self._question):
            self.if_answered(lambda: self.scan(RECENT, retry=False))
        return self.seen() if self._has_answered else None

    def if_answered(self, ask: Callable[[], T]) -> T | None:
        """Return the result of a call, or None if it fails or takes longer than a save may wait."""
        if self._question and self._question.is_alive():
            return None
        answers: list[T] = []

        def ask_quietly() -> None:
            with suppress(CheckpointError, OSError):  # The upload will meet it too, and report it.
                answers.append(ask())

        self._question = threading.Thread(target=ask_quietly, name="mmweights-mirror", daemon=True)
        with suppress(RuntimeError):  # No more threads to be had.
            self._question.start()
            self._question.join(LONGEST_WAIT)
        return answers[0] if answers else None

    def files_in(self, folder: str) -> dict[str, Item]:
        """List one folder now, and return its files."""
        return self._look_at(folder).files

    def checkpoint_in(self, folder: str) -> Checkpoint | None:
        """List one folder now, and return its checkpoint."""
        return self._look_at(folder).checkpoint

    def still_holds(self, checkpoint: Checkpoint) -> bool:
        """Return whether a checkpoint from a scan has not been retired, replaced or thinned."""
        present = self.checkpoint_in(checkpoint.path.name)
        if present is None:
            return False
        return (present.id, present.is_thinned) == (checkpoint.id, checkpoint.is_thinned)

    def _list_top(self, retry: bool) -> list[str]:
        began = next(_clock)
        top = with_retries(self.backend.top) if retry else self.backend.top()
        names = sorted(filter(STEP_NAME.fullmatch, top.folders), key=step_of, reverse=True)
        if MANIFEST in top.files:
            names = [TOP]
        with self._noting:
            if began > self._top_began:
                self._top_began = began
                self._note_top(names, rollbacks.marked(top.files))
        return names

    def _note_top(self, names: list[str], marks: frozenset[Rollback]) -> None:
        self.names = names
        for name in self._folders.keys() - names:
            if self._folders[name].began < self._top_began:
                del self._folders[name]
        if marks != self.marks:  # After a roll-back, any step may have been saved anew.
            self.marks = marks
            self.distrust()

    def _look_into(self, names: list[str]) -> list[Checkpoint]:
        found: list[_Folder] = []
        windows.in_parallel(lambda name: found.append(self._look_at(name)), names, THREADS)
        return [folder.checkpoint for folder in found if folder.checkpoint]

    def _look_at(self, name: str) -> _Folder:
        """List a folder, and read its header unless the manifest is the one seen before."""
        folder = _Folder(next(_clock), with_retries(self.backend.items, name))
        item = folder.files.get(MANIFEST)
        before = self._folders.get(name)
        if before and before.checkpoint and item == before.files[MANIFEST]:
            folder.checkpoint = before.checkpoint
            folder.sizes = before.sizes
        elif item:
            with suppress(FileNotFoundError):  # It has just been retired.
                header = self._read_header(name, item)
                step = header.step if header and header.step is not None else step_of(name)
                path = Path(name, MANIFEST)
                folder.checkpoint = Checkpoint(path, step, header, mirror=self.location)
        with self._noting:
            if folder.began >= self._folders.get(name, folder).began:
                self._folders[name] = folder
        return folder

    # Reading

    def _read_header(self, folder: str, item: Item) -> Header | None:
        key = key_of(folder, MANIFEST)
        size = min(item.size, manifest.HEAD_BYTES)
        try:
            head = bytes(with_retries(self.backend.read, key, 0, size))
            return manifest.decode_header(head, str(self.location / key))
        except DamageError:
            return None

    def read_manifest(self, folder: str, name: str = MANIFEST) -> Manifest:
        """Read a folder's manifest, or the copy of one that another of its files holds."""
        key = key_of(folder, name)
        if item := self.files_in(folder).get(name):
            with suppress(FileNotFoundError):
                data = with_retries(self.backend.read, key, 0, min(item.size, MAX_MANIFEST_BYTES))
                return manifest.decode(bytes(data), str(self.location / key))
        raise DamageError(f"{self.location / key} is missing")

    def listed_sizes(self, checkpoint: Checkpoint) -> dict[str, int] | None:
        """Return the size that a manifest gives each of its files, or None if it is unreadable."""
        name = checkpoint.path.name
        folder = self._folders.get(name)
        if folder and folder.sizes is not None:
            return folder.sizes
        try:
            return self.note_manifest(name, self.read_manifest(name))
        except UnreadableError:
            return None

    def note_manifest(self, name: str, known: Manifest) -> dict[str, int]:
        """Remember what the manifest of a folder lists, and return that."""
        sizes = {file.stored: file.size for file in known.files}
        folder = self._folders.get(name)
        if folder and folder.checkpoint and folder.checkpoint.id == known.header.id:
            folder.sizes = sizes
        return sizes

    def is_intact(self, checkpoint: Checkpoint) -> bool:
        """Return whether the files had their sizes at the last look, and no load found damage.

        Their bytes are not checked, as that would download them.
        """
        return all(map(is_side_file, self.faulty_files(checkpoint)))

    def has_weights(self, checkpoint: Checkpoint) -> bool:
        """Return `is_intact` for the files other than the optimizer's."""
        faulty = self.faulty_files(checkpoint)
        return all(name.startswith("optimizer-") or is_side_file(name) for name in faulty)

    def faulty_files(self, checkpoint: Checkpoint) -> list[str]:
        """Return the files that lack their sizes, or the manifest if none can be trusted."""
        sizes = self.listed_sizes(checkpoint) if self.may_be_intact(checkpoint) else None
        folder = self._folders.get(checkpoint.path.name)
        if sizes is None or folder is None:
            return [MANIFEST]
        found = {name: item.size for name, item in folder.files.items()}
        return [name for name, size in sizes.items() if found.get(name) != size]

    def may_be_intact(self, checkpoint: Checkpoint) -> bool:
        """Return whether the header is readable and no load has found damage. This asks nothing."""
        return bool(checkpoint.header) and checkpoint.id not in self.damaged

    def as_copy(self, checkpoints: list[Checkpoint]) -> Copy:
        """Return some checkpoints for the rules that admit a save, which may then ask for more."""
        return Copy(
            self.location,
            checkpoints,
            is_intact=self.is_intact,
            has_weights=self.has_weights,
            read_manifest=lambda checkpoint: self.read_manifest(checkpoint.path.name),
        )


def key_of(folder: str, name: str) -> str:
    return f"{folder}/{name}".lstrip("/")


def step_of(folder: str) -> int:
    return int(folder.partition("-")[2] or 0)
