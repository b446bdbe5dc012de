"""Open another format as if it had a manifest, so that all that reads a checkpoint reads it too."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from mmweights.errors import CheckpointError, DamageError, join_first_few, warn
from mmweights.format.records import (
    ALIGNMENT,
    WINDOW,
    Contents,
    Extent,
    File,
    Header,
    Manifest,
    Shard,
    pieces,
)
from mmweights.group import ALONE, Group
from mmweights.run import Run
from mmweights.run.choosing import require_shared
from mmweights.run.opened import Opened, open_and_check
from mmweights.sources import detect, keys
from mmweights.sources.storages import Storages, Stored, damaged
from mmweights.state import capture, decode, encode
from mmweights.state.live import Live
from mmweights.store import fs
from mmweights.store.files import Files
from mmweights.store.reader import Reader
from mmweights.store.windows import DataFile, Task
from mmweights.transfer import views
from mmweights.transfer.pieces import with_bytes

T = TypeVar("T")


@dataclass(frozen=True)
class ForeignFile:
    """A file in another format, which opens as a `Run` does."""

    path: Path
    io: str
    live: Live | None  # Helps to tell what is what in somebody's dict.

    def open(
        self,
        step: int | str | None,
        check: Callable[[Reader], T],
        group: Group = ALONE,
        takes_nan: bool = False,
    ) -> Opened[T]:
        """Open it and have the caller check it. Naming a file is enough to read its NaN."""
        return open_and_check(self.path, partial(self._read, step), check, group)

    def _read(self, step: int | str | None) -> Reader:
        with ExitStack() as unless_returned:
            storages = unless_returned.enter_context(Storages(self.io))
            found = _sorted(self.path, detect.read(self.path, storages, []), self.live)
            if step not in (None, found.step):
                raise CheckpointError(f"{self.path} is one checkpoint, and has no step {step!r}")
            files = _ForeignFiles(self.path, found, storages)
            _warn_of_placeholders(self.path, storages)
            unless_returned.pop_all()
        return Reader(files.manifest, files)


def file_or_run(
    run: Run, live: Live | None = None, group: Group = ALONE, takes_folders: bool = True
) -> Run | ForeignFile:
    """Return the file in another format that a run's path stands for, or else the run."""
    path = run.path
    if not isinstance(path, Path):
        return run

    def look() -> Path | None:
        return detect.find(path) if takes_folders or not fs.is_directory(path) else None

    def compare(files: list[Path | None]) -> list[Path | None]:
        require_shared(path, [file is not None for file in files])
        return files

    file = group.reduce_scatter("look for another format", look, compare)
    return ForeignFile(file, run.io, live) if file else run


def read(path: Path, notes: list[str], verify: bool = True, owned: bool = False) -> Contents:
    """Decoded contents, mapped or in memory of their own."""
    with Storages(owned=owned) as storages:
        found = detect.read(path, storages, notes)
        if bad := verify and damaged(storages.by_address.values()):
            raise DamageError(f"{bad[0].file.path} is damaged: a tensor has the wrong checksum")
    _warn_of_placeholders(path, storages)
    return found


def load(path: Path, verify: bool) -> Any:
    found = read(path, [], verify, owned=True)
    return found.tree if found.is_tree else decode.state_dict(found)


def _warn_of_placeholders(path: Path, storages: Storages) -> None:
    if storages.placeholders:
        warn(
            f"{path} holds what cannot be rebuilt without running it, and placeholders stand for "
            f"these: {join_first_few(storages.placeholders)}. To have a class that you trust "
            "rebuilt, pass "
            "it to torch.serialization.add_safe_globals."
        )


def _sorted(path: Path, found: Contents, live: Live | None) -> Contents:
    """With no live objects, a tree with no evident model in it can stay a tree."""
    try:
        return keys.split(found.tree, (), (), [], live) if found.is_tree else found
    except CheckpointError as error:
        if live:
            raise CheckpointError(f"{path}: {error}") from None
        return found


class _ForeignFiles(Files):
    """Each storage is an extent. Tensors that the file does not hold as they are go to scratch."""

    def __init__(self, path: Path, found: Contents, storages: Storages) -> None:
        self.path, self._storages = path, storages
        self._scratch: DataFile | None = None
        snapshot = capture.of_tree(found.tree) if found.is_tree else encode.of_decoded(found)
        # A file is listed once for each role that it holds, and each storage under only one.
        files: dict[tuple[DataFile, str], dict[int, Stored]] = defaultdict(dict)
        roles: dict[tuple[DataFile, int], str] = {}
        tensors = []
        for entry, tensor in zip(snapshot.table.entries, snapshot.table.parts):
            if not tensor.numel():
                tensors.append(entry.info)
                continue
            stored, skip, strides = self._place(tensor)
            key = stored.file, roles.setdefault(stored[:2], entry.role)
            files[key][stored.offset] = stored
            shard = Shard(
                [*files].index(key), stored.offset + skip, entry.start, entry.info.shape, strides
            )
            kind, _, number = stored.device.partition(":")
            index = int(number) if number.isdecimal() else None
            tensors.append(entry.info._replace(shards=(shard,), device=kind, device_index=index))
        self._stored = [*files.values()]
        self._files = {index: file for index, (file, _) in enumerate(files)}
        # The bytes of these went into other tensors, so no extent's check would cover them.
        self._consumed = [s for s in storages.by_address.values() if s[:2] not in roles]
        storages.release()
        outline = snapshot.table.outline(replace(snapshot.contents, step=found.step))
        header = Header("0" * 8, path.stat().st_mtime, found.step)
        records = tuple(_record(*key, held.values()) for key, held in files.items())
        self.manifest = Manifest(header, records, tuple(tensors), outline.ties, outline.contents)

    def _place(self, tensor: Tensor) -> tuple[Stored, int, tuple[int, ...]]:
        stored = self._storages.by_address.get(tensor.untyped_storage().data_ptr())
        if stored and views.is_literal(tensor):
            return stored, views.byte_range(tensor)[0], tensor.stride()
        scratch = self._scratch = self._scratch or self._storages.scratch(self.path)
        offset = -(-self._storages.size(scratch) // ALIGNMENT) * ALIGNMENT
        order = views.packing_order(tensor.stride())
        in_order = tensor.permute(tuple(order))
        for start, stop in pieces(0, tensor.nbytes, WINDOW):
            write = partial(fs.write, scratch.fd, offset=offset + start)
            with_bytes(in_order, start, stop - start, write)
        stored = Stored(scratch, offset, tensor.nbytes, 0, "cpu")
        return stored, 0, views.dense_strides(tensor.shape, order)

    def open(self, index: int) -> DataFile:
        return self._files[index]

    def close(self) -> None:
        self._storages.close()

    def verify(
        self, extents: Iterable[tuple[int, Extent]], bad: set[tuple[int, int]]
    ) -> Iterator[Task]:
        """A CRC-32 cannot be taken window by window in any order, so this leaves no tasks."""
        wanted = {self._stored[index][e.offset]: (index, e.offset) for index, e in extents}
        consumed, self._consumed = (self._consumed, []) if wanted else ([], self._consumed)
        if damaged(consumed):
            raise DamageError(f"{self.path} is damaged: a tensor has the wrong checksum")
        bad.update(wanted[stored] for stored in damaged(wanted))
        return iter(())


def _record(file: DataFile, role: str, held: Iterable[Stored]) -> File:
    extents = tuple(sorted(Extent(stored.offset, stored.size, ()) for stored in held))
    return File(os.path.basename(file.path), sum(extent.size for extent in extents), extents, role)
