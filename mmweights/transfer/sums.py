"""Sums of tensors as they are at a call, to check the bytes that are copied from them later.

Version counters cannot do this: they miss fused updates and edits through `.data`.
"""

import threading
from collections.abc import Iterator, Sequence
from math import isqrt
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mmweights.format.manifest import checksum
from mmweights.format.records import WINDOW
from mmweights.store import windows
from mmweights.store.windows import DataFile, Task
from mmweights.transfer import pieces, staging, views

_SHORTEST_ROW = 511  # Words. A tensor that is smaller is kept whole, which takes no kernel.
_BATCH_BYTES = 4 << 20  # Sums leave the device in batches of this size.


class Sum(Protocol):
    size: int  # Of the tensor, in bytes.
    step: int  # `see` takes its bytes this many at a time, in any order.

    def digest(self) -> int:
        """Equal for tensors with equal bytes on the same kind of device."""

    def see(self, data: memoryview, first: int) -> None: ...

    def matches(self) -> bool:
        """Whether all that it has seen is the tensor as it was."""


class _Hashes:
    """On the host: a checksum of each window."""

    step = WINDOW

    def __init__(self, size: int) -> None:
        self.size, self.taken, self._seen = size, dict[int, int](), dict[int, int]()

    def digest(self) -> int:
        return hash(tuple(sorted(self.taken.items())))

    def see(self, data: memoryview, first: int) -> None:
        self._seen[first] = checksum(data)

    def matches(self) -> bool:
        return self._seen == self.taken


class _Totals:
    """On a device: the 64-bit words laid out in a square, and each row and column added up.

    That takes two kernels and no temporary. A change is missed only if it cancels in every row
    and every column that it touches. Rows are of odd length, so that changes of sign do not.
    """

    def __init__(self, size: int) -> None:
        self.size, self._width = size, max(isqrt(size // 8) | 1, _SHORTEST_ROW)
        self._rows = size // (8 * self._width)
        self.step = max(WINDOW // (8 * self._width), 1) * 8 * self._width
        self.taken = np.empty(0, np.uint8)
        self._columns = np.zeros(self._width if self._rows else 0, np.int64)
        self._same, self._adding = True, threading.Lock()

    def on_device(self, raw: Tensor) -> list[Tensor]:
        """The column totals, the row totals, and the bytes after the last whole row."""
        if not (end := 8 * self._rows * self._width):
            return [raw]
        square = raw[:end].view(torch.int64).view(self._rows, self._width)
        return [square.sum(0).view(torch.uint8), square.sum(1).view(torch.uint8), raw[end:]]

    def digest(self) -> int:
        return checksum(self.taken.data)

    def see(self, data: memoryview, first: int) -> None:
        rows, start = len(data) // (8 * self._width), first // (8 * self._width)
        square = np.frombuffer(data, np.int64, rows * self._width).reshape(rows, self._width)
        found = square.sum(1).tobytes() + data[square.nbytes :]
        at = self._columns.nbytes + 8 * start
        with self._adding:
            self._same &= found == self.taken[at : at + len(found)].tobytes()
            if rows:
                self._columns += square.sum(0)

    def matches(self) -> bool:
        columns = self.taken[: self._columns.nbytes]
        return self._same and self._columns.tobytes() == columns.tobytes()


def as_bytes(tensor: Tensor) -> Tensor | None:
    """A tensor's memory, whatever becomes of the tensor; None if it cannot be copied later."""
    if not (views.is_flat(tensor) and staging.is_threadsafe(tensor)):
        return None
    first, last = views.byte_range(tensor)
    if staging.is_remote(tensor) and first % 8 and last - first >= 8 * _SHORTEST_ROW:
        return None  # Its words cannot be added up where they lie.
    return views.storage_bytes(tensor, first, last)


def take(tensors: Sequence[Tensor]) -> list[Sum]:
    """Sum what `as_bytes` returned. When this returns, the tensors are free to change."""
    sums = [(_Totals if staging.is_remote(raw) else _Hashes)(len(raw)) for raw in tensors]
    for device in {raw.device for raw in tensors if staging.is_remote(raw)}:
        pairs = zip(sums, tensors)
        _add_up([(s, raw) for s, raw in pairs if isinstance(s, _Totals) and raw.device == device])

    def hash_window(job: tuple[_Hashes, Tensor, int]) -> None:
        hashes, raw, first = job
        size = min(WINDOW, hashes.size - first)
        hashes.taken[first] = checksum(pieces.bytes_of(raw, first, size))

    on_host = [(s, raw) for s, raw in zip(sums, tensors) if isinstance(s, _Hashes)]
    jobs = [(s, raw, first) for s, raw in on_host for first in range(0, s.size, WINDOW)]
    size = sum(s.size for s, _ in on_host)
    windows.in_parallel(hash_window, jobs, windows.threads_for(size, len(jobs)))
    return list(sums)


@torch.inference_mode()
def _add_up(pairs: list[tuple[_Totals, Tensor]]) -> None:
    for batch in _batches(pairs):
        host, at = torch.cat([part for _, parts, _ in batch for part in parts]).cpu().numpy(), 0
        for totals, _, size in batch:
            totals.taken, at = host[at : at + size], at + size


def _batches(
    pairs: list[tuple[_Totals, Tensor]],
) -> Iterator[list[tuple[_Totals, list[Tensor], int]]]:
    batch, held = [], 0
    for totals, raw in pairs:
        parts = totals.on_device(raw)
        batch.append((totals, parts, size := sum(map(len, parts))))
        if (held := held + size) >= _BATCH_BYTES or totals is pairs[-1][0]:
            yield batch
            batch, held = [], 0


def check(places: Sequence[tuple[Sum, DataFile, int]]) -> list[bool]:
    """Whether each tensor's bytes, at an offset of a file, are those that its sum was taken of."""
    tasks = (
        Task(file, offset + first, offset + min(first + s.step, s.size), s.see, (first,))
        for s, file, offset in places
        for first in range(0, s.size, s.step)
    )
    windows.run(tasks, WINDOW, threads=3)  # Each may have two windows mapped.
    return [s.matches() for s, _, _ in places]
