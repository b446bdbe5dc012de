"""Carry out all of a call's copies, which come as data."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mmweights.format import records
from mmweights.format.records import Shape
from mmweights.store import windows
from mmweights.store.windows import DataFile, Progress, Task
from mmweights.store.writer import Part, Writer
from mmweights.transfer import cuda, pieces, staging, views


class Read(NamedTuple):
    """Fill `target` with as many elements from a file, whatever its own dtype and layout."""

    file: DataFile
    offset: int
    strides: Shape
    dtype: torch.dtype
    target: Tensor


def read(
    reads: list[Read], window: int, checks: Iterable[Task] = (), progress: Progress | None = None
) -> None:
    """Do the reads and the checks in one pass, each window while it is in the CPU's cache."""
    staging.wait_for_devices(request.target for request in reads)
    tasks = [*checks, *(task for request in reads for task in _tasks(request, window))]
    threads = staging.threads_for(request.target for request in reads)
    windows.run(tasks, window, progress=progress, threads=threads)


def _tasks(request: Read, window: int) -> Iterator[Task]:
    file, offset, strides, dtype, target = request
    shape, item = tuple(target.shape), dtype.itemsize
    if (
        dtype == target.dtype
        and views.same_layout(shape, target.stride(), strides)
        and (target.is_contiguous() or views.is_dense(shape, strides))
        and views.is_literal(target)
    ):
        for first, last in records.pieces(offset, target.nbytes, window):
            yield Task(file, first, last, pieces.copy_in, (target, first - offset))
        return
    # Half a window each, as two may be mapped together; and counted in the wider dtype,
    # as a copy to a device casts into a temporary.
    for corner, box in views.boxes(shape, strides, window // 2 // max(item, target.element_size())):
        first = offset + views.distance(corner, strides) * item
        args = (views.narrow(target.detach(), corner, box), dtype, strides)
        yield Task(file, first, first + records.span(box, strides) * item, pieces.copy_box_in, args)


def write(writer: Writer, hash_now: bool, progress: Progress | None) -> None:
    """Fill the writer's new files with their tensors, while training waits."""
    writer.write(_fill, hash_now, progress, threads=staging.threads_for(writer.sources()))


def _fill(data: memoryview, parts: list[Part]) -> None:
    for tensor, first, start, stop in parts:
        pieces.copy_out(data[start:stop], tensor, first)


def write_overlapped(writer: Writer, progress: Progress | None) -> None:
    """The same for a save with `overlap`, where a device's copies are queued many at a time."""
    if device := next((t.device for t in writer.sources() if cuda.can_queue(t)), None):
        writer.pin(lambda address, size: cuda.register(device, address, size))
        writer.write(_fill_overlapped, False, progress, cuda.WINDOW, cuda.THREADS)
    else:
        threads = staging.threads_for(writer.sources())
        writer.write(_fill_overlapped, False, progress, threads=threads)


def _fill_overlapped(data: memoryview, parts: list[Part]) -> None:
    # One that training has freed is left out, and is then found not to match its sum.
    parts = [part for part in parts if not views.is_freed(part.source)]
    cuda.fill(data, [part for part in parts if cuda.can_queue(part.source)])
    _fill(data, [part for part in parts if not cuda.can_queue(part.source)])
