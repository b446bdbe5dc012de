"""Cast a model's floats to another dtype, a few MiB at a time, so that it costs no memory."""

import mmap
import tempfile
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmweights.errors import CheckpointError
from mmweights.format.records import ALIGNMENT, pieces
from mmweights.tensors import layout, overflow
from mmweights.transfer import views
from mmweights.transfer.pieces import for_each_window

_ELEMENTS_AT_A_TIME = 1 << 20
# Eight-bit floats mean nothing without their scales, and are left alone.
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def dtype_after(tensor: Tensor, wanted: torch.dtype | None) -> torch.dtype:
    """Return the dtype that a tensor has once its model is cast to `wanted`, if it is cast."""
    return wanted if wanted and tensor.dtype in FLOATS else tensor.dtype


def first_names(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Return, for each name, the first name that the same tensor has. They differ in a tie."""
    by_identity: dict[Hashable, str] = {}
    return {
        name: by_identity.setdefault(layout.identity(tensor), name)
        for name, tensor in tensors.items()
    }


def write_values(
    name: str, tensor: Tensor, dtype: torch.dtype, write: Callable[[memoryview], object]
) -> None:
    """Write a dense tensor's values as `dtype`, in row-major order. Raise if one overflows."""
    if dtype == tensor.dtype:
        for_each_window(tensor, write)
        return
    for first, last in pieces(0, tensor.numel(), _ELEMENTS_AT_A_TIME):
        for part in views.flat_range(tensor.detach(), first, last):
            _refuse_overflow(name, part, dtype)
            cast = torch.empty(part.shape, dtype=dtype, device="cpu").copy_(part)
            for_each_window(cast, write)


def cast_weights(weights: dict[str, Any], dtype: torch.dtype, directory: Path) -> dict[str, Any]:
    """Return the weights after a cast, for a writer that needs whole tensors. Ties stay ties.

    The new values are mapped from a file with no name in `directory`.
    """
    result = dict(weights)
    dense = {}
    for name, value in weights.items():
        if not isinstance(value, Tensor) or dtype_after(value, dtype) == value.dtype:
            continue
        if value.is_meta:
            result[name] = value.to(dtype)
        elif layout.is_strided(value):
            dense[name] = value
        else:
            _refuse_overflow(name, value.to_sparse().coalesce().values(), dtype)
            result[name] = value.to(dtype)
    first_name = first_names(dense)
    copies = _cast_into_file({name: dense[name] for name in first_name.values()}, dtype, directory)
    for name in dense:
        result[name] = copies[first_name[name]]
    return result


def _cast_into_file(
    tensors: dict[str, Tensor], dtype: torch.dtype, directory: Path
) -> dict[str, Tensor]:
    """Return contiguous copies in a dtype, mapped from a temporary file."""
    offsets = {}
    with tempfile.TemporaryFile(dir=directory) as file:
        for name, tensor in tensors.items():
            padding = -file.tell() % ALIGNMENT
            file.write(bytes(padding))
            offsets[name] = file.tell()
            # Written, not stored into a mapping, where a full disk would be SIGBUS.
            write_values(name, tensor, dtype, file.write)
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if file.tell() else None
    copies = {}
    for name, tensor in tensors.items():
        if count := tensor.numel():
            flat = torch.frombuffer(mapping, dtype=dtype, count=count, offset=offsets[name])
            copies[name] = flat.view(tensor.shape)
        else:
            copies[name] = torch.empty(tensor.shape, dtype=dtype)
    return copies


def _refuse_overflow(name: str, values: Tensor, dtype: torch.dtype) -> None:
    misfit = overflow.first_misfit(values, dtype)
    if misfit is not None:
        raise CheckpointError(
            f"cannot cast {name} to {dtype}, which cannot hold its value {misfit:g}. "
            "Choose a dtype with a wider range, such as bfloat16."
        )
