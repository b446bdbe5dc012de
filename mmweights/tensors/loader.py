"""Read a checkpoint's tensors: into new memory, into live tensors, or as mappings."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import cached_property, partial
from operator import add, sub
from typing import Any

import torch
from torch import Tensor

from mmweights.format import contents
from mmweights.format.records import ITEM_SIZES, Extent, Node, Shape, Shard, TensorInfo
from mmweights.ranks import shards
from mmweights.store import memory, windows
from mmweights.store.reader import Reader
from mmweights.store.windows import DataFile, Progress
from mmweights.tensors import codec, layout, overflow
from mmweights.tensors.postponed import Postponed, can_move_to
from mmweights.transfer import copies, pieces, views
from mmweights.transfer.copies import Read

_WORTH_MAPPING = 1 << 14
_WORTH_CHECKING_AHEAD = 256 << 20
_WHOLE = (Tensor, torch.nn.Parameter)  # These are never a shard.
_DONTNEED = 4
CPU = torch.device("cpu")


class Loader:
    """Gathers reads, so that all checksums are checked, in one pass, before anything live changes.

    New tensors have their values once `check` has run. Live ones change only in `copy`.
    """

    def __init__(self, reader: Reader, verify: bool = True, progress: Progress | None = None):
        self.reader, self.verify, self.progress = reader, verify or reader.must_check, progress
        self.info = reader.info
        self._window = reader.manifest.window
        self._files: dict[int, DataFile] = {}
        self._seen: set[int] = set()  # The ids of extents, which the manifest keeps alive.
        self._unchecked: list[tuple[int, Extent]] = []
        self._unchecked_bytes = 0
        self._ahead: windows.Helper | None = None
        self._fills: list[Read] = []
        self._made: MutableMapping[tuple[Any, ...], Tensor] = {}
        self._mappings: dict[tuple[int, int, bool], memory.Mapping | None] = {}
        self._lent: dict[int, weakref.ref[memory.Mapping]] = {}  # By address.
        self.postponed = Postponed()
        self.narrowed: dict[int, torch.dtype] = {}  # Rows that go into a dtype of a smaller range.

    def hold_weakly(self) -> None:
        """For a loader that lasts: what it had to read into memory goes when its user lets go."""
        self._made = weakref.WeakValueDictionary()

    def _extent(self, shard: Shard) -> Extent:
        """Open a shard's file, and put its extent down to be checked."""
        index, offset, _, _, _ = shard
        if index not in self._files:
            self._files[index] = self.reader.file(index)
        extent = self.reader.manifest.files[index].extent_at(offset)
        if self.verify and id(extent) not in self._seen:
            self._seen.add(id(extent))
            self._unchecked.append((index, extent))
            self._unchecked_bytes += extent.size
        return extent

    def need(self, row: int, target: Tensor | None = None) -> None:
        """Have `check` cover a tensor, or as much of it as goes into `target`."""
        info = self.info(row)
        dtype = layout.dtype_of(info.dtype)
        if (
            target is not None
            and dtype != target.dtype
            and overflow.is_possible(dtype, target.dtype)
        ):
            self.narrowed[row] = target.dtype
        wanted: Iterable[Shard] = info.shards
        if target is not None and (len(info.shards) > 1 or shards.is_sharded(target)):
            local, start = shards.local_part(target)
            wanted = [shard for shard, *_ in _crossings(info, start, tuple(local.shape))]
        for shard in wanted:
            self._extent(shard)

    def need_those_alike(self, pairs: Mapping[str, tuple[int, Tensor]]) -> list[str]:
        """Return the names of the plain tensors that are just like their rows, and `need` those."""
        alike, infos, dtypes = [], self.reader.manifest.tensors, layout.DTYPES
        for name, (row, tensor) in pairs.items():
            _, dtype, shape, found, _, _ = infos[row] if 0 <= row < len(infos) else self.info(row)
            if (
                len(found) == 1
                and tensor.dtype is dtypes.get(dtype)
                and tensor.layout is torch.strided
                and not (tensor.is_meta or tensor.is_nested)
                and tensor.shape == shape
                and tensor.is_contiguous()
            ):
                self._extent(found[0])
                alike.append(name)
        return alike

    def check(self) -> None:
        """Check what is needed and fill what is new, in one pass."""
        self._finish_ahead()
        self._next_pass()(self.progress)

    def check_ahead(self) -> None:
        """Begin `check` on another thread, if there is much to do and it has nothing going."""
        if self._unchecked_bytes < _WORTH_CHECKING_AHEAD or (self._ahead and self._ahead.busy):
            return
        # Another accelerator may not take copies while this thread allocates on it.
        if all(target.is_cpu or target.is_cuda for *_, target in self._fills):
            self._finish_ahead()
            self._ahead = windows.Helper(self._next_pass(), self.progress)
            self.reader.callback(self._ahead.cancel)  # Before the files are closed under it.

    def _finish_ahead(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead:
            ahead.wait()

    def _next_pass(self) -> Callable[[Progress | None], None]:
        extents, fills = self._unchecked, self._fills
        self._unchecked, self._fills, self._unchecked_bytes = [], [], 0
        return partial(_check_and_fill, self.reader, extents, fills)

    def copy(self, pairs: list[tuple[int, Tensor]]) -> None:
        """Overwrite live tensors with rows that have been checked."""
        reads = self._reads_into(pairs)
        copies.read(reads, self._window, progress=self.progress)
        # As copy_ would: autograd must notice if a pending backward pass saved the old values.
        torch.autograd.graph.increment_version([t for _, t in pairs if not t.is_inference()])

    def _reads_into(self, pairs: Iterable[tuple[int, Tensor]]) -> list[Read]:
        """Read as much of each row as this rank's part of its tensor holds. It is `need`ed."""
        reads: list[Read] = []
        infos, files, dtypes = self.reader.manifest.tensors, self._files, layout.DTYPES
        for row, tensor in pairs:
            _, dtype, _, found, _, _ = infos[row]
            if len(found) == 1 and type(tensor) in _WHOLE and 0 not in tensor.stride():
                index, offset, _, _, strides = found[0]
                reads.append((files[index], offset, strides, dtypes[dtype], tensor))
            else:
                reads += self._reads(row, *shards.local_part(tensor))
        return reads

    def _reads(self, row: int, target: Tensor, start: Shape) -> Iterator[Read]:
        """Read the box of a row that begins at `start` and has the shape of `target`."""
        info = self.info(row)
        dtype = layout.dtype_of(info.dtype)
        if 0 in target.stride():  # An expanded tensor has one element for the whole dimension.
            target = views.narrow(target.detach(), [0] * target.ndim, views.unexpanded(target))
        for shard, inside, at, shape in _crossings(info, start, tuple(target.shape)):
            self._extent(shard)
            offset = shard.offset + views.distance(inside, shard.strides) * dtype.itemsize
            part = target if shape == target.shape else views.narrow(target.detach(), at, shape)
            yield self._files[shard.file], offset, shard.strides, dtype, part

    def fill(self, row: int, tensor: Tensor) -> Tensor:
        """Have `check` fill a tensor that nothing live refers to yet."""
        self.need(row, tensor)
        _prepared(shards.local_part(tensor)[0])
        self._fills += self._reads_into([(row, tensor)])
        return tensor

    def new(self, row: int, device: torch.device = CPU) -> Tensor:
        """A tensor of its own, in the saved layout."""
        info = self.info(row)
        self.need(row)  # The files must have their sizes before those sizes are allocated.
        strides, dtype = layout.saved_strides(info), layout.dtype_of(info.dtype)
        return self.fill(row, torch.empty_strided(info.shape, strides, dtype=dtype, device=device))

    def owned(self, row: int, device: torch.device = CPU) -> Tensor:
        """Like `new`, except that tensors which shared memory share it again."""
        info = self.info(row)
        if (tensor := self._made.get(key := ("owned", row, device))) is None:
            if self.overlaps(row):
                extent = self._extent(info.shards[0])
                tensor = _view(self._raw(info.shards[0], extent, device), info, extent)
            else:
                tensor = self.new(row, device)
        return self._made.setdefault(key, tensor)

    def overlaps(self, row: int) -> bool:
        """Whether a tensor shared memory with another."""
        found = self.info(row).shards
        return len(found) == 1 and found[0][:2] in self._overlapping

    @cached_property
    def _overlapping(self) -> set[tuple[int, int]]:
        """The (file, offset) of each shard that is not alone in its extent."""
        manifest, users = self.reader.manifest, defaultdict(list)
        for info in manifest.tensors:
            for file, offset, *_ in info.shards:
                users[file, manifest.files[file].extent_at(offset).offset].append((file, offset))
        return {place for places in users.values() if len(places) > 1 for place in places}

    def _raw(self, shard: Shard, extent: Extent, device: torch.device) -> Tensor:
        if (key := ("raw", shard.file, extent.offset, device)) not in self._made:
            raw = _prepared(torch.empty(extent.size, dtype=torch.uint8, device=device))
            file = self.reader.file(shard.file)
            self._fills.append((file, extent.offset, (1,), torch.uint8, raw))
            self._made[key] = raw
        return self._made[key]

    def mapped(self, row: int, lend: bool = False) -> Tensor:
        """A copy-on-write view of the file where there can be one; otherwise as `owned`.

        A temporary view has a mapping to itself, so that `detach_kept_views` can tell it apart.
        """
        info = self.info(row)
        if len(info.shards) != 1 or not self.reader.file(info.shards[0].file).mapped:
            return self.owned(row)
        if (key := ("mapped", row, lend)) in self._made:
            return self._made[key]
        shard = info.shards[0]
        extent = self._extent(shard)
        if (lend and extent.size < _WORTH_MAPPING) or shard.offset % ITEM_SIZES[info.dtype]:
            return self.owned(row)
        last = self.reader.manifest.files[shard.file].extents[-1]
        first, size = extent[:2] if lend else (0, last.offset + last.size)
        if (place := (shard.file, first, lend)) not in self._mappings:
            self._mappings[place] = memory.map_private(self.reader.file(shard.file).fd, first, size)
        if not (mapping := self._mappings[place]):
            return self.owned(row)
        if lend:
            self._lent[mapping.start + mapping.skip] = weakref.ref(mapping)
        data = mapping.bytes()[extent.offset - first :][: extent.size]
        raw = torch.frombuffer(data, dtype=torch.uint8)
        return self._made.setdefault(key, _view(raw, info, extent))

    def temporary_view(self, row: int, device: torch.device, lazily: bool = False) -> Tensor:
        """A tensor for somebody's load_state_dict, which costs no memory unless they keep it.

        One that belongs on an accelerator goes there, as they may use it just as it comes.
        `lazily`, that is put off until it is used, or until `detach_kept_views`.
        """
        if device == CPU:
            return self.mapped(row, lend=True)
        is_small = self.info(row).nbytes < _WORTH_MAPPING
        if not lazily or is_small or self.overlaps(row) or not can_move_to(device):
            return self.owned(row, device)
        return self.postponed.add(self.mapped(row, lend=True), device)

    def sources(self) -> list[tuple[int, Tensor]]:
        """The tensors handed out so far, with their rows."""
        return [(key[1], t) for key, t in self._made.items() if key[0] in ("owned", "mapped")]

    def drop_pages(self, address: int) -> None:
        """Give back the pages of a lent storage that has been read, and never written."""
        if address in self._lent and (mapping := self._lent[address]()):
            mapping.advise(_DONTNEED)

    def detach_kept_views(self) -> None:
        """Move whatever was lent and kept out of the file."""
        self._made, self._mappings = {}, {}
        self.postponed.move_all(self.drop_pages)
        for reference in self._lent.values():
            if mapping := reference():
                mapping.detach()
        self._lent.clear()

    def value(
        self,
        node: Node,
        homes: Callable[[int], torch.device] | None = None,
        more: codec.Builders | None = None,
        given: Mapping[int, Tensor] | None = None,
    ) -> Any:
        """Build a node's value. With `homes`, which gives each row's device, its tensors are lent.

        `given` has the tensors that are to stand for some rows.
        """
        lazily = bool(homes) and not contents.tags(node) & {"parameter", *codec.READING}

        def make(row: int) -> Tensor:
            return self.temporary_view(row, homes(row), lazily) if homes else self.owned(row)

        tensor = (lambda row: given[row] if row in given else make(row)) if given else make
        return codec.decode(node, tensor, self.check, more)

    def parts(self, row: int) -> Iterator[Tensor]:
        """A row's values a few MiB at a time, in boxes that depend on its shape alone."""
        info = self.info(row)
        if info.shards:
            self.need(row)
            for start, shape in _part_boxes(info):
                part = torch.empty(shape, dtype=layout.dtype_of(info.dtype), device=CPU)
                self.check()
                copies.read([*self._reads(row, part, start)], self._window)
                yield part

    def same_values(self, first: int, second: int) -> bool:
        if self.info(first)[1:3] != self.info(second)[1:3]:
            return False
        pairs = zip(self.parts(first), self.parts(second))
        return all(pieces.digest(a) == pieces.digest(b) for a, b in pairs)

    def repeats_like(self, row: int, expanded: Tensor) -> bool:
        """Whether a row's values repeat along each dimension that a tensor is expanded in."""
        info = self.info(row)
        self.need(row)
        self.check()
        dtype = layout.dtype_of(info.dtype)
        once = torch.empty(views.unexpanded(expanded), dtype=dtype, device=CPU)
        copies.read([*self._reads(row, once, (0,) * once.ndim)], self._window)
        return all(
            pieces.digest(part) == pieces.digest(views.narrow(once.expand(info.shape), *box))
            for part, box in zip(self.parts(row), _part_boxes(info))
        )


def _check_and_fill(
    reader: Reader, extents: list[tuple[int, Extent]], fills: list[Read], progress: Progress | None
) -> None:
    bad: set[tuple[int, int]] = set()
    checks = reader.fetch(reader.checks(extents, bad), progress)
    if checks or fills:
        copies.read(fills, reader.manifest.window, checks, progress)
    if bad:
        raise reader.damage(bad)


def _prepared(tensor: Tensor) -> Tensor:
    if tensor.is_cpu:
        memory.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _part_boxes(info: TensorInfo) -> Iterator[tuple[Shape, Shape]]:
    return views.boxes(info.shape, views.dense_strides(info.shape), 1 << 19)


def _view(raw: Tensor, info: TensorInfo, extent: Extent) -> Tensor:
    shard, dtype = info.shards[0], layout.dtype_of(info.dtype)
    skip = (shard.offset - extent.offset) // dtype.itemsize
    view = torch.empty(0, dtype=dtype, device=raw.device)
    return view.set_(raw.untyped_storage(), skip, info.shape, shard.strides)


def _crossings(
    info: TensorInfo, start: Shape, shape: Shape
) -> Iterator[tuple[Shard, Shape, Shape, Shape]]:
    """Where a box meets the saved shards: (shard, start in the shard, start in the box, shape)."""
    if len(info.shards) == 1 and 0 not in shape:
        yield info.shards[0], start, (0,) * len(shape), shape
        return
    for shard in info.shards:
        low = tuple(map(max, start, shard.start))
        high = map(min, map(add, start, shape), map(add, shard.start, shard.shape))
        if min(box := tuple(map(sub, high, low))) > 0:
            yield shard, tuple(map(sub, low, shard.start)), tuple(map(sub, low, start)), box
