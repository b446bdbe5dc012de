"""Read a checkpoint's tensors: into new memory, into live tensors, or as mappings."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mmweights.format.records import ITEM_SIZES, Entry, Extent, Node, Shape, Shard, pieces, span
from mmweights.store import memory, windows
from mmweights.store.reader import Reader
from mmweights.store.windows import Progress, Task
from mmweights.tensors import codec, copy, layout, staging

_WORTH_MAPPING = 1 << 14
_DONTNEED = 4
CPU = torch.device("cpu")


class Loader:
    """Gathers reads, so that all checksums are checked, in one pass, before anything live changes.

    New tensors have their values once `check` has run. Live ones change only in `copy`.
    """

    def __init__(self, reader: Reader, verify: bool = True, progress: Progress | None = None):
        self.reader, self.verify, self.progress = reader, verify, progress
        self.entry = reader.entry
        self._window = reader.manifest.window
        self._seen: set[tuple[int, int]] = set()
        self._unchecked: list[tuple[int, Extent]] = []
        self._fills: list[Task] = []
        self._filled: list[Tensor] = []
        self._made: dict[tuple[Any, ...], Any] = {}
        self._lent: dict[int, weakref.ref[memory.Mapping]] = {}  # By address.

    def _extent(self, shard: Shard) -> Extent:
        """Open a shard's file, and put its extent down to be checked."""
        self.reader.file(shard.file)
        extent = self.reader.manifest.files[shard.file].extent_at(shard.offset)
        if self.verify and (shard.file, extent.offset) not in self._seen:
            self._seen.add((shard.file, extent.offset))
            self._unchecked.append((shard.file, extent))
        return extent

    def need(self, index: int, target: Tensor | None = None) -> None:
        """Have `check` cover a tensor, or as much of it as goes into `target`."""
        entry = self.entry(index)
        layout.dtype_of(entry.dtype)
        shards: Iterable[Shard] = entry.shards
        if target is not None and len(entry.shards) > 1:
            local, start = layout.local_part(target)
            shards = [shard for shard, *_ in _crossings(entry, start, tuple(local.shape))]
        for shard in shards:
            self._extent(shard)

    def check(self) -> None:
        """Check what is needed and fill what is new, each window while it is in the cache."""
        bad: set[tuple[int, int]] = set()
        tasks = [*self.reader.checks(self._unchecked, bad), *self._fills]
        staging.settle(self._filled)
        self._unchecked, self._fills, self._filled = [], [], []
        windows.run(tasks, self._window, progress=self.progress)
        if bad:
            raise self.reader.damage(bad)

    def copy(self, pairs: list[tuple[int, Tensor]]) -> None:
        """Overwrite live tensors with rows that have been checked."""
        parts = [(index, *layout.local_part(target)) for index, target in pairs]
        staging.settle(local for _, local, _ in parts)
        tasks = [task for part in parts for task in self._tasks(*part)]
        windows.run(tasks, self._window, progress=self.progress)
        # As copy_ would: autograd must notice if a pending backward pass saved the old values.
        torch.autograd.graph.increment_version([t for _, t in pairs if not t.is_inference()])

    def _tasks(self, index: int, target: Tensor, start: Shape) -> Iterator[Task]:
        """Read the box of a row that begins at `start` and has the shape of `target`."""
        entry = self.entry(index)
        dtype, item = layout.dtype_of(entry.dtype), ITEM_SIZES[entry.dtype]
        if 0 in target.stride():  # An expanded tensor has one element for the whole dimension.
            target = layout.narrow(target.detach(), [0] * target.ndim, layout.unexpanded(target))
        for shard, inside, at, shape in _crossings(entry, start, tuple(target.shape)):
            file, strides = self.reader.file(shard.file), shard.strides
            self._extent(shard)
            offset = shard.offset + _distance(inside, strides) * item
            part = target if shape == target.shape else layout.narrow(target.detach(), at, shape)
            if dtype == part.dtype and _is_copy_of_bytes(part, strides):
                for first, last in pieces(offset, part.nbytes, self._window):
                    yield Task(file, first, last, copy.copy_in, (part, first - offset))
                continue
            # Half a window each, as two may be mapped together; and counted in the wider dtype,
            # as a copy to a device casts into a temporary.
            most = self._window // 2 // max(item, part.element_size())
            for corner, box in layout.boxes(shape, strides, most):
                first = offset + _distance(corner, strides) * item
                args = (layout.narrow(part.detach(), corner, box), dtype, strides)
                yield Task(file, first, first + span(box, strides) * item, copy.copy_box_in, args)

    def fill(self, index: int, tensor: Tensor) -> Tensor:
        """Have `check` fill a tensor that nothing live refers to yet."""
        local, start = layout.local_part(tensor)
        self._fills += self._tasks(index, self._prepared(local), start)
        return tensor

    def _prepared(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            memory.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        self._filled.append(tensor)
        return tensor

    def new(self, index: int, device: torch.device = CPU) -> Tensor:
        """A tensor of its own, in the saved layout."""
        entry = self.entry(index)
        self.need(index)  # The files must have their sizes before those sizes are allocated.
        strides = entry.shards[0].strides if entry.shards else ()
        if len(entry.shards) != 1 or not layout.is_dense(entry.shape, strides):
            strides = layout.dense_strides(entry.shape)
        dtype = layout.dtype_of(entry.dtype)
        return self.fill(
            index, torch.empty_strided(entry.shape, strides, dtype=dtype, device=device)
        )

    def owned(self, index: int, device: torch.device = CPU) -> Tensor:
        """Like `new`, except that tensors which shared memory share it again."""
        entry = self.entry(index)
        if (key := ("owned", index, device)) not in self._made:
            if len(entry.shards) == 1 and entry.shards[0][:2] in self._overlapping:
                extent = self._extent(entry.shards[0])
                self._made[key] = _view(self._raw(entry.shards[0], extent, device), entry, extent)
            else:
                self._made[key] = self.new(index, device)
        return self._made[key]  # type: ignore[no-any-return]

    @cached_property
    def _overlapping(self) -> set[tuple[int, int]]:
        """The (file, offset) of each shard that is not alone in its extent."""
        manifest, users = self.reader.manifest, defaultdict(list)
        for entry in manifest.tensors:
            for file, offset, *_ in entry.shards:
                users[file, manifest.files[file].extent_at(offset).offset].append((file, offset))
        return {place for places in users.values() if len(places) > 1 for place in places}

    def _raw(self, shard: Shard, extent: Extent, device: torch.device) -> Tensor:
        if (key := ("raw", shard.file, extent.offset, device)) not in self._made:
            raw = self._prepared(torch.empty(extent.size, dtype=torch.uint8, device=device))
            for first, last in pieces(extent.offset, extent.size, self._window):
                args = (raw, first - extent.offset)
                self._fills.append(
                    Task(self.reader.file(shard.file), first, last, copy.copy_in, args)
                )
            self._made[key] = raw
        return self._made[key]  # type: ignore[no-any-return]

    def mapped(self, index: int, lend: bool = False) -> Tensor:
        """A copy-on-write view of the file where there can be one; otherwise as `owned`.

        What is lent is good until `recall`, and has a mapping to itself, to be told apart there.
        """
        entry = self.entry(index)
        if len(entry.shards) != 1 or self.reader.io == "plain":
            return self.owned(index)
        if (key := ("mapped", index, lend)) in self._made:
            return self._made[key]  # type: ignore[no-any-return]
        shard = entry.shards[0]
        extent = self._extent(shard)
        if lend and extent.size < _WORTH_MAPPING:
            return self.owned(index)
        first, size = extent[:2] if lend else (0, self.reader.manifest.files[shard.file].size)
        if (place := ("mapping", shard.file, first, lend)) not in self._made:
            self._made[place] = memory.map_private(self.reader.file(shard.file).fd, first, size)
            if lend and (mapping := self._made[place]):
                self._lent[mapping.start + mapping.skip] = weakref.ref(mapping)
        if not self._made[place]:
            return self.owned(index)
        data = self._made[place].bytes()[extent.offset - first :][: extent.size]
        self._made[key] = _view(torch.frombuffer(data, dtype=torch.uint8), entry, extent)
        return self._made[key]  # type: ignore[no-any-return]

    def lent(self, index: int) -> Tensor:
        """A tensor for somebody's load_state_dict, which costs no memory unless they keep it.

        One that was saved from a GPU goes back there, as they may use it just as it comes.
        """
        kind = self.entry(index).device
        if kind == "cuda" and torch.cuda.is_initialized():
            return self.owned(index, torch.device(kind, torch.cuda.current_device()))
        return self.mapped(index, lend=True)

    def sources(self) -> list[tuple[int, Tensor]]:
        """The tensors handed out so far, with their rows."""
        return [(key[1], t) for key, t in self._made.items() if key[0] in ("owned", "mapped")]

    def shed(self, address: int) -> None:
        """Give back the pages of a lent storage that has been read, and never written."""
        if address in self._lent and (mapping := self._lent[address]()):
            mapping.advise(_DONTNEED)

    def recall(self) -> None:
        """Move whatever was lent and kept out of the file."""
        self._made.clear()
        for reference in self._lent.values():
            if mapping := reference():
                mapping.detach()
        self._lent.clear()

    def value(self, node: Node, lend: bool = False, more: codec.Builders | None = None) -> Any:
        return codec.decode(node, self.lent if lend else self.owned, self.check, more)

    def parts(self, index: int) -> Iterator[Tensor]:
        """A row's values a few MiB at a time, in boxes that depend on its shape alone."""
        entry = self.entry(index)
        if entry.shards:
            self.need(index)
            for start, shape in _part_boxes(entry):
                part = torch.empty(shape, dtype=layout.dtype_of(entry.dtype), device=CPU)
                self.check()
                windows.run(self._tasks(index, part, start), self._window)
                yield part

    def same_values(self, first: int, second: int) -> bool:
        if self.entry(first)[1:3] != self.entry(second)[1:3]:
            return False
        pairs = zip(self.parts(first), self.parts(second))
        return all(copy.digest(a) == copy.digest(b) for a, b in pairs)

    def repeats_like(self, index: int, expanded: Tensor) -> bool:
        """Whether a row's values repeat along each dimension that a tensor is expanded in."""
        entry = self.entry(index)
        self.need(index)
        once = torch.empty(
            layout.unexpanded(expanded), dtype=layout.dtype_of(entry.dtype), device=CPU
        )
        windows.run(self._tasks(index, once, (0,) * once.ndim), self._window)
        return all(
            copy.digest(part) == copy.digest(layout.narrow(once.expand(entry.shape), *box))
            for part, box in zip(self.parts(index), _part_boxes(entry))
        )


def _part_boxes(entry: Entry) -> Iterator[tuple[Shape, Shape]]:
    return layout.boxes(entry.shape, layout.dense_strides(entry.shape), 1 << 19)


def _distance(start: Iterable[int], strides: Shape) -> int:
    return sum(at * stride for at, stride in zip(start, strides)) if any(start) else 0


def _is_copy_of_bytes(target: Tensor, strides: Shape) -> bool:
    return (
        layout.same_layout(target.shape, target.stride(), strides)
        and (target.is_contiguous() or layout.is_dense(target.shape, strides))
        and layout.is_literal(target)
    )


def _view(raw: Tensor, entry: Entry, extent: Extent) -> Tensor:
    shard, dtype = entry.shards[0], layout.dtype_of(entry.dtype)
    skip = (shard.offset - extent.offset) // dtype.itemsize
    view = torch.empty(0, dtype=dtype, device=raw.device)
    return view.set_(raw.untyped_storage(), skip, entry.shape, shard.strides)


def _crossings(entry: Entry, start: Shape, shape: Shape) -> list[tuple[Shard, Shape, Shape, Shape]]:
    """Where a box meets the saved shards: (shard, start in the shard, start in the box, shape)."""
    if 0 in shape:
        return []
    if len(entry.shards) == 1:
        return [(entry.shards[0], start, (0,) * len(shape), shape)]
    from torch.distributed.checkpoint import metadata, planner_helpers

    def chunk(corner: Shape, sizes: Shape) -> Any:
        return metadata.ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes))

    saved = metadata.TensorStorageMetadata(
        metadata.TensorProperties(),
        torch.Size(entry.shape),
        [chunk(shard.start, shard.shape) for shard in entry.shards],
    )
    reads = planner_helpers.create_read_items_for_chunk_list(
        entry.name, saved, [chunk(start, shape)]
    )
    return [
        (entry.shards[r.storage_index.index or 0], r.storage_offsets, r.dest_offsets, r.lengths)
        for r in reads
    ]
