"""Copies on the host of the small tensors that an overlapped save cannot leave for later."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mmweights.transfer import devices, pieces

LIMIT = 32 << 20  # In bytes, for all the clones of one save.


def are_possible(tensors: Mapping[int, Tensor]) -> bool:
    """Return whether these tensors are small enough to clone, and need no wait to be cloned."""
    reachable = all(tensor.is_cpu or tensor.is_cuda for tensor in tensors.values())
    return reachable and sum(tensor.nbytes for tensor in tensors.values()) <= LIMIT


@torch.inference_mode()
def take(tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Return the row-major bytes of each tensor.

    A GPU's come in one copy, which is only queued on its current stream.
    """
    clones: dict[int, Tensor] = {}
    for device, own in devices.by_device(tensors).items():
        sizes = [tensor.nbytes for tensor in own.values()]
        joined = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        pieces.join(joined, [(tensor, 0, tensor.nbytes) for tensor in own.values()])
        on_host = joined if joined.is_cpu else devices.download_later(joined)
        clones.update(zip(own, on_host.split(sizes)))
    return clones
