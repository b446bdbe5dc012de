"""Tell whether a draft has the same weights as the checkpoint that it is to replace.

Only the manifest of that checkpoint is needed, as its files may be in a mirror.
"""

from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

from mmweights.format import contents, records
from mmweights.format.manifest import checksum
from mmweights.format.records import Extent, Manifest


class _Place(NamedTuple):
    """Where one shard of a weight lies."""

    file_name: str
    extent: Extent
    offset_in_extent: int


def has_same_weights(old: Manifest, new: Manifest, draft: Path) -> bool:
    old_places = _places(old)
    new_places = _places(new)
    if old_places.keys() != new_places.keys():
        return False
    return all(
        _are_equal(old_places[key], old.window, new_places[key], draft) for key in new_places
    )


def _places(manifest: Manifest) -> dict[Hashable, _Place]:
    """Return the places of the weights' shards, by all that says what their bytes mean."""
    places: dict[Hashable, _Place] = {}
    for name, node in manifest.contents.weights.items():
        for number, row in enumerate(contents.rows(node)):
            info = manifest.tensors[row]
            for shard in info.shards:
                key = name, number, info.dtype, shard.start, shard.shape, shard.strides
                file = manifest.files[shard.file]
                extent = file.extent_at(shard.offset)
                places[key] = _Place(file.name, extent, shard.offset - extent.offset)
    return places


def _are_equal(old: _Place, old_window: int, new: _Place, draft: Path) -> bool:
    if (
        old.offset_in_extent == new.offset_in_extent
        and old.extent.checksums == new.extent.checksums
    ):
        return True
    # Checksums depend on where in its file an extent lies, so cut the new bytes as the old were.
    start = new.extent.offset + new.offset_in_extent - old.offset_in_extent
    if start < 0:
        return False
    with open(draft / new.file_name, "rb") as file:
        file.seek(start)
        cuts = records.pieces(old.extent.offset, old.extent.size, old_window)
        checksums = tuple(checksum(file.read(last - first)) for first, last in cuts)
    return checksums == old.extent.checksums
