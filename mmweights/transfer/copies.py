"""Carry out all the copies that a save or a load makes between files and tensors.

Tensors on the host are copied to and from mappings of the files. If any is on an accelerator,
the windows go through the ring's slots instead.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from mmweights.format import records
from mmweights.format.records import Shape
from mmweights.store import memory, windows
from mmweights.store.windows import DataFile, Progress, Staging, Task
from mmweights.store.writer import Part, Writer
from mmweights.transfer import devices, pieces, views
from mmweights.transfer.ring import SLOT, SLOTS, Ring

_WRITING_THREADS = 6  # Each holds a slot, and as much of a file in a mapping.
# Beside training, fewer: each wake-up takes the GIL from the thread that launches kernels.
_OVERLAPPED_THREADS = 4

# These two are plain tuples because a load makes one of each for every tensor.
# A request to fill a tensor, whatever its own dtype and layout, with as many elements of a file:
# (file, offset of the first element, strides in the file, dtype in the file, target).
Read = tuple[DataFile, int, Shape, torch.dtype, Tensor]
# Bytes of a file that go into a tensor as they are: (start, stop, target, first byte in target).
_RawCopy = tuple[int, int, Tensor, int]


def read(
    reads: list[Read], window: int, checks: Iterable[Task] = (), progress: Progress | None = None
) -> None:
    """Do the reads and the checks in one pass, each window while it is in the CPU's cache."""
    targets = map(itemgetter(-1), reads)
    accelerators = devices.accelerators_of(targets)
    devices.wait_for_queued_work(accelerators)
    tasks = [*checks, *_read_tasks(reads, window)]
    if accelerators:
        staging = Staging(SLOT, Ring(accelerators).upload_slot)
        threads = devices.threads_for(accelerators, SLOTS)
        windows.run(tasks, window, progress=progress, threads=threads, staging=staging)
    else:
        windows.run(tasks, window, progress=progress)


def _read_tasks(reads: list[Read], window: int) -> Iterator[Task]:
    """Yield the tasks that do some reads.

    All the bytes of a window that go into tensors as they are share one task. A read that needs a
    cast or another layout has tasks of its own.
    """
    by_window: dict[tuple[DataFile, int], list[_RawCopy]] = defaultdict(list)
    for request in reads:
        file, offset, strides, dtype, target = request
        if dtype is not target.dtype or not views.holds_bytes_as(target, strides):
            yield from _converting_tasks(request, window)
        elif offset % window + target.nbytes <= window:  # A shortcut for small tensors.
            by_window[file, offset // window].append((offset, offset + target.nbytes, target, 0))
        else:
            for start, stop in records.pieces(offset, target.nbytes, window):
                by_window[file, start // window].append((start, stop, target, start - offset))
    for (file, _), raw_copies in by_window.items():
        start = min(map(itemgetter(0), raw_copies))
        stop = max(map(itemgetter(1), raw_copies))
        yield Task(file, start, stop, _copy_raw, (start, raw_copies), len(raw_copies))


def _copy_raw(data: memoryview, offset: int, raw_copies: list[_RawCopy]) -> None:
    """Copy into their tensors the bytes that a file has at an offset."""
    for start, stop, target, first in raw_copies:
        pieces.copy_in(data[start - offset : stop - offset], target, first)


def _converting_tasks(request: Read, window: int) -> Iterator[Task]:
    """Yield a task for each box of a tensor that has another dtype or layout than the file."""
    file, offset, strides, dtype, target = request
    # On the host, half a window each, as two may be mapped together.
    max_bytes = window // 2 if target.is_cpu else pieces.DEVICE_TEMPORARY
    for corner, shape in views.boxes(tuple(target.shape), strides, max_bytes // dtype.itemsize):
        start = offset + views.distance(corner, strides) * dtype.itemsize
        stop = start + records.span(shape, strides) * dtype.itemsize
        part = views.narrow(target.detach(), corner, shape)
        yield Task(file, start, stop, pieces.copy_box_in, (part, dtype, strides))


def write(writer: Writer, hash_now: bool, progress: Progress | None, overlapped: bool) -> None:
    """Fill the writer's new files with their tensors. No queued work may still change those."""
    accelerators = devices.accelerators_of(writer.sources())
    if not accelerators:
        writer.write(_fill_window, hash_now, progress)
        return
    ring = Ring(accelerators)
    wanted = _OVERLAPPED_THREADS if overlapped else _WRITING_THREADS
    threads = devices.threads_for(accelerators, wanted)
    writer.write(partial(_fill_slot, ring), hash_now, progress, threads, Staging(SLOT, ring.slot))


def _fill_slot(ring: Ring, data: memoryview, parts: list[Part]) -> None:
    """Queue the copies of all parts into a slot, and wait once for them."""
    with ring.queueing():
        _fill_window(data, parts)


def _fill_window(data: memoryview, parts: list[Part]) -> None:
    for tensor, first, start, stop in parts:
        # One that training has freed is left out, and is then found not to match its fingerprint.
        if not views.is_freed(tensor):
            pieces.copy_out(data[start:stop], tensor, first)


class _Upload(NamedTuple):
    """The `size` bytes from byte `first` of a source and its target, and their place in a slot."""

    source: Tensor
    target: Tensor
    first: int
    slot_offset: int
    size: int


def upload(pairs: Sequence[tuple[Tensor, Tensor]], on_read: Callable[[Tensor], None]) -> None:
    """Copy each (source on the host, target on an accelerator), both vectors of bytes.

    `on_read` is given each source as soon as it is no longer needed.
    """
    accelerators = devices.accelerators_of(target for _, target in pairs)
    devices.wait_for_queued_work(accelerators)
    ring = Ring(accelerators)
    for uploads in _pack_into_slots(pairs):
        with ring.upload_slot(SLOT) as slot:
            for source, target, first, slot_offset, size in uploads:
                staged = slot[slot_offset : slot_offset + size]
                memory.copy(staged, pieces.bytes_of(source, first, size))
                pieces.copy_in(staged, target, first)
                if first + size == len(source):
                    on_read(source)


def _pack_into_slots(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[list[_Upload]]:
    """Lay the sources end to end, and return what falls into each slot."""
    slots: list[list[_Upload]] = []
    position = 0
    for source, target in pairs:
        for start, stop in records.pieces(position, len(source), SLOT):
            if start % SLOT == 0:
                slots.append([])
            slots[-1].append(_Upload(source, target, start - position, start % SLOT, stop - start))
        position += len(source)
    return slots
