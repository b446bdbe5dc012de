"""Find the blocks whose bytes the previous checkpoint holds already."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from mmweights.format import records
from mmweights.format.manifest import checksum
from mmweights.format.records import WINDOW, Extent
from mmweights.store import fs, windows
from mmweights.store.reader import Reader
from mmweights.store.windows import Task
from mmweights.tensors.plan import Block
from mmweights.transfer import devices, fingerprints, pieces
from mmweights.transfer.fingerprints import Fingerprint


class OldBlock(NamedTuple):
    """Where the previous checkpoint has a block of the same name and size."""

    file: int
    extent: Extent


class Comparison(NamedTuple):
    """Blocks by row. One that is in neither is new, or its old bytes are damaged."""

    unchanged: dict[int, OldBlock]
    changed: set[int]


def compare(
    reader: Reader,
    blocks: Sequence[Block],
    sources: Mapping[int, Tensor],
    taken: Mapping[int, Fingerprint],
) -> Comparison:
    """Compare each block by its fingerprint if it has one, as all on a GPU do, or byte for byte."""
    places = _find(reader, blocks)
    changed: set[int] = set()
    damaged: set[tuple[int, int]] = set()
    tasks: list[Task] = []
    for row, place in places.items():
        if _starts_otherwise(reader, place, sources[row], taken.get(row)):
            changed.add(row)
            continue
        matches = partial(pieces.holds, sources[row])
        if row in taken:
            matches = partial(fingerprints.matches, taken[row])
        file, (offset, size, _) = reader.file(place.file), place.extent
        tasks += reader.checks([place], damaged)
        tasks += fingerprints.comparisons(matches, file, offset, size, partial(changed.add, row))
    accelerators = devices.accelerators_of(sources[row] for row in places)
    windows.run(tasks, WINDOW, threads=devices.threads_for(accelerators, windows.THREADS))
    intact = {row: at for row, at in places.items() if (at.file, at.extent.offset) not in damaged}
    unchanged = {row: place for row, place in intact.items() if row not in changed}
    return Comparison(unchanged, changed & intact.keys())


def _find(reader: Reader, blocks: Sequence[Block]) -> dict[int, OldBlock]:
    manifest, places = reader.manifest, {}
    if manifest.window != WINDOW:
        return {}
    shards = {(info.name, shard.start): shard for info in manifest.tensors for shard in info.shards}
    for block in blocks:
        if shard := shards.get((block.name, block.members[0].start)):
            extent = manifest.files[shard.file].extent_at(shard.offset)
            if extent.size == block.size:
                places[block.row] = OldBlock(shard.file, extent)
    return places


def _starts_otherwise(
    reader: Reader, place: OldBlock, source: Tensor, fingerprint: Fingerprint | None
) -> bool:
    """Return whether a block that changed last time differs in its first piece again.

    What training changes, it changes throughout, so this spares reading the old file.
    """
    if records.SHAREABLE.fullmatch(reader.manifest.files[place.file].name):
        return False
    offset, size, checksums = place.extent
    if fingerprint is None:
        first_piece = min(size, WINDOW - offset % WINDOW)
        return pieces.with_bytes(source, 0, first_piece, checksum) != checksums[0]
    data = memoryview(bytearray(min(size, fingerprints.PIECE)))
    fs.read(reader.file(place.file).fd, data, offset)
    return not fingerprints.matches(fingerprint, data, 0)
