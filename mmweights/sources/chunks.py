"""Read the values of a tensor that was saved in chunks, for which `Storages` gave a stand-in.

A load needs none of this, as the chunks become the shards of a manifest.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmweights.format import containers
from mmweights.format.records import ALIGNMENT, WINDOW, Shape, Shard, TensorInfo
from mmweights.sources.storages import Chunk, Storages, require_intact, size_of
from mmweights.state.decode import Decoded
from mmweights.store import fs
from mmweights.tensors import boxes
from mmweights.transfer import copies, pieces, views


class _Checked:
    """The chunks of one tensor, whose checksums have passed unless the caller skipped that."""

    def __init__(self, shape: Shape, chunks: list[Chunk], verify: bool = True) -> None:
        places = [chunk.find() for chunk in chunks]
        if verify:
            require_intact(place.stored for place in places)
        self._files = [place.stored.file for place in places]
        shards = [
            Shard(number, place.stored.offset + place.skip, chunk.start, chunk.shape, place.strides)
            for number, (chunk, place) in enumerate(zip(chunks, places))
        ]
        self._info = TensorInfo("", "", shape, tuple(shards))

    def read(self, start: Shape, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Return a box of the tensor, in new memory."""
        box = torch.empty(shape, dtype=dtype, device="cpu")
        reads = []
        for shard, start_in_shard, start_in_box, common in boxes.intersections(
            self._info, start, shape
        ):
            offset = shard.offset + views.distance(start_in_shard, shard.strides) * dtype.itemsize
            part = views.narrow(box, start_in_box, common)
            reads.append((self._files[shard.file], offset, shard.strides, dtype, part))
        copies.read(reads, WINDOW)
        return box


def single_number(shape: Shape, dtype: torch.dtype, chunk: Chunk) -> Tensor:
    """Return a tensor of one element, such as a parameter's count of steps."""
    stored, skip, _ = chunk.find()
    require_intact([stored])
    data = bytearray(dtype.itemsize)
    fs.read(stored.file.fd, memoryview(data), stored.offset + skip)
    return torch.frombuffer(data, dtype=dtype).clone().reshape(shape)


def parts_of(storages: Storages, tensor: Tensor) -> Iterator[Tensor]:
    """Yield a stand-in's values in row-major order, a few MiB at a time. Yield another tensor."""
    chunks = storages.chunks_of(tensor)
    if chunks is None:
        yield tensor
        return
    checked = _Checked(tuple(tensor.shape), chunks)
    for start, shape in boxes.small_parts(tuple(tensor.shape)):
        yield checked.read(start, shape, tensor.dtype)


def join_in_memory(contents: Decoded, storages: Storages, verify: bool) -> Decoded:
    """Return contents in which each stand-in has become a tensor with memory of its own."""

    def join(stand_in: Tensor) -> Tensor:
        chunks = storages.chunks_of(stand_in) or []
        shape = tuple(stand_in.shape)
        return _Checked(shape, chunks, verify).read((0,) * len(shape), shape, stand_in.dtype)

    return _replace_stand_ins(contents, storages, join)


def join_in_file(contents: Decoded, storages: Storages, directory: Path) -> Decoded:
    """Do the same with tensors that are mapped from a file with no name in a directory."""
    if not storages.has_chunks:
        return contents
    scratch = storages.scratch(directory, directory)
    offsets = {}

    def append(data: memoryview) -> None:
        fs.write(scratch.fd, data, size_of(scratch))

    def write(stand_in: Tensor) -> Tensor:
        append(memoryview(bytes(-size_of(scratch) % ALIGNMENT)))
        offsets[id(stand_in)] = size_of(scratch)
        for part in parts_of(storages, stand_in):
            pieces.for_each_window(part, append)
        return stand_in

    def map_back(stand_in: Tensor) -> Tensor:
        data = storages.add(scratch, offsets[id(stand_in)], stand_in.nbytes)
        return data.view(stand_in.dtype).view(stand_in.shape)

    _replace_stand_ins(contents, storages, write)  # All come first, as the file is mapped once.
    return _replace_stand_ins(contents, storages, map_back)


def _replace_stand_ins(
    contents: Decoded, storages: Storages, replacement: Callable[[Tensor], Tensor]
) -> Decoded:
    def visit(value: Any) -> Any:
        if storages.chunks_of(value) is not None:
            return replacement(value)
        return containers.map_children(value, visit) if type(value) in (dict, list) else value

    if not storages.has_chunks:
        return contents
    fields = ("weights", "optimizers", "extra", "tree")
    return replace(contents, **{name: visit(getattr(contents, name)) for name in fields})
