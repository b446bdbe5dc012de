"""What kind of tensor this is, and which tensors share memory."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmweights.errors import CheckpointError
from mmweights.format.records import ITEM_SIZES, Shape
from mmweights.tensors import private
from mmweights.transfer import views

DTYPES: dict[str, torch.dtype] = {n: getattr(torch, n) for n in ITEM_SIZES if hasattr(torch, n)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

if sys.byteorder != "little":
    raise ImportError("mmweights needs a little-endian machine")


def dtype_of(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise CheckpointError(f"torch {torch.__version__} has no dtype {name}; upgrade torch")
    return DTYPES[name]


def is_sharded(tensor: Any) -> bool:
    # Whoever has a DTensor has imported its module, which is slow to import for the rest.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> tuple[Tensor, Shape]:
    """The part of a tensor that this rank holds, and where in the whole it starts."""
    if type(tensor) is not Tensor and is_sharded(tensor):
        with torch.no_grad():
            return tensor.to_local(), private.shard_start(tensor)
    return tensor, (0,) * tensor.ndim


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are tied: the same elements in the same arrangement."""
    if type(tensor) is not Tensor and is_sharded(tensor):
        return id(tensor)
    if not (address := tensor.data_ptr()) or not tensor.numel() or not views.is_literal(tensor):
        return id(tensor)
    return address, tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def overlaps(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Group the positions of tensors that share elements; those that share none are left out.

    Dense tensors overlap when their ranges do. A view with gaps joins a group only when it lies
    inside it, as its range says nothing about its elements.
    """
    by_storage = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_storage[tensor.untyped_storage().data_ptr()].append(index)
    groups: list[list[int]] = []
    for address, indices in by_storage.items():
        if len(indices) == 1 or not address:
            continue
        ranges = []
        for index in indices:
            if (
                (tensor := tensors[index]).numel()
                and views.is_literal(tensor)
                and 0 not in tensor.stride()
            ):
                first, last = views.byte_range(tensor)
                gaps = not views.is_dense(tensor.shape, tensor.stride())
                ranges.append((str(tensor.device), first, gaps, last, index))
        end, device = 0, None
        for where, first, gaps, last, index in sorted(ranges):
            if where == device and (last <= end if gaps else first < end):
                groups[-1].append(index)
                end = max(end, last)
            elif not gaps:
                groups.append([index])
                end, device = last, where
    return [sorted(group) for group in groups if len(group) > 1]
