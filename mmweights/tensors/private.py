"""What is used of a tensor that torch does not make public. Each use has a test."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn


def is_ordinary(kind: type) -> bool:
    """Return whether a tensor class leaves all operations to torch, as Parameter does."""
    if kind is Tensor or kind is nn.Parameter:
        return True
    if not issubclass(kind, nn.Parameter):
        return False
    hooks = ("__torch_function__", "__torch_dispatch__")
    return all(getattr(kind, hook) == getattr(nn.Parameter, hook) for hook in hooks)


def holds_its_values(kind: type[Tensor]) -> bool:
    """Return whether a tensor class leaves the kernels to torch, so its memory is its values."""
    return bool(kind.__torch_dispatch__ == Tensor.__torch_dispatch__)


def version(tensor: Tensor) -> int | None:
    """Return the count of writes to a tensor and its views. Inference mode keeps no count."""
    return None if tensor.is_inference() else tensor._version


def swap(live: Tensor, other: Tensor) -> None:
    """Exchange the contents of two tensors, even between the meta device and a real one."""
    # swap_tensors refuses a tensor with a weak reference, and each weight of an RNN has one.
    is_unshared = live._use_count() == other._use_count() == 1  # type: ignore[attr-defined]
    if is_unshared and weakref.getweakrefs(live):
        torch._C._swap_tensor_impl(live, other)
    else:
        other.__class__ = type(live)
        vars(other).update(vars(live))
        torch.utils.swap_tensors(live, other)


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sparse tensor's indices and values. The public methods need a coalesced one."""
    return tensor._indices(), tensor._values()


def quantized(values: Tensor, scale: Any, zero: Any, axis: int | None) -> Tensor:
    """Return a quantized tensor with these integers: per channel if there is an axis."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero)
    return torch._make_per_channel_quantized_tensor(values, scale, zero, axis)


def empty_wrapper(kind: Any, shape: Any, strides: Any, offset: int, dtype: torch.dtype) -> Any:
    """Return an instance of a tensor subclass, with no memory and as yet no attributes."""
    return Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, dtype=dtype, device=torch.device("cpu")
    )
