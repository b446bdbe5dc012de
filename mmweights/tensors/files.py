"""Deal blocks into a draft's files, and hard-link the files that have not changed."""

from __future__ import annotations

import errno
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

from mmweights.errors import DamageError
from mmweights.format.manifest import checksum
from mmweights.format.records import WINDOW, Extent, File, Shard, pieces
from mmweights.store import fs, windows
from mmweights.store.reader import Reader
from mmweights.store.windows import Task
from mmweights.store.writer import Content, Writer
from mmweights.tensors import copy
from mmweights.tensors.table import Block, Row, Table

_WORTH_A_FILE = 4096
_NO_LINKS = fs.UNSUPPORTED | {errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK, errno.ENOENT}
_SHAREABLE = re.compile(r".*-[0-9]+s[0-9]+\.bin")

Place = tuple[int, Extent]  # In the previous checkpoint: a file's position and an extent.


class Files:
    """One rank's files in a draft, and where each of its shards went."""

    def __init__(self, writer: Writer, checkpoint_id: str, rank: int) -> None:
        self._writer = writer
        self._rows: list[Row] = []
        self._id, self._rank = checkpoint_id, rank
        self._names: list[str] = []
        self._linked: list[File] = []
        self.shards: list[tuple[int, Shard]] = []

    def lay_out(
        self, table: Table, blocks: list[Block], share: bool, previous: Path | None
    ) -> None:
        """Blocks that may stay the same get files apart from those that training changes."""
        self._rows = table.rows
        groups: dict[tuple[str, str | None], list[Block]] = defaultdict(list)
        kinds = {n: block.still for n, block in enumerate(blocks) if share and block.still}
        linked = self._link_unchanged(blocks, kinds, previous) if kinds and previous else set()
        for n, block in enumerate(blocks):
            if n not in linked:
                groups[block.role, kinds.get(n)].append(block)
        for role, kind in list(groups):
            if kind and sum(b.source.nbytes for b in groups[role, kind]) < _WORTH_A_FILE:
                groups[role, None] += groups.pop((role, kind))
        for (role, kind), group in groups.items():
            contents = [Content(b.source.nbytes, copy.copy_out, b.source) for b in group]
            name = self._name(role, shareable=kind is not None)
            self._place(name, group, self._writer.add(name, contents))
        self._rows = []  # A background save must not keep live tensors alive.

    def finish(self) -> list[File]:
        records = {file.name: file for file in (*self._linked, *self._writer.finish())}
        return [records[name] for name in self._names]

    def _name(self, role: str, shareable: bool) -> str:
        return f"{role}-{self._id}-{self._rank}{f's{len(self._names)}' if shareable else ''}.bin"

    def _place(self, name: str, blocks: list[Block], offsets: list[int]) -> None:
        for block, offset in zip(blocks, offsets):
            for index, skip, strides in block.members:
                row = self._rows[index]
                shape = tuple(row.local.shape)
                self.shards.append(
                    (index, Shard(len(self._names), offset + skip, row.start, shape, strides))
                )
        self._names.append(name)

    def _link_unchanged(
        self, blocks: list[Block], kinds: dict[int, str], previous: Path
    ) -> set[int]:
        """Return the blocks that were linked, and regroup the others by what they did."""
        try:
            with Reader(previous, self._writer.io) as reader:
                places = self._find(reader, blocks, kinds)
                changed, damaged = _compare(reader, blocks, places)
        except DamageError:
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
            if whole and _SHAREABLE.fullmatch(old.name):
                name = self._name(old.role, shareable=True)
                try:
                    fs.link(reader.path / old.name, self._writer.draft / name)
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
            row = self._rows[blocks[n].members[0].row]
            if shard := shards.get((row.entry.name, row.start)):
                extent = manifest.files[shard.file].extent_at(shard.offset)
                if extent.size == blocks[n].source.nbytes:
                    places[n] = shard.file, extent
        return places


def _compare(
    reader: Reader, blocks: list[Block], places: dict[int, Place]
) -> tuple[set[int], set[int]]:
    """Which blocks differ from their extents, and which extents are damaged."""
    changed: set[int] = set()
    damaged: set[int] = set()

    def compare(data: memoryview, n: int, first: int, expected: int) -> None:
        if checksum(data) != expected:
            damaged.add(n)
        elif not copy.with_bytes(
            blocks[n].source, first, len(data), partial(copy.same_bytes, data)
        ):
            changed.add(n)

    tasks: list[Task] = []
    for n, (file, (offset, size, sums)) in places.items():
        cuts = list(pieces(offset, size, WINDOW))
        # What training changes, it changes throughout: one piece spares reading the old file.
        if not _SHAREABLE.fullmatch(reader.manifest.files[file].name) and (
            copy.with_bytes(blocks[n].source, 0, cuts[0][1] - offset, checksum) != sums[0]
        ):
            changed.add(n)
            continue
        for (start, stop), expected in zip(cuts, sums):
            tasks.append(
                Task(reader.file(file), start, stop, compare, (n, start - offset, expected))
            )
    windows.run(tasks, WINDOW)
    return changed, damaged
