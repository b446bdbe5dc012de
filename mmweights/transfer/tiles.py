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

_SHORT = 129  # The words in each run, and in each set.
_LONG = 131  # The runs in a tile, and the sets.
_WORD = 8  # In bytes.
TILE = _WORD * _SHORT * _LONG  # In bytes.
_BATCH = 372 * TILE  # Just under 48 MiB, which is the GPU memory that hashing takes.
# A number for each half of each sum: one row for the runs, and one for the sets.
_WEIGHTS = np.frombuffer(random.Random(0).randbytes(_WORD * 4 * _LONG), np.int64).reshape(2, -1)


def count(size: int) -> int:
    """Return how many tiles hold this many bytes."""
    return (size + TILE - 1) // TILE


def hash_on_host(data: memoryview) -> NDArray[np.int64]:
    """Return a word for each tile of some bytes."""
    if len(data) % TILE:
        padded = bytes(data).ljust(count(len(data)) * TILE, b"\0")
        data = memoryview(padded)
    words = np.frombuffer(data, np.int64)
    run_sums = words.reshape(-1, _LONG, _SHORT).sum(2)
    set_sums = words.reshape(-1, _SHORT, _LONG).sum(1)
    hashes: NDArray[np.int64] = run_sums.view(np.int32) @ _WEIGHTS[0]
    hashes += set_sums.view(np.int32) @ _WEIGHTS[1]
    return hashes


@torch.inference_mode()
def hash_on_gpu(tensors: Sequence[Tensor]) -> NDArray[np.int64]:
    """Queue the hashing of one GPU's tensors on its current stream.

    The result has a word for each tile of each tensor, once the stream has come this far.
    """
    gpu = tensors[0].device
    tile_count = sum(count(tensor.nbytes) for tensor in tensors)
    hashes = torch.empty(tile_count, dtype=torch.int64, device=gpu)
    scratch = torch.empty(min(tile_count * TILE, _BATCH), dtype=torch.uint8, device=gpu)
    zeros = torch.zeros(TILE, dtype=torch.uint8, device=gpu)
    weights = _upload_weights(gpu)
    tiles_per_batch = _BATCH // TILE
    for number, batch in enumerate(_batches(tensors, zeros)):
        first = number * tiles_per_batch
        out = hashes[first : first + tiles_per_batch]
        data = _joined(batch, scratch[: len(out) * TILE])
        _hash_batch(data, weights, scratch, out)
    return devices.download_later(hashes).numpy()


def _upload_weights(gpu: torch.device) -> Tensor:
    """Queue a copy of the weights to a GPU, from pinned memory so that the host need not wait."""
    pinned = devices.pinned_empty(gpu, _WEIGHTS.size, torch.int64).view(2, 1, -1)
    pinned.numpy()[:, 0] = _WEIGHTS
    return pinned.to(gpu, non_blocking=True)


def _batches(tensors: Sequence[Tensor], zeros: Tensor) -> Iterator[list[ByteRange]]:
    """Cut tensors, each padded to whole tiles, into batches. All but the last are full."""
    batch: list[ByteRange] = []
    space_left = _BATCH
    for tensor in tensors:
        size = tensor.nbytes
        first = 0
        while first < size:
            last = min(size, first + space_left)
            batch.append((tensor, first, last))
            if padding := -last % TILE:
                batch.append((zeros, 0, padding))
            space_left -= last - first + padding
            first = last
            if not space_left:
                yield batch
                batch = []
                space_left = _BATCH
    if batch:
        yield batch


def _joined(batch: list[ByteRange], scratch: Tensor) -> Tensor:
    """Return a batch's bytes: where they lie if they are one aligned range, else in `scratch`."""
    tensor, first, last = batch[0]
    start, _ = views.byte_range(tensor)
    if len(batch) == 1 and views.is_flat(tensor) and start % _WORD == 0:
        return views.storage_bytes(tensor, start + first, start + last)
    pieces.join(scratch, batch)
    return scratch


def _hash_batch(data: Tensor, weights: Tensor, scratch: Tensor, out: Tensor) -> None:
    """Put into `out` what `hash_on_host` would return for some bytes on a GPU."""
    words = data.view(torch.int64)
    sums = torch.empty(2, len(out), _LONG, dtype=torch.int64, device=data.device)
    torch.sum(words.view(-1, _LONG, _SHORT), 2, out=sums[0])
    torch.sum(words.view(-1, _SHORT, _LONG), 1, out=sums[1])
    halves = sums.view(torch.int32)
    # The data may lie in the scratch memory, but it has been summed by now.
    products = scratch.view(torch.int64)[: halves.numel()].view(halves.shape)
    torch.mul(halves, weights, out=products)
    torch.sum(products, (0, 2), out=out)
