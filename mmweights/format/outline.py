"""A manifest before its tensors have places, and how it gets them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mmweights.errors import CheckpointError
from mmweights.format.records import Contents, File, Header, Manifest, Shape, Shard, TensorInfo
from mmweights.format.validate import is_grid


class Written(NamedTuple):
    """One process's files, and its shards by row."""

    files: list[File]
    shards: list[tuple[int, Shard]]
    finite: bool = True  # This and `nan` are as in the header, for these files.
    nan: bool = False


class Outline(NamedTuple):
    """Refers to nothing live, so a background save may keep it and ranks may send it."""

    contents: Contents
    tensors: list[TensorInfo]  # With no shards.
    ties: list[list[str]]

    def manifest(self, header: Header, written: Sequence[Written]) -> Manifest:
        files: list[File] = []
        shards: list[dict[Shape, Shard]] = [{} for _ in self.tensors]
        for own in written:
            for row, shard in own.shards:
                moved = shard._replace(file=shard.file + len(files)) if files else shard
                shards[row].setdefault(shard.start, moved)
            files += own.files
        tensors = []
        for (name, dtype, shape, _, device, index), found in zip(self.tensors, shards):
            parts = tuple(found.values())
            whole = 0 in shape or (len(parts) == 1 and parts[0].shape == shape)
            if not whole and not is_grid(shape, [(s.start, s.shape) for s in parts]):
                raise CheckpointError(
                    f"cannot save {name}: the ranks in this call hold only part of it. "
                    "Every rank of its mesh must make the call, with a group that has them all."
                )
            tensors.append(TensorInfo(name, dtype, shape, parts, device, index))
        finite, nan = all(own.finite for own in written), any(own.nan for own in written)
        header = replace(header, finite=finite, nan=nan)
        return Manifest(header, tuple(files), tuple(tensors), self.ties, self.contents)
