"""Read a checkpoint's tensors: into live tensors, into new memory, or as mappings.

A load goes in three steps, so that nothing live changes before every checksum has passed:

1. Ask for rows. `need` names one that is to go into a live tensor. `new`, `owned`, `mapped`,
   `temporary_view` and `value` return tensors that must not be read yet.
2. `check` reads all those rows in one pass. It checks them, and fills the new tensors.
3. `copy` overwrites the live tensors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import cached_property
from operator import add
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from mmweights.format import contents
from mmweights.format.records import ITEM_SIZES, Extent, Node, Shape, TensorInfo
from mmweights.ranks import shards
from mmweights.store import memory
from mmweights.store.reader import Reader
from mmweights.store.windows import Progress
from mmweights.tensors import boxes, codec, layout, overflow
from mmweights.tensors.checks import BackgroundPass, PendingChecks
from mmweights.tensors.mappings import Mappings
from mmweights.tensors.postponed import Postponed, can_move_to
from mmweights.transfer import copies, pieces, views
from mmweights.transfer.copies import Read

CPU = torch.device("cpu")

_WORTH_MAPPING = 1 << 14  # In bytes, as is the next.
_WORTH_CHECKING_AHEAD = 256 << 20
_NEVER_SHARDED = (Tensor, torch.nn.Parameter)


class Loader:
    """The tensors of one open checkpoint, by row."""

    def __init__(self, reader: Reader, verify: bool = True, progress: Progress | None = None):
        self.reader = reader
        self.info = reader.info
        self.postponed = Postponed()
        self.narrowed: dict[int, torch.dtype] = {}  # Rows that go into a dtype of a smaller range.
        self._progress = progress
        self._window = reader.manifest.window
        self._pending = PendingChecks(reader, verify or reader.must_check)
        self._ahead: BackgroundPass | None = None
        self._mappings = Mappings(reader)
        # What has been handed out, so that rows which were tied or overlapped are so again.
        # By row and device:
        self._owned: MutableMapping[tuple[int, torch.device], Tensor] = {}
        # By row, and whether the mapping is temporary:
        self._mapped: MutableMapping[tuple[int, bool], Tensor] = {}
        # The bytes of whole extents, by file number, offset and device:
        self._extent_copies: MutableMapping[tuple[int, int, torch.device], Tensor] = {}

    def hold_weakly(self) -> None:
        """Keep no tensor alive, for a loader that lasts. Call this before asking for any."""
        self._owned = WeakValueDictionary()
        self._mapped = WeakValueDictionary()
        self._extent_copies = WeakValueDictionary()

    # Rows that go into live tensors.

    def need(self, row: int, target: Tensor | None = None) -> None:
        """Have `check` cover a row, or as much of it as goes into this rank's part of `target`."""
        info = self.info(row)
        dtype = layout.dtype_of(info.dtype)
        needed = info.shards
        if target is not None:
            if dtype != target.dtype and overflow.is_possible(dtype, target.dtype):
                self.narrowed[row] = target.dtype
            if len(info.shards) > 1 or shards.is_sharded(target):
                local, start = shards.local_part(target)
                in_common = boxes.intersections(info, start, tuple(local.shape))
                needed = tuple(common.shard for common in in_common)
        for shard in needed:
            self._pending.add(shard)
            self.reader.locate(shard)  # If that fails, it must do so before anything changes.

    def need_those_alike(self, pairs: Mapping[str, tuple[int, Tensor]]) -> list[str]:
        """Call `need` for each plain tensor that is just like its row, and return their names.

        This is the quick way for the thousands of ordinary tensors that a model may have.
        """
        infos = self.reader.manifest.tensors
        alike = []
        for name, (row, tensor) in pairs.items():
            # For a row that is not listed, `self.info` raises the proper error.
            info = infos[row] if 0 <= row < len(infos) else self.info(row)
            if (
                len(info.shards) == 1
                and tensor.dtype is layout.DTYPES.get(info.dtype)
                and tensor.layout is torch.strided
                and not (tensor.is_meta or tensor.is_nested)
                and tensor.shape == info.shape
                and tensor.is_contiguous()
            ):
                self._pending.add(info.shards[0])
                alike.append(name)
        return alike

    def check(self) -> None:
        """Check what is needed and fill what is new, in one pass."""
        self._wait_for_pass_ahead()
        next_pass = self._pending.take_pass()
        next_pass(self._progress)

    def check_ahead(self) -> None:
        """Begin `check` on another thread, if there is much to do and no such thread is running."""
        if self._pending.size < _WORTH_CHECKING_AHEAD or (self._ahead and self._ahead.is_running):
            return
        # Another accelerator may not take copies while this thread allocates on it.
        if not all(target.is_cpu or target.is_cuda for *_, target in self._pending.fills):
            return
        self._wait_for_pass_ahead()
        ahead = BackgroundPass(self._progress)
        ahead.start(self._pending.take_pass())
        self._ahead = ahead
        self.reader.before_close(ahead.cancel)  # Before the files are closed under it.

    def _wait_for_pass_ahead(self) -> None:
        ahead = self._ahead
        self._ahead = None
        if ahead:
            ahead.wait()

    def copy(self, pairs: list[tuple[int, Tensor]]) -> None:
        """Overwrite live tensors with rows that have been checked."""
        copies.read(self._reads_into(pairs), self._window, progress=self._progress)
        # As copy_ would: autograd must notice if a pending backward pass saved the old values.
        versioned = [tensor for _, tensor in pairs if not tensor.is_inference()]
        torch.autograd.graph.increment_version(versioned)

    def _reads_into(self, pairs: Iterable[tuple[int, Tensor]]) -> list[Read]:
        """Return the reads that fill this rank's part of each tensor from a row that is needed."""
        infos = self.reader.manifest.tensors
        files = self._pending.files
        reads: list[Read] = []
        for row, tensor in pairs:
            _, dtype, _, saved, _, _ = infos[row]
            if len(saved) == 1 and type(tensor) in _NEVER_SHARDED and 0 not in tensor.stride():
                file_number, offset, _, _, strides = saved[0]
                reads.append((files[file_number], offset, strides, layout.DTYPES[dtype], tensor))
            else:
                local, start = shards.local_part(tensor)
                reads += self._reads_of_box(row, local, start)
        return reads

    def _reads_of_box(self, row: int, target: Tensor, start: Shape) -> list[Read]:
        """Return the reads that fill `target` with the box of a row that begins at `start`."""
        info = self.info(row)
        dtype = layout.dtype_of(info.dtype)
        if 0 in target.stride():  # An expanded tensor has one element for the whole dimension.
            target = views.narrow(target.detach(), [0] * target.ndim, views.unexpanded(target))
        reads: list[Read] = []
        for common in boxes.intersections(info, start, tuple(target.shape)):
            self._pending.add(common.shard)
            file, offset, strides = self.reader.locate(common.shard)
            offset += views.distance(common.start_in_shard, strides) * dtype.itemsize
            part = target
            if common.shape != target.shape:
                part = views.narrow(target.detach(), common.start_in_box, common.shape)
            reads.append((file, offset, strides, dtype, part))
        return reads

    # Rows that go into new memory.

    def fill(self, row: int, tensor: Tensor) -> Tensor:
        """Have `check` fill a tensor that nothing live refers to yet, and return the tensor."""
        self.need(row, tensor)
        local, _ = shards.local_part(tensor)
        _prefer_huge_pages(local)
        self._pending.fills += self._reads_into([(row, tensor)])
        return tensor

    def new(self, row: int, device: torch.device = CPU) -> Tensor:
        """Return a new tensor for a row, in the saved layout. It shares memory with no other."""
        info = self.info(row)
        self.need(row)  # The files must have their sizes before those sizes are allocated.
        strides = layout.saved_strides(info)
        dtype = layout.dtype_of(info.dtype)
        return self.fill(row, torch.empty_strided(info.shape, strides, dtype=dtype, device=device))

    def owned(self, row: int, device: torch.device = CPU) -> Tensor:
        """Return a tensor in new memory. Unlike with `new`, those that shared memory do again."""
        info = self.info(row)
        tensor = self._owned.get((row, device))
        if tensor is None:
            if self.overlaps(row):
                extent = self._pending.add(info.shards[0])
                data = self._copy_of_extent(info.shards[0].file, extent, device)
                tensor = _view_in_extent(data, extent, info)
            else:
                tensor = self.new(row, device)
            self._owned[row, device] = tensor
        return tensor

    def overlaps(self, row: int) -> bool:
        """Return whether a row's tensor shared memory with another."""
        saved = self.info(row).shards
        return len(saved) == 1 and (saved[0].file, saved[0].offset) in self._overlapping_shards

    @cached_property
    def _overlapping_shards(self) -> set[tuple[int, int]]:
        """Return the file number and offset of each shard that is not alone in its extent."""
        manifest = self.reader.manifest
        by_extent = defaultdict(list)
        for info in manifest.tensors:
            for shard in info.shards:
                extent = manifest.files[shard.file].extent_at(shard.offset)
                by_extent[shard.file, extent.offset].append((shard.file, shard.offset))
        overlapping = set()
        for places in by_extent.values():
            if len(places) > 1:
                overlapping.update(places)
        return overlapping

    def _copy_of_extent(self, file_number: int, extent: Extent, device: torch.device) -> Tensor:
        """Return the one vector of bytes on a device that `check` fills with a whole extent."""
        key = (file_number, extent.offset, device)
        data = self._extent_copies.get(key)
        if data is None:
            data = torch.empty(extent.size, dtype=torch.uint8, device=device)
            _prefer_huge_pages(data)
            file = self.reader.file(file_number)
            self._pending.fills.append((file, extent.offset, (1,), torch.uint8, data))
            self._extent_copies[key] = data
        return data

    # Rows that stay in their files.

    def mapped(self, row: int, temporary: bool = False) -> Tensor:
        """Return a copy-on-write view of a row's file, or as `owned` where there can be none.

        A `temporary` view refers to the file only until `detach_kept_views`.
        """
        info = self.info(row)
        if len(info.shards) != 1 or not self.reader.file(info.shards[0].file).mapped:
            return self.owned(row)
        tensor = self._mapped.get((row, temporary))
        if tensor is not None:
            return tensor
        shard = info.shards[0]
        extent = self._pending.add(shard)
        is_aligned = shard.offset % ITEM_SIZES[info.dtype] == 0
        if not is_aligned or (temporary and extent.size < _WORTH_MAPPING):
            return self.owned(row)
        map_extent = self._mappings.temporary if temporary else self._mappings.lasting
        data = map_extent(shard.file, extent)
        if data is None:
            return self.owned(row)
        tensor = _view_in_extent(torch.frombuffer(data, dtype=torch.uint8), extent, info)
        self._mapped[row, temporary] = tensor
        return tensor

    def temporary_view(self, row: int, device: torch.device, lazily: bool = False) -> Tensor:
        """Return a tensor for somebody's load_state_dict. It costs no memory unless they keep it.

        One that belongs on an accelerator goes there, as they may use it just as it comes.
        With `lazily`, that is put off until it is used, or until `detach_kept_views`.
        """
        if device == CPU:
            return self.mapped(row, temporary=True)
        is_small = self.info(row).nbytes < _WORTH_MAPPING
        if not lazily or is_small or self.overlaps(row) or not can_move_to(device):
            return self.owned(row, device)
        return self.postponed.add(self.mapped(row, temporary=True), device)

    def drop_pages(self, address: int) -> None:
        """Give back the pages of a temporary view's storage that was read and never written."""
        self._mappings.drop_pages(address)

    def detach_kept_views(self) -> None:
        """Give memory of its own to each temporary view that somebody has kept."""
        # Once the loader has let go of them, the views that are still alive are those kept.
        self._owned = {}
        self._mapped = {}
        self._extent_copies = {}
        self._mappings.release_unused()
        self.postponed.move_all(self.drop_pages)
        self._mappings.detach_temporary()

    def sources(self) -> list[tuple[int, Tensor]]:
        """Return each owned or mapped tensor that has been handed out so far, after its row."""
        owned = [(row, tensor) for (row, _), tensor in self._owned.items()]
        mapped = [(row, tensor) for (row, _), tensor in self._mapped.items()]
        return owned + mapped

    # Whole values, and comparisons.

    def value(
        self,
        node: Node,
        homes: Callable[[int], torch.device] | None = None,
        more: codec.Builders | None = None,
        given: Mapping[int, Tensor] | None = None,
    ) -> Any:
        """Build a node's value. Its tensors are `owned`, unless the arguments say otherwise.

        Args:
            homes: Returns the device of each row. The tensors are then temporary views.
            more: Builders for other kinds of node.
            given: The tensors that are to stand for some rows.
        """
        # A tensor must be on its device before it is made a parameter, or is read to build another.
        lazily = bool(homes) and not contents.tags(node) & {"parameter", *codec.READING}

        def tensor_for(row: int) -> Tensor:
            if given and row in given:
                return given[row]
            if homes:
                return self.temporary_view(row, homes(row), lazily)
            return self.owned(row)

        return codec.decode(node, tensor_for, self.check, more)

    def parts(self, row: int, target: Tensor | None = None) -> Iterator[Tensor]:
        """Yield a row's checked values a few MiB at a time, in boxes that its shape decides.

        With a sharded `target`, they are only those of this rank's part.
        """
        info = self.info(row)
        if not info.shards:
            return
        corner, whole = (0,) * len(info.shape), info.shape
        if target is not None and shards.is_sharded(target):
            local, corner = shards.local_part(target)
            whole = tuple(local.shape)
        for start, shape in boxes.small_parts(whole):
            part = torch.empty(shape, dtype=layout.dtype_of(info.dtype), device=CPU)
            reads = self._reads_of_box(row, part, tuple(map(add, corner, start)))
            self.check()
            copies.read(reads, self._window)
            yield part

    def same_values(self, first: int, second: int, target: Tensor) -> bool:
        """Return whether two rows would give a tensor the same dtype, shape and bits."""
        first_info = self.info(first)
        second_info = self.info(second)
        if first_info.dtype != second_info.dtype or first_info.shape != second_info.shape:
            return False
        return all(map(_same_bits, self.parts(first, target), self.parts(second, target)))

    def repeats_like(self, row: int, expanded: Tensor) -> bool:
        """Return whether a row repeats along each dimension that a tensor is expanded in."""
        info = self.info(row)
        self.need(row)
        self.check()
        dtype = layout.dtype_of(info.dtype)
        corner = torch.empty(views.unexpanded(expanded), dtype=dtype, device=CPU)
        copies.read(self._reads_of_box(row, corner, (0,) * corner.ndim), self._window)
        for part, (start, shape) in zip(self.parts(row), boxes.small_parts(info.shape)):
            if not _same_bits(part, views.narrow(corner.expand(info.shape), start, shape)):
                return False
        return True


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return pieces.digest(first) == pieces.digest(second)


def _prefer_huge_pages(tensor: Tensor) -> None:
    if tensor.is_cpu:
        memory.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)


def _view_in_extent(data: Tensor, extent: Extent, info: TensorInfo) -> Tensor:
    """Return a tensor of one shard as a view of `data`, which holds the bytes of its extent."""
    shard = info.shards[0]
    dtype = layout.dtype_of(info.dtype)
    elements_before = (shard.offset - extent.offset) // dtype.itemsize
    view = torch.empty(0, dtype=dtype, device=data.device)
    return view.set_(data.untyped_storage(), elements_before, info.shape, shard.strides)
