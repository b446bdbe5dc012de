"""Read a folder of torch.distributed.checkpoint (DCP) as the dict that it was given.

A chunk is a torch.save archive of its own within a file, or an entry of safetensors that end a
file. DCP's writer for Hugging Face leaves only safetensors, which record where their chunks belong.
"""

import json
import re
import shutil
from collections.abc import Iterable
from functools import cache, partial
from math import prod
from operator import add
from pathlib import Path
from typing import Any

import torch

from mmweights.errors import CheckpointError, DamageError
from mmweights.format import validate
from mmweights.format.magic import ZIP
from mmweights.format.records import Shape
from mmweights.format.safetensors import Entry
from mmweights.sources import chunks, dcp_metadata, dcp_tree, safetensors, torch_file
from mmweights.sources.dcp_metadata import Item, Location
from mmweights.sources.storages import Chunk, Place, Section, Storages, Stored, size_of, stream_of
from mmweights.state.decode import Decoded
from mmweights.store import fs
from mmweights.store.windows import DataFile
from mmweights.tensors.layout import dtype_of
from mmweights.transfer.views import dense_strides

_SAFETENSORS_SHARD = re.compile(r"shard-[0-9]+-model-[0-9]+-of-[0-9]+\.safetensors")
_OFFSETS_LABEL = "DCP_SHARDING_INFO"


def is_folder(names: Iterable[str]) -> bool:
    """Return whether a folder with these files is DCP's, be it whole or not."""
    return any(_is_own_file(name) or _SAFETENSORS_SHARD.fullmatch(name) for name in names)


def _is_own_file(name: str) -> bool:
    is_metadata = name == dcp_metadata.METADATA or dcp_metadata.OF_ONE_RANK.fullmatch(name)
    return bool(is_metadata) or name.endswith(".distcp")


def read(folder: Path, storages: Storages) -> Decoded:
    """Return a tree whose tensors are stand-ins from `storages`, but for single numbers."""
    names = fs.list_directory(folder)
    if not any(map(_is_own_file, names)):
        shards = [folder / name for name in names if _SAFETENSORS_SHARD.fullmatch(name)]
        return Decoded(is_tree=True, tree=_read_shards(shards, storages), folder=folder.name)
    items = dcp_metadata.read(folder)
    reader = _Items(folder, storages)
    tree = dcp_tree.nest({item.path: reader.value(key, item) for key, item in items.items()})
    placeholders = tuple(reader.placeholders)
    return Decoded(is_tree=True, tree=tree, placeholders=placeholders, folder=folder.name)


class _Items:
    """Reads the values that the metadata lists."""

    def __init__(self, folder: Path, storages: Storages) -> None:
        self._folder = folder
        self._storages = storages
        self._open = cache(self._open_file)
        self._read_header = cache(safetensors.read_header)
        self._scratch = cache(lambda file: storages.scratch(file.path))  # One for each file.
        self._size_of = cache(size_of)
        self._holds_archives: dict[str, bool] = {}  # By file. Otherwise it holds safetensors.
        self._find_in_archive = cache(self._read_archive)
        self.placeholders: list[str] = []

    def value(self, key: str, item: Item) -> Any:
        if item.dtype is None:
            _, location = item.chunks[()]
            contents = torch_file.read_section(self._section(location), self._storages)
            self.placeholders += contents.placeholders
            return contents.tree
        found = [
            self._chunk(key, item.dtype, start, shape, location)
            for start, (shape, location) in item.chunks.items()
        ]
        return _tensor(f"{self._folder}: {key}", item.shape, item.dtype, found, self._storages)

    def _chunk(
        self, key: str, dtype: torch.dtype, start: Shape, shape: Shape, location: Location
    ) -> Chunk:
        """Return a chunk. An archive is left unread, as most are of no use to this rank."""
        file = self._file_at(location)
        if location.file not in self._holds_archives:
            self._holds_archives[location.file] = self._section(location).read(len(ZIP)) == ZIP
        if self._holds_archives[location.file]:
            listed_as = Stored(file, location.offset, prod(shape) * dtype.itemsize, 0, "cpu")
            find = partial(self._find_in_archive, shape, dtype, location)
            return Chunk(start, shape, listed_as, find)
        header, data_start = self._read_header(file, location.offset)
        entry = header.entries.get(key)
        if entry is None or (entry.shape, dtype_of(entry.dtype)) != (shape, dtype):
            raise DamageError(f"{file.path} lacks its chunk of {key}")
        return _chunk_of(entry, start, file, data_start)

    def _open_file(self, name: str) -> DataFile:
        if not fs.is_file(self._folder / name):
            raise DamageError(f"{self._folder / name} is missing")
        return self._storages.open(self._folder / name)

    def _file_at(self, location: Location) -> DataFile:
        file = self._open(location.file)
        if location.offset + location.size > self._size_of(file):
            raise DamageError(f"{file.path} is cut short")
        return file

    def _section(self, location: Location) -> Section:
        section = Section(self._file_at(location), location.offset, location.size)
        for transform in reversed(location.transforms):
            section = self._undo(transform, section)
        return section

    def _undo(self, transform: str, section: Section) -> Section:
        """Decompress a section into a scratch file."""
        path = section.file.path
        if not transform.startswith("stream.zstd/"):
            raise CheckpointError(f"{path} went through {transform}, which mmweights cannot undo")
        try:
            import zstandard
        except ImportError:
            raise CheckpointError(f"{path} is compressed: pip install zstandard") from None
        scratch = self._scratch(section.file)
        start = size_of(scratch)
        with stream_of(scratch, "ab") as target:
            try:
                shutil.copyfileobj(zstandard.ZstdDecompressor().stream_reader(section), target)
            except zstandard.ZstdError as error:
                raise DamageError(f"{path} is damaged: {error}") from None
        return Section(scratch, start, size_of(scratch) - start)

    def _read_archive(self, shape: Shape, dtype: torch.dtype, location: Location) -> Place:
        return torch_file.find_tensor(self._section(location), shape, dtype, self._storages)


def _chunk_of(entry: Entry, start: Shape, file: DataFile, data_start: int) -> Chunk:
    """Return the chunk that an entry of safetensors holds."""
    stored = Stored(file, data_start + entry.start, entry.size, crc=0, device="cpu")
    return Chunk(start, entry.shape, stored, partial(Place, stored, 0, dense_strides(entry.shape)))


def _tensor(
    label: str, shape: Shape, dtype: torch.dtype, found: list[Chunk], storages: Storages
) -> torch.Tensor:
    """Return the stand-in for chunks that make up a tensor. A single number is read now."""
    if not _fill(shape, found):
        raise DamageError(f"{label}: its chunks do not make up the tensor. Is a file missing?")
    if not prod(shape):
        return torch.empty(shape, dtype=dtype, device="cpu")
    if prod(shape) == 1:
        return chunks.single_number(shape, dtype, found[0])
    return storages.add_chunked(shape, dtype, found)


def _fill(shape: Shape, found: list[Chunk]) -> bool:
    """Return whether chunks lie within a shape, and have as many elements as it has."""
    for start, sizes, _, _ in found:
        if not len(start) == len(sizes) == len(shape):
            return False
        if any(first + size > whole for first, size, whole in zip(start, sizes, shape)):
            return False
    return sum(prod(chunk.shape) for chunk in found) == prod(shape)


def _read_shards(paths: list[Path], storages: Storages) -> dict[str, torch.Tensor]:
    """Return the tensors of the safetensors files that each rank has written, by name."""
    dtypes = {}
    by_name: dict[str, dict[Shape, Chunk]] = {}
    for path in paths:
        file = storages.open(path)
        header, data_start = safetensors.read_header(file)
        for name, start in _starts(header.labels, header.entries, path).items():
            entry = header.entries[name]
            dtypes[name] = dtype_of(entry.dtype)
            if entry.size:
                by_name.setdefault(name, {})[start] = _chunk_of(entry, start, file, data_start)
    tensors = {}
    for name, by_start in by_name.items():
        stops = [tuple(map(add, chunk.start, chunk.shape)) for chunk in by_start.values()]
        shape = tuple(map(max, zip(*stops)))
        label = f"{paths[0].parent}: {name}"
        tensors[name] = _tensor(label, shape, dtypes[name], list(by_start.values()), storages)
    return tensors


def _starts(labels: dict[str, str], names: Iterable[str], path: Path) -> dict[str, Shape]:
    try:
        offsets = json.loads(labels[_OFFSETS_LABEL])
        return {name: validate.sizes(tuple(offsets[name]["saved_offsets"]), name) for name in names}
    except (ValueError, TypeError, LookupError):
        raise DamageError(f"{path} does not say where its chunks belong") from None
