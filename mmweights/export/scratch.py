"""Cast or straighten tensors into a temporary file, so that the copies cost no memory."""

import mmap
import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmweights.errors import CheckpointError
from mmweights.format.records import ALIGNMENT
from mmweights.tensors import layout, overflow
from mmweights.transfer import views

_ELEMENTS = 1 << 20  # Copied at a time.
# Eight-bit floats mean nothing without their scales, and are left alone.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def copies(
    tensors: dict[str, Tensor], directory: Path, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """Contiguous copies that share nothing, mapped from a file with no name in `directory`."""
    offsets: dict[str, int] = {}
    with tempfile.TemporaryFile(dir=directory) as file:
        for name, tensor in tensors.items():
            file.write(bytes(-file.tell() % ALIGNMENT))
            offsets[name], count = file.tell(), tensor.numel()
            for first in range(0, count, _ELEMENTS):
                for part in views.flat_range(tensor.detach(), first, min(first + _ELEMENTS, count)):
                    if dtype:
                        _refuse_overflow(name, part, dtype)
                    new = torch.empty(part.shape, dtype=dtype or part.dtype).copy_(part)
                    # Written, not stored into a mapping, where a full disk would be SIGBUS.
                    file.write(new.view(-1).view(torch.uint8).numpy().data)
        file.flush()
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if file.tell() else None

    def mapped(tensor: Tensor, offset: int) -> Tensor:
        kind = dtype or tensor.dtype
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=kind)
        flat = torch.frombuffer(data, dtype=kind, count=tensor.numel(), offset=offset)
        return flat.view(tensor.shape)

    return {name: mapped(tensor, offsets[name]) for name, tensor in tensors.items()}


def _refuse_overflow(name: str, values: Tensor, dtype: torch.dtype) -> None:
    if (value := overflow.first_misfit(values, dtype)) is not None:
        raise CheckpointError(
            f"cannot cast {name} to {dtype}, which cannot hold its value {value:g}. "
            "Choose a dtype with a wider range, such as bfloat16."
        )


def first_names(tensors: dict[str, Tensor]) -> dict[str, str]:
    """For each name, the first name of its tie."""
    first: dict[Hashable, str] = {}
    return {name: first.setdefault(layout.identity(t), name) for name, t in tensors.items()}


def cast(weights: dict[str, Any], dtype: torch.dtype, directory: Path) -> dict[str, Any]:
    floats = {
        name: value
        for name, value in weights.items()
        if isinstance(value, Tensor) and value.dtype in _FLOATS and value.dtype != dtype
    }
    others = {n: t.to(dtype) for n, t in floats.items() if t.is_meta or not layout.is_strided(t)}
    for name in others:
        if not floats[name].is_meta:  # So it is sparse.
            _refuse_overflow(name, floats[name].to_sparse().coalesce().values(), dtype)
    first = first_names({name: t for name, t in floats.items() if name not in others})
    made = copies({name: floats[name] for name in first.values()}, directory, dtype)
    return {**weights, **others, **{name: made[source] for name, source in first.items()}}
