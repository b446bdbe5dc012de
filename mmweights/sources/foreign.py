"""Open another format as if it had a manifest, so that all that reads a checkpoint reads it too."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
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
from mmweights.mirror import fetch
from mmweights.sources import detect, keys
from mmweights.sources.storages import Storages, Stored, damaged
from mmweights.state import capture, decode, encode
from mmweights.state.live import Live
from mmweights.store import fs, listing
from mmweights.store.opening import open_first
from mmweights.store.reader import Reader
from mmweights.store.url import Location
from mmweights.store.windows import DataFile, Task
from mmweights.transfer import views
from mmweights.transfer.pieces import with_bytes

T = TypeVar("T")


def locate(
    path: Location, step: int | str | None, folders: bool = True, mirror: Location | None = None
) -> list[listing.Checkpoint]:
    """Like fetch.locate. Without `folders`, a directory can only be ours."""
    may_be_other = isinstance(path, Path) and (folders or not fs.is_directory(path))
    if file := may_be_other and detect.find(Path(path)):
        return [listing.Checkpoint(file, step if isinstance(step, int) else 0, None)]
    return fetch.locate(path, step, mirror)


def reader(
    checkpoint: listing.Checkpoint,
    step: int | str | None = None,
    io: str = "auto",
    live: Live | None = None,
    run: Path | None = None,
) -> Reader:
    """For what `locate` found. `live` helps to tell what is what in somebody's dict."""
    if checkpoint.mirror or not detect.find(path := checkpoint.manifest):
        return fetch.open_checkpoint(checkpoint, io, run)
    with ExitStack() as unless_returned:
        storages = unless_returned.enter_context(Storages(io))
        found = _sorted(path, detect.read(path, storages, []), live)
        if step not in (None, found.step):
            raise CheckpointError(f"{path} is one checkpoint, and has no step {step!r}")
        opened = _Foreign(path, found, storages)
        opened.push(unless_returned.pop_all())
    _warn_of_placeholders(path, storages)
    return opened


def open_any(
    path: Location, step: int | str | None, attempt: Callable[[Reader], T], takes_nan: bool = False
) -> tuple[Reader, T]:
    return open_first(path, step, attempt, partial(reader, step=step), locate, takes_nan=takes_nan)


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


class _Foreign(Reader):
    """Each storage is an extent. Tensors that the file does not hold as they are go to scratch."""

    def __init__(self, path: Path, found: Contents, storages: Storages) -> None:
        ExitStack.__init__(self)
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

    def checks(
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
