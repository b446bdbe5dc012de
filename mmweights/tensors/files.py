"""Deal blocks into a draft's files, and hard-link the files that have not changed."""

import errno
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from mmweights.errors import UnreadableError
from mmweights.format import records
from mmweights.format.manifest import checksum
from mmweights.format.outline import Written
from mmweights.format.records import WINDOW, Extent, File, Shard
from mmweights.store import fs, windows
from mmweights.store.reader import Reader
from mmweights.store.windows import Task
from mmweights.store.writer import Writer
from mmweights.tensors.table import Block
from mmweights.transfer import pieces, staging, sums, views

_WORTH_A_FILE = 4096
_MOST_SHARED = 4 << 30  # In one file. S3 copies at most 5 GiB from one checkpoint to the next.
_NO_LINKS = fs.UNSUPPORTED | {errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK, errno.ENOENT}

Place = tuple[int, Extent]  # In the previous checkpoint: a file's position and an extent.


class Files:
    """One rank's files in a draft, and where each of its shards went."""

    def __init__(
        self, writer: Writer, checkpoint_id: str, rank: int, share: bool, previous: Path | None
    ) -> None:
        self.writer, self._share, self._previous = writer, share, previous
        self._id, self._rank = checkpoint_id, rank
        self._names: list[str] = []
        self._linked: list[File] = []
        self._shards: list[tuple[int, Shard]] = []

    def lay_out(self, blocks: list[Block], mark: str = "") -> None:
        """Blocks that may stay the same get files apart from those that training changes.

        Each call for one draft needs a `mark` of its own, which goes into the files' names.
        """
        groups: dict[tuple[str, str | None], list[Block]] = defaultdict(list)
        kinds = {n: block.steady for n, block in enumerate(blocks) if self._share and block.steady}
        previous = self._previous
        linked = self._link_unchanged(blocks, kinds, previous) if kinds and previous else set()
        for n, block in enumerate(blocks):
            if n not in linked:
                groups[block.role, kinds.get(n)].append(block)
        for role, kind in list(groups):
            if kind and sum(b.source.nbytes for b in groups[role, kind]) < _WORTH_A_FILE:
                groups[role, None] += groups.pop((role, kind))
        for (role, kind), whole in groups.items():
            for group in _in_parts(whole) if kind else [whole]:
                name, sources = self._name(role, None if kind else mark), [b.source for b in group]
                offsets = self.writer.add(name, sources, [s.nbytes for s in sources])
                self._place(name, group, offsets)

    def changed(self, taken: list[tuple[Block, sums.Sum]]) -> list[str]:
        """The blocks whose bytes in the draft are not those that their sums were taken of."""
        shards, opened = dict(self._shards), cache(self.writer.read_back)
        places = []
        for block, total in taken:
            shard = shards[block.members[0].row]
            offset = shard.offset - block.members[0].skip
            places.append((total, opened(self._names[shard.file]), offset))
        return [block.name for (block, _), same in zip(taken, sums.check(places)) if not same]

    def finish(self) -> Written:
        by_name = {file.name: file for file in (*self._linked, *self.writer.finish())}
        return Written([by_name[name] for name in self._names], self._shards)

    def _name(self, role: str, mark: str | None = None) -> str:
        """With no mark, the name is that of a file which later checkpoints may link."""
        part = f"s{len(self._names)}" if mark is None else mark
        return f"{role}-{self._id}-{self._rank}{part}.bin"

    def _place(self, name: str, blocks: list[Block], offsets: list[int]) -> None:
        for block, offset in zip(blocks, offsets):
            for row, skip, *box in block.members:
                self._shards.append((row, Shard(len(self._names), offset + skip, *box)))
        self._names.append(name)

    def _link_unchanged(
        self, blocks: list[Block], kinds: dict[int, str], previous: Path
    ) -> set[int]:
        """Return the blocks that were linked, and regroup the others by what they did."""
        try:
            with Reader(previous, self.writer.io) as reader:
                places = self._find(reader, blocks, kinds)
                changed, damaged = _compare(reader, blocks, places)
        except (UnreadableError, PermissionError):
            return set()
        by_file: dict[int, dict[int, int]] = defaultdict(dict)
        for n, (file, extent) in places.items():
            if n in changed:
                del kinds[n]
            elif n not in damaged:
                kinds[n] = "unchanged"
                by_file[file][extent.offset] = n
        linked: set[int] = set()
        for position, held in by_file.items():
            old, group = reader.manifest.files[position], [blocks[n] for n in held.values()]
            whole = len(held) == len(old.extents) and all(b.role == old.role for b in group)
            if whole and records.SHAREABLE.fullmatch(old.name):
                name = self._name(old.role)
                try:
                    fs.link(previous.parent / old.name, self.writer.draft / name)
                except OSError as error:
                    if error.errno not in _NO_LINKS:
                        raise
                    continue
                self._linked.append(replace(old, name=name))
                self._place(name, group, list(held))
                linked.update(held.values())
        return linked

    def _find(self, reader: Reader, blocks: list[Block], kinds: dict[int, str]) -> dict[int, Place]:
        """Each block's extent in the previous checkpoint, by name. Only its bytes will count."""
        manifest, places = reader.manifest, {}
        shards = {(e.name, s.start): s for e in manifest.tensors for s in e.shards}
        for n in kinds if manifest.window == WINDOW else ():
            if shard := shards.get((blocks[n].name, blocks[n].members[0].start)):
                extent = manifest.files[shard.file].extent_at(shard.offset)
                if extent.size == blocks[n].source.nbytes:
                    places[n] = shard.file, extent
        return places


def _in_parts(blocks: list[Block]) -> list[list[Block]]:
    parts: list[list[Block]] = []
    size = 0
    for block in blocks:
        if not parts or (size := size + block.source.nbytes) > _MOST_SHARED:
            parts.append([])
            size = block.source.nbytes
        parts[-1].append(block)
    return parts


def _compare(
    reader: Reader, blocks: list[Block], places: dict[int, Place]
) -> tuple[set[int], set[int]]:
    """Which blocks differ from their extents, and which extents are damaged."""
    changed: set[int] = set()
    damaged: set[int] = set()

    def compare(data: memoryview, n: int, first: int, expected: int) -> None:
        if checksum(data) != expected:
            damaged.add(n)
        elif views.is_freed(blocks[n].source) or not pieces.with_bytes(
            blocks[n].source, first, len(data), partial(pieces.same_bytes, data)
        ):
            changed.add(n)

    tasks: list[Task] = []
    for n, (file, (offset, size, checksums)) in places.items():
        cuts = list(records.pieces(offset, size, WINDOW))
        # What training changes, it changes throughout: one piece spares reading the old file.
        if not records.SHAREABLE.fullmatch(reader.manifest.files[file].name) and (
            views.is_freed(blocks[n].source)
            or pieces.with_bytes(blocks[n].source, 0, cuts[0][1] - offset, checksum) != checksums[0]
        ):
            changed.add(n)
            continue
        for (start, stop), expected in zip(cuts, checksums):
            args = n, start - offset, expected
            tasks.append(Task(reader.file(file), start, stop, compare, args))
    windows.run(tasks, WINDOW, threads=staging.threads_for(blocks[n].source for n in places))
    return changed, damaged
