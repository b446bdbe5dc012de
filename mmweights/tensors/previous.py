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
    """What `compare` found, by row. A block in neither is new, or its old bytes are damaged."""

    unchanged: dict[int, OldBlock]
    changed: set[int]


def compare(
    reader: Reader,
    blocks: Sequence[Block],
    sources: Mapping[int, Tensor],
    taken: Mapping[int, Fingerprint],
) -> Comparison:
    """Compare blocks with those of the same names in a checkpoint, and check the old bytes.

    A block is compared by its fingerprint if one was `taken`, as for all on a GPU, and otherwise
    byte for byte.
    """
    old_blocks = _find_old_blocks(reader, blocks)
    changed: set[int] = set()
    damaged: set[tuple[int, int]] = set()  # Each is a file's number and an extent's offset.
    tasks: list[Task] = []
    for row, old in old_blocks.items():
        if _has_changed_again(reader, old, sources[row], taken.get(row)):
            changed.add(row)
            continue
        if row in taken:
            matches = partial(fingerprints.matches, taken[row])
        else:
            matches = partial(pieces.holds, sources[row])
        file = reader.file(old.file)
        offset, size, _ = old.extent
        tasks += reader.checks([old], damaged)
        tasks += fingerprints.comparisons(matches, file, offset, size, partial(changed.add, row))
    accelerators = devices.accelerators_of(sources[row] for row in old_blocks)
    windows.run(tasks, WINDOW, threads=devices.threads_for(accelerators, windows.THREADS))
    intact = {
        row: old for row, old in old_blocks.items() if (old.file, old.extent.offset) not in damaged
    }
    unchanged = {row: old for row, old in intact.items() if row not in changed}
    return Comparison(unchanged, changed & intact.keys())


def _find_old_blocks(reader: Reader, blocks: Sequence[Block]) -> dict[int, OldBlock]:
    """Return, by row, where a checkpoint has blocks with the same name, start and size."""
    manifest = reader.manifest
    if manifest.window != WINDOW:  # Its checksums are for other ranges than ours would be.
        return {}
    old_shards = {}
    for info in manifest.tensors:
        for shard in info.shards:
            old_shards[info.name, shard.start] = shard
    old_blocks = {}
    for block in blocks:
        if old_shard := old_shards.get((block.name, block.members[0].start)):
            extent = manifest.files[old_shard.file].extent_at(old_shard.offset)
            if extent.size == block.size:
                old_blocks[block.row] = OldBlock(old_shard.file, extent)
    return old_blocks


def _has_changed_again(
    reader: Reader, old: OldBlock, source: Tensor, fingerprint: Fingerprint | None
) -> bool:
    """Return whether a block that changed last time differs in its first piece again.

    What training changes, it changes throughout, so this spares reading the old file.
    """
    was_steady = records.SHAREABLE.fullmatch(reader.manifest.files[old.file].name)
    if was_steady:
        return False
    offset, size, checksums = old.extent
    if fingerprint is None:
        in_first_window = min(size, WINDOW - offset % WINDOW)
        return pieces.with_bytes(source, 0, in_first_window, checksum) != checksums[0]
    first_piece = memoryview(bytearray(min(size, fingerprints.PIECE)))
    fs.read(reader.file(old.file).fd, first_piece, offset)
    return not fingerprints.matches(fingerprint, first_piece, 0)
