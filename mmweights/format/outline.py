"""Build a manifest from what a save meant to write and from where its tensors then went."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mmweights.errors import CheckpointError
from mmweights.format.records import Contents, File, Header, Manifest, Shape, Shard, TensorInfo
from mmweights.format.validate import is_grid


class Written(NamedTuple):
    """The files that one process wrote, and the shards in them, each with its tensor's row."""

    files: list[File]
    shards: list[tuple[int, Shard]]
    finite: bool = True  # This and `nan` are as in the header, for these files.
    nan: bool = False


class Outline(NamedTuple):
    """A manifest whose tensors have no places in files yet.

    It refers to nothing live, so a background save may keep it and ranks may send it.
    """

    contents: Contents
    tensors: list[TensorInfo]  # With no shards.
    ties: list[list[str]]

    def manifest(self, header: Header, written: Sequence[Written]) -> Manifest:
        """Return the manifest, given what each process wrote."""
        files: list[File] = []
        shards_by_start: list[dict[Shape, Shard]] = [{} for _ in self.tensors]
        for process in written:
            first_file = len(files)  # Each process numbers its own files from 0.
            for row, shard in process.shards:
                if first_file:
                    shard = shard._replace(file=first_file + shard.file)
                shards_by_start[row].setdefault(shard.start, shard)
            files += process.files
        tensors = tuple(map(_with_shards, self.tensors, shards_by_start))
        header = replace(
            header,
            finite=all(process.finite for process in written),
            nan=any(process.nan for process in written),
        )
        return Manifest(header, tuple(files), tensors, self.ties, self.contents)


def _with_shards(info: TensorInfo, shards_by_start: dict[Shape, Shard]) -> TensorInfo:
    """Return a tensor's row with its shards, or raise if they do not cover it."""
    name, dtype, shape, _, device, device_index = info
    shards = tuple(shards_by_start.values())
    is_whole = 0 in shape or (len(shards) == 1 and shards[0].shape == shape)
    if not is_whole and not is_grid(shape, [(shard.start, shard.shape) for shard in shards]):
        raise CheckpointError(
            f"cannot save {name}: the ranks in this call hold only part of it. "
            "Every rank of its mesh must make the call, with a group that has them all."
        )
    return TensorInfo(name, dtype, shape, shards, device, device_index)
