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
    hashes = tiles.hash_on_host(data)
    first_tile = first // tiles.TILE
    return hashes.tobytes() == fingerprint[first_tile : first_tile + len(hashes)].tobytes()


def digest(fingerprint: Fingerprint) -> int:
    """Return a number that is equal for tensors with equal bytes on the same kind of device."""
    return hash(fingerprint) if isinstance(fingerprint, tuple) else checksum(fingerprint.tobytes())


def take(tensors: Mapping[int, Tensor]) -> dict[int, Fingerprint]:
    """Return the fingerprint of each tensor under the same key. The tensors may then change.

    Those of a GPU are only queued on its current stream. Wait for that before you use them.
    """
    fingerprints: dict[int, Fingerprint] = {}
    for device, group in devices.by_device(tensors).items():
        take_group = _take_on_gpu if device.type == "cuda" else _take_on_threads
        fingerprints.update(zip(group, take_group(list(group.values()))))
    return fingerprints


def take_flat(tensors: Sequence[Tensor]) -> list[Fingerprint]:
    """Return the fingerprints of flat tensors that are all on the CPU or all on one GPU.

    They are the same as those of `take`, and cost less for each small tensor.
    """
    if tensors[0].is_cuda:
        return _take_on_gpu(tensors)
    of_large = iter(_take_on_threads([tensor for tensor in tensors if tensor.nbytes > _SMALL]))
    return [
        next(of_large)
        if tensor.nbytes > _SMALL
        else (checksum(memory.view(tensor.data_ptr(), tensor.nbytes)),)
        for tensor in tensors
    ]


def _take_on_gpu(tensors: Sequence[Tensor]) -> list[Fingerprint]:
    """Queue the hashing of one GPU's tensors, and return each one's slice of the result."""
    hashes = tiles.hash_on_gpu(tensors)
    bounds = accumulate((tiles.count(tensor.nbytes) for tensor in tensors), initial=0)
    return [hashes[start:stop] for start, stop in pairwise(bounds)]


def _take_on_threads(tensors: Sequence[Tensor]) -> list[Fingerprint]:
    """Hash tensors on the host, with each piece as a job of its own."""
    checksums: list[list[int]] = []
    jobs: list[tuple[int, int]] = []  # The position of a tensor, and the first byte of a piece.
    for position, tensor in enumerate(tensors):
        starts = range(0, tensor.nbytes, PIECE)
        checksums.append([0] * len(starts))
        jobs += [(position, first) for first in starts]

    def hash_piece(job: tuple[int, int]) -> None:
        position, first = job
        tensor = tensors[position]
        size = min(PIECE, tensor.nbytes - first)
        checksums[position][first // PIECE] = pieces.with_bytes(tensor, first, size, checksum)

    threads = windows.threads_for(sum(tensor.nbytes for tensor in tensors), len(jobs))
    accelerators = devices.accelerators_of(tensors)
    windows.in_parallel(hash_piece, jobs, devices.threads_for(accelerators, threads))
    return [tuple(of_tensor) for of_tensor in checksums]


def comparisons(
    is_same: Matcher, file: DataFile, offset: int, size: int, on_difference: Callable[[], None]
) -> Iterator[Task]:
    """Yield the tasks that compare a range of a file with a tensor, piece by piece."""

    def compare(data: memoryview, first: int) -> None:
        if not is_same(data, first):
            on_difference()

    for first in range(0, size, PIECE):
        last = min(first + PIECE, size)
        yield Task(file, offset + first, offset + last, compare, (first,))
