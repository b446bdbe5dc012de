"""Tell whether a draft has the same weights as the checkpoint that it is to replace."""

from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import UnreadableError
from mmweights.format import contents, records
from mmweights.format.manifest import checksum
from mmweights.format.records import Manifest, Shard
from mmweights.store.checkpoint import Checkpoint
from mmweights.store.manifests import read_manifest


class _StoredShard(NamedTuple):
    """The bytes of one shard of a weight."""

    path: Path
    offset: int
    size: int
    offset_in_extent: int
    checksums: tuple[int, ...]  # Of its extent.


def has_same_weights(old: Checkpoint, new: Manifest, draft: Path) -> bool:
    try:
        old_manifest = read_manifest(old.manifest)
        old_shards = _shards(old_manifest, [old.path / file.stored for file in old_manifest.files])
        new_shards = _shards(new, [draft / file.name for file in new.files])
        if old_shards.keys() != new_shards.keys():
            return False
        return all(_are_equal(old_shards[key], new_shards[key]) for key in new_shards)
    except (UnreadableError, FileNotFoundError):
        return False


def _shards(manifest: Manifest, paths: list[Path]) -> dict[Hashable, _StoredShard]:
    """Return the shards of the weights, by all that says what their bytes mean."""
    shards: dict[Hashable, _StoredShard] = {}
    for name, node in manifest.contents.weights.items():
        for number, row in enumerate(contents.rows(node)):
            info = manifest.tensors[row]
            for shard in info.shards:
                key = name, number, info.dtype, shard.start, shard.shape, shard.strides
                shards[key] = _stored(manifest, paths, shard, info.dtype)
    return shards


def _stored(manifest: Manifest, paths: list[Path], shard: Shard, dtype: str) -> _StoredShard:
    size = records.span(shard.shape, shard.strides) * records.ITEM_SIZES[dtype]
    extent = manifest.files[shard.file].extent_at(shard.offset)
    offset_in_extent = shard.offset - extent.offset
    return _StoredShard(paths[shard.file], shard.offset, size, offset_in_extent, extent.checksums)


def _are_equal(old: _StoredShard, new: _StoredShard) -> bool:
    # Recorded checksums spare the reading, but they depend on where in its file a shard lies.
    if old.offset_in_extent == new.offset_in_extent and old.checksums == new.checksums:
        return True
    return _read_checksums(old) == _read_checksums(new)


def _read_checksums(shard: _StoredShard) -> list[int]:
    with open(shard.path, "rb") as file:
        file.seek(shard.offset)
        cuts = records.pieces(0, shard.size, records.WINDOW)
        return [checksum(file.read(stop - start)) for start, stop in cuts]
