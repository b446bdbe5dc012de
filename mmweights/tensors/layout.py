"""What kind of tensor this is, and which tensors share memory."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmweights.errors import CheckpointError
from mmweights.format import containers
from mmweights.format.records import ITEM_SIZES, Shape, TensorInfo
from mmweights.ranks import shards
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


def saved_strides(info: TensorInfo) -> Shape:
    """Return the strides that a tensor was saved with, less any gaps. Shards join row by row."""
    if len(info.shards) == 1:
        return views.packed_strides(info.shape, info.shards[0].strides)
    return views.dense_strides(info.shape)


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def is_plain(value: Any) -> bool:
    """Return whether a value is a strided tensor of no subclass."""
    return (
        type(value) is Tensor
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def is_copyable(target: Any) -> bool:
    """Whether writing a tensor's memory does all that its copy_ would."""
    if not isinstance(target, Tensor) or not is_strided(target):
        return False
    return private.is_ordinary(type(target)) or shards.is_sharded(target)


def storage_of(tensor: Tensor) -> int:
    """Equal for tensors that may share memory."""
    if torch.nn.parameter.is_lazy(tensor) or not is_copyable(tensor):
        return id(tensor)
    return shards.local_part(tensor)[0].untyped_storage().data_ptr() or id(tensor)


def tensors_in(value: Any, expand: Callable[[Any], Any] | None = None) -> list[Tensor]:
    """Return the tensors within a value, in order, through containers of any kind.

    `expand` may list what some other value holds, such as an object with a state_dict. A container
    that is referred to several times is searched once.
    """
    if isinstance(value, Tensor):
        return [value]

    def parts_of(part: Any) -> Iterable[Any]:
        if isinstance(part, Tensor):
            return ()
        if expand and not containers.is_standard(part):
            return list(expand(part)) or containers.children(part).values()
        return containers.children(part).values()

    return [part for part in containers.walk(value, parts_of) if isinstance(part, Tensor)]


def identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are tied: the same elements in the same arrangement."""
    if type(tensor) is not Tensor and shards.is_sharded(tensor):
        return id(tensor)
    address, shape = tensor.data_ptr(), tensor.shape
    if not address or 0 in shape or tensor.is_conj() or tensor.is_neg():
        return id(tensor)
    return address, tensor.device, tensor.dtype, shape, tensor.stride()


def overlaps(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Group the positions of tensors that share elements; those that share none are left out.

    Dense tensors overlap when their ranges do. A view with gaps joins a group only when it lies
    inside it, as its range says nothing about its elements.
    """
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    if len(set(addresses)) == len(addresses):
        return []
    by_storage = defaultdict(list)
    for index, address in enumerate(addresses):
        by_storage[address].append(index)
    groups: list[list[int]] = []
    for address, indices in by_storage.items():
        if len(indices) == 1 or not address:
            continue
        ranges = []
        for index in indices:
            tensor = tensors[index]
            if tensor.numel() and views.is_literal(tensor) and 0 not in tensor.stride():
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
