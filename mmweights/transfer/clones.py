"""Copies on the host of the small tensors that an overlapped save cannot leave for later."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mmweights.transfer import devices, pieces

LIMIT = 32 << 20  # In bytes, for all the clones of one save.


def are_possible(tensors: Mapping[int, Tensor]) -> bool:
    """Return whether these tensors are small enough to clone, and need no wait to be cloned."""
    if not all(tensor.is_cpu or tensor.is_cuda for tensor in tensors.values()):
        return False
    return sum(tensor.nbytes for tensor in tensors.values()) <= LIMIT


@torch.inference_mode()
def take(tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Return a copy on the host of each tensor's row-major bytes, under the same key.

    The tensors of a GPU come in one copy, which is only queued on its current stream.
    """
    clones: dict[int, Tensor] = {}
    for device, group in devices.by_device(tensors).items():
        sizes = [tensor.nbytes for tensor in group.values()]
        joined = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        pieces.join(joined, [(tensor, 0, tensor.nbytes) for tensor in group.values()])
        on_host = joined if joined.is_cpu else devices.download_later(joined)
        clones.update(zip(group, on_host.split(sizes)))
    return clones
