"""Deal blocks into a draft's files, and hard-link the files that have not changed."""

import errno
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from mmweights.errors import UnreadableError
from mmweights.format import records, safetensors
from mmweights.format.manifest import checksum
from mmweights.format.outline import Written
from mmweights.format.records import ITEM_SIZES, WINDOW, Extent, File, Shard
from mmweights.store import fs, windows
from mmweights.store.reader import Reader
from mmweights.store.windows import Task
from mmweights.store.writer import Writer
from mmweights.tensors.folder import ModelFolder
from mmweights.tensors.table import Block
from mmweights.transfer import pieces, staging, sums, views

_WORTH_A_FILE = 4096
_WEIGHTS = "safetensors"  # In place of a role.
_MOST_SHARED = 4 << 30  # In one file. S3 copies at most 5 GiB from one checkpoint to the next.
_NO_LINKS = fs.UNSUPPORTED | {errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK, errno.ENOENT}

Place = tuple[int, Extent]  # In the previous checkpoint: a file's position and an extent.


class Files:
    """One rank's files in a draft, and where each of its shards went."""

    def __init__(
        self,
        writer: Writer,
        checkpoint_id: str,
        rank: int,
        share: bool,
        previous: Path | None,
        folder: ModelFolder,
    ) -> None:
        self._folder = folder
        self._weights: dict[str, list[int]] = {}  # The rows of each safetensors file.
        self._aliases: dict[str, str] = {}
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
                groups[_WEIGHTS if self._is_weight(block) else block.role, kinds.get(n)].append(
                    block
                )
        for role, kind in list(groups):
            if kind and sum(b.source.nbytes for b in groups[role, kind]) < _WORTH_A_FILE:
                groups[role, None] += groups.pop((role, kind))
        for (role, kind), whole in groups.items():
            for group in _in_parts(whole) if kind else [whole]:
                if role == _WEIGHTS:
                    self._add_weights(self._name("model", None if kind else f"{mark}w"), group)
                    continue
                name, sources = self._name(role, None if kind else mark), [b.source for b in group]
                self._place(
                    name, group, self.writer.add(name, sources, [s.nbytes for s in sources])
                )

    def _is_weight(self, block: Block) -> bool:
        return block.members[0].row in self._folder.tensors

    def _add_weights(self, name: str, blocks: list[Block], empty: Sequence[int] = ()) -> None:
        # The widest elements first, which keeps all aligned with no padding.
        blocks = sorted(
            blocks, key=lambda b: -ITEM_SIZES[self._folder.tensors[b.members[0].row].dtype]
        )
        self._weights[name] = [*(block.members[0].row for block in blocks), *empty]
        sources = [_source(self._folder.header(self._weights[name])), *(b.source for b in blocks)]
        self._place(
            name, blocks, self.writer.add(name, sources, [s.nbytes for s in sources], 1)[1:]
        )

    def add_the_rest(self) -> None:
        """Name the safetensors files, now that they can be counted, and add the others."""
        folder, added = self._folder, dict(self._folder.added)
        if empty := [row for row, info in folder.tensors.items() if not info.nbytes]:
            self._add_weights(self._name("model", "z"), [], empty)
        for number, name in enumerate(self._weights, 1):
            self._aliases[name] = safetensors.shard_name(folder.stem, number, len(self._weights))
        if len(self._weights) == 1:
            self._aliases[name] = f"{folder.stem}.safetensors"
        elif self._weights:
            held = ((row, name) for name, rows in self._weights.items() for row in rows)
            files = {folder.tensors[row].name: self._aliases[name] for row, name in held}
            size = sum(info.nbytes for info in folder.tensors.values())
            added[f"{folder.stem}.safetensors.index.json"] = safetensors.index(files, size)
        for number, (alias, data) in enumerate(added.items()):
            self._aliases[name := self._name("extra", f"a{number}")] = alias
            self.writer.add(name, [source := _source(data)], [len(source)])
            self._names.append(name)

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
        files = [replace(by_name[name], alias=self._aliases.get(name, "")) for name in self._names]
        return Written(files, self._shards)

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
            rows = [blocks[held[offset]].members[0].row for offset in sorted(held)]
            if self._would_write(old, group, rows) and records.SHAREABLE.fullmatch(old.name):
                name = self._name(old.role)
                try:
                    fs.link(previous.parent / old.stored, self.writer.draft / name)
                except OSError as error:
                    if error.errno not in _NO_LINKS:
                        raise
                    continue
                self._weights.update({name: rows} if old.alias else {})
                self._linked.append(replace(old, name=name))
                self._place(name, group, list(held))
                linked.update(held.values())
        return linked

    def _would_write(self, old: File, group: list[Block], rows: list[int]) -> bool:
        """Whether a file that has these blocks has nothing else, and is of the kind they need."""
        if any(b.role != old.role or self._is_weight(b) != bool(old.alias) for b in group):
            return False
        if not old.alias:
            return len(group) == len(old.extents)
        header = self._folder.header(rows)
        sums = tuple(checksum(header[a:b]) for a, b in records.pieces(0, len(header), WINDOW))
        return len(group) + 1 == len(old.extents) and old.extents[0] == (0, len(header), sums)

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


def _source(data: bytes | Path) -> Tensor:
    if isinstance(data, Path):  # Mapped, as it may be a whole model.
        return torch.from_file(str(data), size=data.stat().st_size, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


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
