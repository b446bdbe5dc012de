"""Tell what kind of tensor something is, and which tensors share memory."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmweights.errors import CheckpointError
from mmweights.format import containers
from mmweights.format.records import ITEM_SIZES, Shape, TensorInfo
from mmweights.ranks import shards
from mmweights.tensors import private
from mmweights.transfer import views

# The dtypes that a checkpoint can hold and that this version of torch has, by name.
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name)
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

if sys.byteorder != "little":
    raise ImportError("mmweights needs a little-endian machine")


def dtype_of(name: str) -> torch.dtype:
    """Return the dtype that a manifest names, or raise if this version of torch lacks it."""
    if name not in DTYPES:
        raise CheckpointError(f"torch {torch.__version__} has no dtype {name}; upgrade torch")
    return DTYPES[name]


def saved_strides(info: TensorInfo) -> Shape:
    """Return the strides that a tensor was saved with, less any gaps. Shards join row by row."""
    if len(info.shards) == 1:
        return views.packed_strides(info.shape, info.shards[0].strides)
    return views.dense_strides(info.shape)


def is_strided(tensor: Tensor) -> bool:
    """Return whether a tensor's shape, strides and dtype say all about how its values lie."""
    return tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def is_plain(value: Any) -> bool:
    """Return whether a value is a strided tensor of no subclass."""
    return (
        type(value) is Tensor
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def is_copyable(target: Any) -> bool:
    """Return whether writing a tensor's memory does all that its copy_ would."""
    if not isinstance(target, Tensor) or not is_strided(target):
        return False
    return private.is_ordinary(type(target)) or shards.is_sharded(target)


def storage_of(tensor: Tensor) -> int:
    """Return a number that is equal for tensors that may share memory."""
    if torch.nn.parameter.is_lazy(tensor) or not is_copyable(tensor):
        return id(tensor)
    local, _ = shards.local_part(tensor)
    return local.untyped_storage().data_ptr() or id(tensor)


def tensors_in(value: Any, expand: Callable[[Any], Any] | None = None) -> list[Tensor]:
    """Return the tensors within a value, in order, through containers of any kind.

    `expand` may list what some other value holds, such as an object with a state_dict. A container
    that is referred to several times is searched once.
    """
    if isinstance(value, Tensor):
        return [value]
    if type(value) in containers.SCALARS:
        return []

    def parts_of(part: Any) -> Iterable[Any]:
        if isinstance(part, Tensor):
            return ()
        if expand and not containers.is_standard(part):
            return list(expand(part)) or containers.child_values(part)
        return containers.child_values(part)

    return [part for part in containers.walk(value, parts_of) if isinstance(part, Tensor)]


def identity(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tied tensors: the same elements in the same arrangement."""
    if type(tensor) is not Tensor and shards.is_sharded(tensor):
        return id(tensor)
    address = tensor.data_ptr()
    shape = tensor.shape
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
    for position, address in enumerate(addresses):
        by_storage[address].append(position)
    groups: list[list[int]] = []
    for address, positions in by_storage.items():
        if address and len(positions) > 1:
            ranges = [_range_of(tensors[position], position) for position in positions]
            groups += _overlapping([each for each in ranges if each is not None])
    return groups


class _Range(NamedTuple):
    """The bytes of its storage that a tensor reaches over. The fields are in sorting order."""

    device: str
    start: int
    has_gaps: bool
    end: int
    position: int  # Of the tensor, among those given.


def _range_of(tensor: Tensor, position: int) -> _Range | None:
    """Return None for a tensor that is empty, expanded, or not the values in its memory."""
    if not tensor.numel() or not views.is_literal(tensor) or 0 in tensor.stride():
        return None
    start, end = views.byte_range(tensor)
    has_gaps = not views.is_dense(tensor.shape, tensor.stride())
    return _Range(str(tensor.device), start, has_gaps, end, position)


def _overlapping(ranges: list[_Range]) -> list[list[int]]:
    """Group the positions of the ranges that overlap, within one storage."""
    groups: list[list[int]] = []
    group_device = None
    group_end = 0
    for device, start, has_gaps, end, position in sorted(ranges):
        joins_group = end <= group_end if has_gaps else start < group_end
        if device == group_device and joins_group:
            groups[-1].append(position)
            group_end = max(group_end, end)
        elif not has_gaps:
            groups.append([position])
            group_device = device
            group_end = end
    return [sorted(group) for group in groups if len(group) > 1]
