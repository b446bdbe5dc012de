"""Carry out all of a call's copies between files and tensors.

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


# A file, and the offset, strides and dtype of elements in it. Then the tensor to fill with as many,
# whatever its own dtype and layout.
Read = tuple[DataFile, int, Shape, torch.dtype, Tensor]
_Piece = tuple[int, int, Tensor, int]  # A range of a file, and the tensor and byte that it goes to.


def read(
    reads: list[Read], window: int, checks: Iterable[Task] = (), progress: Progress | None = None
) -> None:
    """Do the reads and the checks in one pass, each window while it is in the CPU's cache."""
    accelerators = devices.accelerators_of(map(itemgetter(-1), reads))
    devices.wait_for_queued_work(accelerators)
    tasks = [*checks, *_tasks(reads, window)]
    if accelerators:
        staging = Staging(SLOT, Ring(accelerators).upload_slot)
        threads = devices.threads_for(accelerators, SLOTS)
        windows.run(tasks, window, progress=progress, threads=threads, staging=staging)
    else:
        windows.run(tasks, window, progress=progress)


def _tasks(reads: list[Read], window: int) -> Iterator[Task]:
    """Yield one task for all the bytes of a window that go into tensors as they are."""
    plain: dict[tuple[DataFile, int], list[_Piece]] = defaultdict(list)
    for request in reads:
        file, offset, strides, dtype, target = request
        if dtype is not target.dtype or not views.holds_bytes_as(target, strides):
            yield from _box_tasks(request, window)
        elif offset % window + target.nbytes <= window:
            plain[file, offset // window].append((offset, offset + target.nbytes, target, 0))
        else:
            for start, stop in records.pieces(offset, target.nbytes, window):
                plain[file, start // window].append((start, stop, target, start - offset))
    for (file, _), parts in plain.items():
        start, stop = min(map(itemgetter(0), parts)), max(map(itemgetter(1), parts))
        yield Task(file, start, stop, _copy_in, (start, parts), len(parts))


def _copy_in(data: memoryview, base: int, parts: list[_Piece]) -> None:
    for start, stop, target, first in parts:
        pieces.copy_in(data[start - base : stop - base], target, first)


def _box_tasks(request: Read, window: int) -> Iterator[Task]:
    file, offset, strides, dtype, target = request
    shape, item = tuple(target.shape), dtype.itemsize
    # On the host, half a window each, as two may be mapped together.
    most = window // 2 if target.is_cpu else pieces.DEVICE_TEMPORARY
    for corner, box in views.boxes(shape, strides, most // item):
        first = offset + views.distance(corner, strides) * item
        args = (views.narrow(target.detach(), corner, box), dtype, strides)
        yield Task(file, first, first + records.span(box, strides) * item, pieces.copy_box_in, args)


def write(writer: Writer, hash_now: bool, progress: Progress | None, overlapped: bool) -> None:
    """Fill the writer's new files with their tensors. No queued work may still change those."""
    if accelerators := devices.accelerators_of(writer.sources()):
        ring = Ring(accelerators)
        wanted = _OVERLAPPED_THREADS if overlapped else _WRITING_THREADS
        threads = devices.threads_for(accelerators, wanted)
        writer.write(
            partial(_download, ring), hash_now, progress, threads, Staging(SLOT, ring.slot)
        )
    else:
        writer.write(_fill, hash_now, progress)


def _download(ring: Ring, data: memoryview, parts: list[Part]) -> None:
    with ring.queueing():
        _fill(data, parts)


def _fill(data: memoryview, parts: list[Part]) -> None:
    for tensor, first, start, stop in parts:
        # One that training has freed is left out, and is then found not to match its fingerprint.
        if not views.is_freed(tensor):
            pieces.copy_out(data[start:stop], tensor, first)


class _Span(NamedTuple):
    """The `size` bytes from byte `first` of a source, and where they lie in a slot."""

    source: Tensor
    target: Tensor
    first: int
    in_slot: int
    size: int


def upload(pairs: Sequence[tuple[Tensor, Tensor]], on_read: Callable[[Tensor], None]) -> None:
    """Copy each (source on the host, target on an accelerator), both vectors of bytes.

    `on_read` is given each source as soon as it is no longer needed.
    """
    accelerators = devices.accelerators_of(target for _, target in pairs)
    devices.wait_for_queued_work(accelerators)
    ring = Ring(accelerators)
    slots: list[list[_Span]] = []
    position = 0
    for source, target in pairs:
        for start, stop in records.pieces(position, len(source), SLOT):
            if start % SLOT == 0:
                slots.append([])
            slots[-1].append(_Span(source, target, start - position, start % SLOT, stop - start))
        position += len(source)
    for parts in slots:
        with ring.upload_slot(SLOT) as data:
            for source, target, first, at, size in parts:
                memory.copy(data[at : at + size], pieces.bytes_of(source, first, size))
                pieces.copy_in(data[at : at + size], target, first)
                if first + size == len(source):
                    on_read(source)
