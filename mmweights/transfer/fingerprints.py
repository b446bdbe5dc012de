"""Fingerprints of tensors, which tell later whether some bytes are those that they held.

They show that an overlapped save copied what was there at the call, that a frozen weight is in the
previous checkpoint, and that ranks hold replicas. None of that takes a tensor off its GPU.
Version counters could not do this: they miss fused updates and edits through `.data`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mmweights.format.manifest import checksum
from mmweights.store import memory, windows
from mmweights.store.windows import DataFile, Task
from mmweights.transfer import devices, pieces, tiles

PIECE = 8 * tiles.TILE  # Bytes are compared this many at a time, about 1 MiB.
_SMALL = 1 << 16  # Not worth handing to a thread.

Matcher = Callable[[memoryview, int], bool]  # Takes a piece, and its offset within the tensor.


# On the host, a checksum of each piece. From a GPU, a hash of each tile.
Fingerprint = tuple[int, ...] | NDArray[np.int64]


def matches(fingerprint: Fingerprint, data: memoryview, first: int) -> bool:
    """Return whether `data` is the piece that the tensor had from its byte `first` on."""
    if isinstance(fingerprint, tuple):
        return checksum(data) == fingerprint[first // PIECE]
    found, start = tiles.hash_on_host(data), first // tiles.TILE
    return found.tobytes() == fingerprint[start : start + len(found)].tobytes()


def digest(fingerprint: Fingerprint) -> int:
    """Return a number that is equal for tensors with equal bytes on the same kind of device."""
    return hash(fingerprint) if isinstance(fingerprint, tuple) else checksum(fingerprint.tobytes())


def take(tensors: Mapping[int, Tensor]) -> dict[int, Fingerprint]:
    """Return the fingerprints of tensors, which are then free to change.

    A GPU's are only queued on its current stream. Wait for that before you use them.
    """
    taken: dict[int, Fingerprint] = {}
    for device, own in devices.by_device(tensors).items():
        take_all = _take_on_gpu if device.type == "cuda" else _take_on_threads
        taken.update(zip(own, take_all(list(own.values()))))
    return taken


def take_flat(tensors: Sequence[Tensor]) -> list[Fingerprint]:
    """Do as `take` does, but sooner, for flat tensors that are all on the CPU or on one GPU."""
    if tensors[0].is_cuda:
        return _take_on_gpu(tensors)
    large = iter(_take_on_threads([tensor for tensor in tensors if tensor.nbytes > _SMALL]))
    return [
        next(large) if t.nbytes > _SMALL else (checksum(memory.view(t.data_ptr(), t.nbytes)),)
        for t in tensors
    ]


def _take_on_gpu(tensors: Sequence[Tensor]) -> list[Fingerprint]:
    hashes = tiles.hash_on_gpu(tensors)
    bounds = accumulate((tiles.count(tensor.nbytes) for tensor in tensors), initial=0)
    return [hashes[start:stop] for start, stop in pairwise(bounds)]


def _take_on_threads(tensors: Sequence[Tensor]) -> list[Fingerprint]:
    starts = [range(0, tensor.nbytes, PIECE) for tensor in tensors]
    checksums: dict[tuple[int, int], int] = {}

    def hash_piece(job: tuple[int, int]) -> None:
        number, first = job
        size = min(PIECE, tensors[number].nbytes - first)
        checksums[job] = pieces.with_bytes(tensors[number], first, size, checksum)

    jobs = [(number, first) for number, own in enumerate(starts) for first in own]
    threads = windows.threads_for(sum(tensor.nbytes for tensor in tensors), len(jobs))
    accelerators = devices.accelerators_of(tensors)
    windows.in_parallel(hash_piece, jobs, devices.threads_for(accelerators, threads))
    return [tuple(checksums[number, first] for first in own) for number, own in enumerate(starts)]


def comparisons(
    is_same: Matcher, file: DataFile, offset: int, size: int, on_difference: Callable[[], None]
) -> Iterator[Task]:
    """Yield the tasks that compare a range of a file with a tensor, piece by piece."""

    def compare(data: memoryview, first: int) -> None:
        if not is_same(data, first):
            on_difference()

    for first in range(0, size, PIECE):
        yield Task(file, offset + first, offset + min(first + PIECE, size), compare, (first,))
