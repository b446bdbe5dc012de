"""Decide which file of a draft each block goes in, and hard-link the files that have not changed.

A file can be linked only whole. So blocks that may be the same at the next save are kept apart
from those that training changes, in files that are called shareable.
"""

import errno
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mmweights.errors import UnreadableError
from mmweights.format import records, safetensors
from mmweights.format.manifest import checksum
from mmweights.format.outline import Written
from mmweights.format.records import WINDOW, Extent, File, Shard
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

_WORTH_A_FILE = 4096  # The fewest bytes that get a shareable file.
_MAX_SHAREABLE_SIZE = 4 << 30  # S3 copies at most 5 GiB from one checkpoint to the next.
_CANNOT_LINK = fs.UNSUPPORTED | {errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK, errno.ENOENT}
_SAFETENSORS = "safetensors"  # In place of a role, for the weights of a model folder.


class _Category(NamedTuple):
    """What the blocks of one file have in common."""

    role: str
    steady: str | None  # Why they may stay the same, or None if their file is not shareable.


class Files:
    """One rank's files in a draft, and where each of its shards went.

    Call `lay_out` one or more times, then `add_the_rest`, and `finish` once all has been written.
    """

    def __init__(
        self,
        writer: Writer,
        checkpoint_id: str,
        rank: int,
        share: bool,
        previous: Path | None,
        folder: ModelFolder,
    ) -> None:
        """With `share`, files may be linked from the checkpoint whose manifest is `previous`."""
        self.writer = writer
        self._checkpoint_id = checkpoint_id
        self._rank = rank
        self._share = share
        self._previous = previous
        self._folder = folder
        self._names: list[str] = []  # Of all files, new or linked, in the manifest's order.
        self._aliases: dict[str, str] = {}  # By name.
        self._shards: list[tuple[int, Shard]] = []  # Each with its row.
        self._safetensors_rows: dict[str, list[int]] = {}  # By the name of each such file.
        self._finite_checks: list[FileCheck] = []
        self._linked_files: list[File] = []
        self._linked_rows: set[int] = set()
        self.rows_of_linked_files: list[list[int]] = []

    def lay_out(
        self,
        blocks: list[Block],
        sources: Mapping[int, Tensor],
        taken: Mapping[int, Fingerprint],
        mark: str = "",
    ) -> None:
        """Link the files whose blocks have not changed, and add new files for the other blocks.

        `sources` and the fingerprints `taken` are by row. Each call for one draft needs a `mark`
        of its own, which goes into the files' names.
        """
        steady_blocks = [block for block in blocks if self._share and block.steady]
        steadiness = {block.row: block.steady for block in steady_blocks}
        if steady_blocks and self._previous:
            steadiness.update(self._link_unchanged(self._previous, steady_blocks, sources, taken))
        for category, group in self._group_unlinked(blocks, steadiness).items():
            if category.steady:
                for part in _split_for_sharing(group):
                    self._add_file(category.role, part, sources, mark=None)
            else:
                self._add_file(category.role, group, sources, mark)

    def add_the_rest(self) -> None:
        """Name the safetensors files, now that they can be counted, and add the folder's others."""
        empty_rows = [row for row, info in self._folder.tensors.items() if not info.nbytes]
        if empty_rows:  # These have no block, and so no file yet.
            self._add_safetensors(self._new_name("model", "z"), [], {}, empty_rows)
        aliases = self._folder.file_names(len(self._safetensors_rows))
        self._aliases.update(zip(self._safetensors_rows, aliases))
        rows_by_alias = dict(zip(aliases, self._safetensors_rows.values()))
        for number, (alias, data) in enumerate(self._folder.other_files(rows_by_alias).items()):
            name = self._new_name("extra", f"a{number}")
            source = _as_tensor(data)
            self.writer.add(name, [source], [len(source)])
            self._aliases[name] = alias
            self._names.append(name)

    def changed(self, blocks: list[Block], taken: Mapping[int, Fingerprint]) -> list[str]:
        """Return the names of the blocks that were copied, and do not match their fingerprints."""
        shard_of_row = dict(self._shards)
        open_once = cache(self.writer.read_back)
        changed_rows: set[int] = set()
        tasks: list[Task] = []
        for block in blocks:
            if block.row in self._linked_rows:
                continue
            shard = shard_of_row[block.row]
            file = open_once(self._names[shard.file])
            offset = shard.offset - block.members[0].skip
            matches = partial(fingerprints.matches, taken[block.row])
            on_difference = partial(changed_rows.add, block.row)
            tasks += fingerprints.comparisons(matches, file, offset, block.size, on_difference)
        windows.run(tasks, WINDOW)
        return [block.name for block in blocks if block.row in changed_rows]

    def finish(self) -> Written:
        """Finish the new files, and return what the manifest needs to know of this rank."""
        by_name = {file.name: file for file in (*self._linked_files, *self.writer.finish())}
        files = [replace(by_name[name], alias=self._aliases.get(name, "")) for name in self._names]
        is_finite = all(check.is_finite for check in self._finite_checks)
        has_nan = any(check.has_nan for check in self._finite_checks)
        return Written(files, self._shards, is_finite, has_nan)

    # New files.

    def _group_unlinked(
        self, blocks: list[Block], steadiness: Mapping[int, str | None]
    ) -> dict[_Category, list[Block]]:
        """Group the blocks that have to be written, by the kind of file that they go in."""
        groups: dict[tuple[str, str | None], list[Block]] = defaultdict(list)
        for block in blocks:
            if block.row not in self._linked_rows:
                role = _SAFETENSORS if self._is_in_folder(block) else block.role
                groups[role, steadiness.get(block.row)].append(block)
        for role, steady in list(groups):
            if steady and sum(block.size for block in groups[role, steady]) < _WORTH_A_FILE:
                groups[role, None] += groups.pop((role, steady))
        return {_Category(*key): group for key, group in groups.items()}

    def _is_in_folder(self, block: Block) -> bool:
        return block.row in self._folder.tensors

    def _new_name(self, role: str, mark: str | None) -> str:
        """Return a name for the next file. With no mark, it is the name of a shareable file."""
        suffix = f"s{len(self._names)}" if mark is None else mark
        return f"{role}-{self._checkpoint_id}-{self._rank}{suffix}.bin"

    def _add_file(
        self, role: str, blocks: list[Block], sources: Mapping[int, Tensor], mark: str | None
    ) -> None:
        """Add one file for some blocks. With no mark, it is shareable."""
        if role == _SAFETENSORS:
            name = self._new_name("model", None if mark is None else f"{mark}w")
            self._add_safetensors(name, blocks, sources)
            return
        name = self._new_name(role, mark)
        tensors = [sources[block.row] for block in blocks]
        offsets = self.writer.add(name, tensors, [block.size for block in blocks])
        self._record_new_file(name, blocks, offsets)

    def _add_safetensors(
        self,
        name: str,
        blocks: list[Block],
        sources: Mapping[int, Tensor],
        empty_rows: Sequence[int] = (),
    ) -> None:
        """Add a file that begins with a safetensors header, and has no padding."""
        infos = self._folder.tensors
        blocks = sorted(blocks, key=lambda block: safetensors.sort_key(infos[block.row]))
        rows = [block.row for block in blocks]
        self._safetensors_rows[name] = [*rows, *empty_rows]
        header = _as_tensor(self._folder.header(self._safetensors_rows[name]))
        tensors = [header, *(sources[row] for row in rows)]
        sizes = [tensor.nbytes for tensor in tensors]
        _header_offset, *offsets = self.writer.add(name, tensors, sizes, alignment=1)
        self._record_new_file(name, blocks, offsets)

    def _record_new_file(self, name: str, blocks: list[Block], offsets: list[int]) -> None:
        """Record a new file, and have its parameters checked for NaN as it is hashed."""
        self._record_file(name, blocks, offsets)
        check = FileCheck(zip(blocks, offsets))
        self._finite_checks.append(check)
        self.writer.watch(name, check.see)

    def _record_file(self, name: str, blocks: list[Block], offsets: list[int]) -> None:
        """Give a file the next number, and record a shard for each tensor of its blocks."""
        number = len(self._names)
        for block, offset in zip(blocks, offsets):
            for row, skip, start, shape, strides in block.members:
                self._shards.append((row, Shard(number, offset + skip, start, shape, strides)))
        self._names.append(name)

    # Files that are linked from the previous checkpoint.

    def _link_unchanged(
        self,
        manifest: Path,
        blocks: list[Block],
        sources: Mapping[int, Tensor],
        taken: Mapping[int, Fingerprint],
    ) -> dict[int, str | None]:
        """Link the files that need no change. Return by row how steady the blocks proved to be."""
        try:
            with Reader.on_disk(manifest, self.writer.io) as reader:
                unchanged, changed = previous.compare(reader, blocks, sources, taken)
        except (UnreadableError, PermissionError):
            return {}
        by_old_file: dict[int, dict[int, Block]] = defaultdict(dict)
        for block in blocks:
            if old_block := unchanged.get(block.row):
                by_old_file[old_block.file][old_block.extent.offset] = block
        for number, unsorted in by_old_file.items():
            old_file = reader.manifest.files[number]
            by_offset = dict(sorted(unsorted.items()))
            if not self._is_linkable(old_file, list(by_offset.values())):
                continue
            name = self._link(manifest.parent, old_file, by_offset)
            if name and not reader.manifest.header.finite:
                self._check_linked_file(name, old_file.size, by_offset)
        return dict.fromkeys(unchanged, "unchanged") | dict.fromkeys(changed, None)

    def _is_linkable(self, old_file: File, blocks: list[Block]) -> bool:
        """Return whether a file that has these blocks has nothing else, and is the kind needed."""
        if not records.SHAREABLE.fullmatch(old_file.name):
            return False
        is_safetensors = bool(old_file.alias)
        for block in blocks:
            if block.role != old_file.role or self._is_in_folder(block) != is_safetensors:
                return False
        if not is_safetensors:
            return len(old_file.extents) == len(blocks)
        header_extent = _extent_of_header(self._folder.header(block.row for block in blocks))
        return len(old_file.extents) == 1 + len(blocks) and old_file.extents[0] == header_extent

    def _link(self, directory: Path, old_file: File, by_offset: dict[int, Block]) -> str | None:
        """Link a file into the draft and record it. Return its name, or None if that is refused."""
        name = self._new_name(old_file.role, mark=None)
        try:
            fs.link(directory / old_file.stored, self.writer.draft / name)
        except OSError as error:
            if error.errno not in _CANNOT_LINK:
                raise
            return None
        blocks = list(by_offset.values())
        rows = [block.row for block in blocks]
        if old_file.alias:
            self._safetensors_rows[name] = rows
        self._record_file(name, blocks, list(by_offset))
        self._linked_files.append(replace(old_file, name=name))
        self._linked_rows.update(rows)
        self.rows_of_linked_files.append(rows)
        return name

    def _check_linked_file(self, name: str, size: int, by_offset: dict[int, Block]) -> None:
        """Check a linked file's parameters, as they may be why its checkpoint was not finite."""
        check = FileCheck((block, offset) for offset, block in by_offset.items())
        self._finite_checks.append(check)
        file = self.writer.read_back(name)
        ranges = records.pieces(0, size, WINDOW)
        tasks = [Task(file, start, stop, check.see, (start,)) for start, stop in ranges]
        windows.run(tasks, WINDOW)


def _as_tensor(data: bytes | Path) -> Tensor:
    """Return some bytes, or those of a file, as a tensor that the writer can copy."""
    if isinstance(data, Path):  # Mapped, as it may be a whole model.
        return torch.from_file(str(data), size=data.stat().st_size, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _extent_of_header(header: bytes) -> Extent:
    """Return the first extent that a manifest has for a file that begins with this header."""
    ranges = records.pieces(0, len(header), WINDOW)
    return Extent(0, len(header), tuple(checksum(header[start:stop]) for start, stop in ranges))


def _split_for_sharing(blocks: list[Block]) -> list[list[Block]]:
    """Split blocks into parts that are each small enough for a shareable file."""
    return safetensors.split_by_size(blocks, lambda block: block.size, _MAX_SHAREABLE_SIZE)
