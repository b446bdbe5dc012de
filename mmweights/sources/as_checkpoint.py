"""Give another format's contents a manifest, so that all that reads a checkpoint reads them too.

The manifest points into the source's own files, and each storage there is an extent. A tensor that
they do not hold as it is, such as a NumPy array from a pickle, is written to a scratch file.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from mmweights.errors import DamageError
from mmweights.format.records import (
    ALIGNMENT,
    WINDOW,
    Extent,
    File,
    Header,
    Manifest,
    Shard,
    TensorInfo,
    pieces,
)
from mmweights.sources.storages import (
    Chunk,
    Place,
    Storages,
    Stored,
    find_damaged,
    require_intact,
    size_of,
)
from mmweights.state import encode
from mmweights.state.decode import Decoded
from mmweights.store import fs
from mmweights.store.files import Damage, Elements, FileExtents, Files
from mmweights.store.reader import Reader
from mmweights.store.windows import DataFile, Task
from mmweights.tensors.table import TableEntry
from mmweights.transfer import views
from mmweights.transfer.pieces import with_bytes

_NO_ID = "0" * 8


def reader_of(path: Path, contents: Decoded, storages: Storages) -> Reader:
    """Return a reader for contents whose tensors came from `storages`, which it will close."""
    snapshot = encode.of_decoded(contents)
    table = snapshot.table
    listing = _Listing(path, storages)
    tensors = tuple(map(listing.add, table.entries, table.parts))
    storages.release()
    outline = table.outline(snapshot.contents)
    header = Header(_NO_ID, path.stat().st_mtime, contents.step)
    records = tuple(file.record() for file in listing.files)
    manifest = Manifest(header, records, tensors, outline.ties, outline.contents)
    return Reader(manifest, _ForeignFiles(path, storages, listing.files, listing.unlisted()))


@dataclass
class _ListedFile:
    """One of the manifest's files. A file on disk is listed once for each role that it holds."""

    data: DataFile
    role: str
    storages: dict[int, Stored] = field(default_factory=dict)  # By offset.
    chunks: dict[int, Chunk] = field(default_factory=dict)  # By their listed offsets.

    def stored_at(self, offset: int) -> Stored:
        """Return the range that has the bytes of the extent at an offset, with their checksum."""
        chunk = self.chunks.get(offset)
        return chunk.find().stored if chunk else self.storages[offset]

    def record(self) -> File:
        extents = sorted(Extent(each.offset, each.size, ()) for each in self.storages.values())
        size = sum(extent.size for extent in extents)
        return File(os.path.basename(self.data.path), size, tuple(extents), self.role)


class _Listing:
    """The files of a manifest, which grow as its tensors are added."""

    def __init__(self, path: Path, storages: Storages) -> None:
        self._path = path
        self._storages = storages
        self.files: list[_ListedFile] = []
        self._number_by_role: dict[tuple[DataFile, str], int] = {}
        self._number_by_offset: dict[tuple[DataFile, int], int] = {}

    def add(self, entry: TableEntry, tensor: Tensor) -> TensorInfo:
        """List a tensor's storage, and return the tensor's row for the manifest."""
        if not tensor.numel():
            return entry.info
        chunks = self._storages.chunks_of(tensor) or []
        if len(chunks) > 1:
            shards = tuple(self._list_chunk(chunk, entry.role) for chunk in chunks)
            return entry.info._replace(shards=shards)
        place = chunks[0].find() if chunks else self._find(tensor)
        stored, skip, strides = place or self._write_to_scratch(tensor)
        number = self._list(stored, entry.role)
        shard = Shard(number, stored.offset + skip, entry.start, entry.info.shape, strides)
        device, _, index_text = stored.device.partition(":")
        device_index = int(index_text) if index_text.isdecimal() else None
        return entry.info._replace(shards=(shard,), device=device, device_index=device_index)

    def _list_chunk(self, chunk: Chunk, role: str) -> Shard:
        """Return a shard that stands for a chunk. `_ForeignFiles.locate` finds its elements."""
        number = self._list(chunk.listed_as, role)
        offset = chunk.listed_as.offset
        if self.files[number].chunks.setdefault(offset, chunk) is not chunk:
            raise DamageError(f"{self._path} has two chunks in one place")
        return Shard(number, offset, chunk.start, chunk.shape, views.dense_strides(chunk.shape))

    def unlisted(self) -> list[Stored]:
        """Return the source's storages that no tensor of the manifest lies in."""
        ranges = self._storages.ranges()
        return [each for each in ranges if (each.file, each.offset) not in self._number_by_offset]

    def _list(self, stored: Stored, role: str) -> int:
        """Return the number of a storage's file. It is listed under the first role that has it."""
        number = self._number_by_offset.get((stored.file, stored.offset))
        if number is None:
            number = self._number_by_role.setdefault((stored.file, role), len(self.files))
            self._number_by_offset[stored.file, stored.offset] = number
            if number == len(self.files):
                self.files.append(_ListedFile(stored.file, role))
        self.files[number].storages[stored.offset] = stored
        return number

    def _find(self, tensor: Tensor) -> Place | None:
        """Return where the source holds a tensor's values, if it holds them as they are."""
        stored = self._storages.find(tensor)
        if stored is None or not views.is_literal(tensor):
            return None
        skip, _ = views.byte_range(tensor)
        return Place(stored, skip, tensor.stride())

    def _write_to_scratch(self, tensor: Tensor) -> Place:
        """Append a tensor's values to the scratch file, with its dimensions in their order."""
        end = size_of(self._scratch)
        offset = end + -end % ALIGNMENT
        order = views.packing_order(tensor.stride())
        in_order = tensor.permute(tuple(order))
        for start, stop in pieces(0, tensor.nbytes, WINDOW):
            write = partial(fs.write, self._scratch.fd, offset=offset + start)
            with_bytes(in_order, start, stop - start, write)
        stored = Stored(self._scratch, offset, tensor.nbytes, crc=0, device="cpu")
        return Place(stored, 0, views.dense_strides(tensor.shape, order))

    @cached_property
    def _scratch(self) -> DataFile:
        return self._storages.scratch(self._path)


class _ForeignFiles(Files):
    """The files of a source in another format, as a `Reader` needs them."""

    has_zeros_between_extents = False

    def __init__(
        self, path: Path, storages: Storages, files: list[_ListedFile], unlisted: list[Stored]
    ) -> None:
        self.path = path
        self._storages = storages
        self._files = files
        # The bytes of these went into other tensors, so no extent's check would cover them.
        self._unchecked = unlisted

    def open(self, index: int) -> DataFile:
        return self._files[index].data

    def locate(self, shard: Shard) -> Elements:
        chunk = self._files[shard.file].chunks.get(shard.offset)
        if not chunk:
            return super().locate(shard)
        stored, skip, strides = chunk.find()
        return Elements(stored.file, stored.offset + skip, strides)

    def without_checksums(self) -> list[str]:
        unchecked = [f for f in self._files if not any(f.stored_at(at).crc for at in f.storages)]
        paths = [file.data.path for file in unchecked if not self._storages.is_scratch(file.data)]
        return list(dict.fromkeys(map(os.path.basename, paths)))

    def close(self) -> None:
        self._storages.close()

    def verify(self, extents: FileExtents, damage: Damage) -> Iterator[Task]:
        """Check the extents at once, and leave no tasks: a CRC-32 needs its windows in order."""
        listed = {
            self._files[number].stored_at(extent.offset): (number, extent.offset)
            for number, extent in extents
        }
        if listed:
            require_intact(self._unchecked)
            self._unchecked = []
        damage.update(listed[stored] for stored in find_damaged(listed))
        return iter(())
