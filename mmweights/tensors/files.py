"""Deal blocks into a draft's files, and hard-link the files that have not changed."""

import errno
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from mmweights.errors import UnreadableError
from mmweights.format import records, safetensors
from mmweights.format.manifest import checksum
from mmweights.format.outline import Written
from mmweights.format.records import ITEM_SIZES, WINDOW, File, Shard
from mmweights.store import fs, windows
from mmweights.store.reader import Reader
from mmweights.store.windows import Task
from mmweights.store.writer import Writer
from mmweights.tensors import previous
from mmweights.tensors.finite import FileCheck
from mmweights.tensors.folder import ModelFolder
from mmweights.tensors.plan import Block
from mmweights.transfer import fingerprints
from mmweights.transfer.fingerprints import Fingerprint

_WORTH_A_FILE = 4096
_WEIGHTS = "safetensors"  # In place of a role.
_MOST_SHARED = 4 << 30  # In one file. S3 copies at most 5 GiB from one checkpoint to the next.
_NO_LINKS = fs.UNSUPPORTED | {errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK, errno.ENOENT}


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
        self._linked_rows: set[int] = set()
        self.rows_of_linked_files: list[list[int]] = []
        self._shards: list[tuple[int, Shard]] = []
        self._checks: list[FileCheck] = []

    def lay_out(
        self,
        blocks: list[Block],
        sources: Mapping[int, Tensor],
        taken: Mapping[int, Fingerprint],
        mark: str = "",
    ) -> None:
        """Blocks that may stay the same get files apart from those that training changes.

        `sources` and the fingerprints are by row. Each call for one draft needs a `mark` of its
        own, which goes into the files' names.
        """
        steady = [block for block in blocks if self._share and block.steady]
        kinds = {block.row: block.steady for block in steady}
        if steady and self._previous:
            kinds.update(self._link_unchanged(self._previous, steady, sources, taken))
        groups: dict[tuple[str, str | None], list[Block]] = defaultdict(list)
        for block in blocks:
            if block.row not in self._linked_rows:
                role = _WEIGHTS if self._is_weight(block) else block.role
                groups[role, kinds.get(block.row)].append(block)
        for role, kind in list(groups):
            if kind and sum(block.size for block in groups[role, kind]) < _WORTH_A_FILE:
                groups[role, None] += groups.pop((role, kind))
        for (role, kind), whole in groups.items():
            for group in _in_parts(whole) if kind else [whole]:
                if role == _WEIGHTS:
                    name = self._name("model", None if kind else f"{mark}w")
                    self._add_weights(name, group, sources)
                    continue
                name = self._name(role, None if kind else mark)
                own = [sources[block.row] for block in group]
                self._fill(name, group, self.writer.add(name, own, [b.size for b in group]))

    def _is_weight(self, block: Block) -> bool:
        return block.row in self._folder.tensors

    def _add_weights(
        self,
        name: str,
        blocks: list[Block],
        sources: Mapping[int, Tensor],
        empty: Sequence[int] = (),
    ) -> None:
        # The widest elements first, which keeps all aligned with no padding.
        blocks = sorted(blocks, key=lambda b: -ITEM_SIZES[self._folder.tensors[b.row].dtype])
        self._weights[name] = [*(block.row for block in blocks), *empty]
        own = [_source(self._folder.header(self._weights[name])), *(sources[b.row] for b in blocks)]
        self._fill(name, blocks, self.writer.add(name, own, [s.nbytes for s in own], 1)[1:])

    def _fill(self, name: str, blocks: list[Block], offsets: list[int]) -> None:
        """Note the blocks of a new file, and have their parameters checked as it is written."""
        self._place(name, blocks, offsets)
        self._checks.append(check := FileCheck(zip(blocks, offsets)))
        self.writer.watch(name, check.see)

    def add_the_rest(self) -> None:
        """Name the safetensors files, now that they can be counted, and add the others."""
        folder, added = self._folder, dict(self._folder.added)
        if empty := [row for row, info in folder.tensors.items() if not info.nbytes]:
            self._add_weights(self._name("model", "z"), [], {}, empty)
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

    def changed(self, blocks: list[Block], taken: Mapping[int, Fingerprint]) -> list[str]:
        """Return the names of the blocks that were copied, and do not match their fingerprints."""
        shards, opened = dict(self._shards), cache(self.writer.read_back)
        changed: set[int] = set()
        tasks: list[Task] = []
        for block in blocks:
            if block.row not in self._linked_rows:
                shard = shards[block.row]
                file, offset = opened(self._names[shard.file]), shard.offset - block.members[0].skip
                note = partial(changed.add, block.row)
                matches = partial(fingerprints.matches, taken[block.row])
                tasks += fingerprints.comparisons(matches, file, offset, block.size, note)
        windows.run(tasks, WINDOW)
        return [block.name for block in blocks if block.row in changed]

    def finish(self) -> Written:
        by_name = {file.name: file for file in (*self._linked, *self.writer.finish())}
        files = [replace(by_name[name], alias=self._aliases.get(name, "")) for name in self._names]
        finite = all(check.is_finite for check in self._checks)
        return Written(files, self._shards, finite, any(check.has_nan for check in self._checks))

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
        self,
        manifest: Path,
        blocks: list[Block],
        sources: Mapping[int, Tensor],
        taken: Mapping[int, Fingerprint],
    ) -> dict[int, str | None]:
        """Link the files that need no change. Return the kind of file for each block compared."""
        try:
            with Reader(manifest, self.writer.io) as reader:
                unchanged, changed = previous.compare(reader, blocks, sources, taken)
        except (UnreadableError, PermissionError):
            return {}
        by_file: dict[int, dict[int, Block]] = defaultdict(dict)
        for block in blocks:
            if place := unchanged.get(block.row):
                by_file[place.file][place.extent.offset] = block
        for position, held in by_file.items():
            old, placed = reader.manifest.files[position], dict(sorted(held.items()))
            name = self._link(manifest.parent, old, placed)
            if name and not reader.manifest.header.finite:
                self._check_linked(name, old.size, placed)
        return dict.fromkeys(unchanged, "unchanged") | dict.fromkeys(changed)

    def _link(self, directory: Path, old: File, placed: dict[int, Block]) -> str | None:
        """Link a file that has these blocks at these offsets, if it can be, and return its name."""
        blocks = list(placed.values())
        rows = [block.row for block in blocks]
        if not (self._would_write(old, blocks, rows) and records.SHAREABLE.fullmatch(old.name)):
            return None
        name = self._name(old.role)
        try:
            fs.link(directory / old.stored, self.writer.draft / name)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            return None
        if old.alias:
            self._weights[name] = rows
        self._linked.append(replace(old, name=name))
        self._place(name, blocks, list(placed))
        self._linked_rows.update(rows)
        self.rows_of_linked_files.append(rows)
        return name

    def _check_linked(self, name: str, size: int, placed: dict[int, Block]) -> None:
        """Check a linked file's parameters, as they may be why its checkpoint was not finite."""
        self._checks.append(check := FileCheck((block, at) for at, block in placed.items()))
        file, cuts = self.writer.read_back(name), records.pieces(0, size, WINDOW)
        windows.run((Task(file, start, stop, check.see, (start,)) for start, stop in cuts), WINDOW)

    def _would_write(self, old: File, group: list[Block], rows: list[int]) -> bool:
        """Whether a file that has these blocks has nothing else, and is of the kind they need."""
        if any(b.role != old.role or self._is_weight(b) != bool(old.alias) for b in group):
            return False
        if not old.alias:
            return len(group) == len(old.extents)
        header = self._folder.header(rows)
        sums = tuple(checksum(header[a:b]) for a, b in records.pieces(0, len(header), WINDOW))
        return len(group) + 1 == len(old.extents) and old.extents[0] == (0, len(header), sums)


def _source(data: bytes | Path) -> Tensor:
    if isinstance(data, Path):  # Mapped, as it may be a whole model.
        return torch.from_file(str(data), size=data.stat().st_size, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _in_parts(blocks: list[Block]) -> list[list[Block]]:
    parts: list[list[Block]] = []
    size = 0
    for block in blocks:
        if not parts or (size := size + block.size) > _MOST_SHARED:
            parts.append([])
            size = block.size
        parts[-1].append(block)
    return parts
