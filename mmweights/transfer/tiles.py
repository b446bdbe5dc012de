"""A hash that a GPU takes with a few kernels for many tensors, and that the host can take too.

A tensor's bytes are cut into tiles of 129 x 131 words of 64 bits, and the last is filled with
zeros. Each run of 129 words is added up, and so is each set of words that are 131 apart. No two
words share both sums, so a change to fewer than four words always shows: a flipped bit does, and
so do two values that changed places. The two lengths are odd, so that changes of sign do not
cancel. They have no common factor, so that runs and sets are no matrix's rows and columns.

The sums' 32-bit halves are then multiplied by fixed random numbers and added up, which gives one
word for the tile. That step loses a change about once in 2**33 at worst.
"""

import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmweights.transfer import devices, pieces, views
from mmweights.transfer.pieces import ByteRange

_SHORT, _LONG = 129, 131
TILE = 8 * _SHORT * _LONG  # In bytes.
_BATCH = 372 * TILE  # Just under 48 MiB, which is what a GPU lends while it hashes.
_WEIGHTS = np.frombuffer(random.Random(0).randbytes(8 * 4 * _LONG), np.int64).reshape(2, -1)


def count(size: int) -> int:
    """Return how many tiles hold this many bytes."""
    return -(-size // TILE)


def hash_on_host(data: memoryview) -> NDArray[np.int64]:
    """Return a word for each tile of some bytes."""
    if len(data) % TILE:
        data = memoryview(bytes(data).ljust(count(len(data)) * TILE, b"\0"))
    words = np.frombuffer(data, np.int64)
    runs = words.reshape(-1, _LONG, _SHORT).sum(2)
    sets = words.reshape(-1, _SHORT, _LONG).sum(1)
    hashes: NDArray[np.int64] = (
        runs.view(np.int32) @ _WEIGHTS[0] + sets.view(np.int32) @ _WEIGHTS[1]
    )
    return hashes


@torch.inference_mode()
def hash_on_gpu(tensors: Sequence[Tensor]) -> NDArray[np.int64]:
    """Queue the hashing of one GPU's tensors on its current stream.

    The result has a word for each tile of each tensor, once the stream has come this far.
    """
    gpu = tensors[0].device
    total = sum(count(tensor.nbytes) for tensor in tensors)
    hashes = torch.empty(total, dtype=torch.int64, device=gpu)
    room = torch.empty(min(total * TILE, _BATCH), dtype=torch.uint8, device=gpu)
    zeros = torch.zeros(TILE, dtype=torch.uint8, device=gpu)
    weights = devices.pinned_empty(gpu, _WEIGHTS.size, torch.int64).view(2, 1, -1)
    weights.numpy()[:, 0] = _WEIGHTS
    weights = weights.to(gpu, non_blocking=True)
    for number, batch in enumerate(_batches(tensors, zeros)):
        first = number * _BATCH // TILE
        out = hashes[first : first + _BATCH // TILE]
        _hash_batch(_joined(batch, room[: len(out) * TILE]), weights, room, out)
    return devices.download_later(hashes).numpy()


def _batches(tensors: Sequence[Tensor], zeros: Tensor) -> Iterator[list[ByteRange]]:
    """Cut tensors, each filled up to whole tiles, into batches. All but the last are full."""
    batch: list[ByteRange] = []
    space = _BATCH
    for tensor in tensors:
        first, size = 0, tensor.nbytes
        while first < size:
            last = min(size, first + space)
            batch.append((tensor, first, last))
            if padding := -last % TILE:
                batch.append((zeros, 0, padding))
            space -= last - first + padding
            first = last
            if not space:
                yield batch
                batch, space = [], _BATCH
    if batch:
        yield batch


def _joined(batch: list[ByteRange], room: Tensor) -> Tensor:
    """Return a batch's bytes: where they lie if they are one aligned range, or else in `room`."""
    tensor, first, last = batch[0]
    start = views.byte_range(tensor)[0]
    if len(batch) == 1 and views.is_flat(tensor) and start % 8 == 0:
        return views.storage_bytes(tensor, start + first, start + last)
    pieces.join(room, batch)
    return room


def _hash_batch(raw: Tensor, weights: Tensor, room: Tensor, out: Tensor) -> None:
    words = raw.view(torch.int64)
    sums = torch.empty(2, len(out), _LONG, dtype=torch.int64, device=raw.device)
    torch.sum(words.view(-1, _LONG, _SHORT), 2, out=sums[0])
    torch.sum(words.view(-1, _SHORT, _LONG), 1, out=sums[1])
    halves = sums.view(torch.int32)
    products = room.view(torch.int64)[: halves.numel()].view(halves.shape)  # It is free again.
    torch.mul(halves, weights, out=products)
    torch.sum(products, (0, 2), out=out)
