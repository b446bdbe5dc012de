"""Find values that a cast to another dtype would turn into infinity, or wrap around."""

from functools import cache

import torch
from torch import Tensor


@cache
def _limits(dtype: torch.dtype) -> tuple[float, float] | None:
    try:
        info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        return info.min, info.max
    except (TypeError, RuntimeError):  # Booleans, complex numbers, and packed bits.
        return None


def is_possible(source: torch.dtype, target: torch.dtype) -> bool:
    """Return whether the target's range is narrower. That of bfloat16 is as good as float32's."""
    wide, narrow = _limits(source), _limits(target)
    if not (wide and narrow):
        return False
    return wide[0] < 1.01 * narrow[0] or wide[1] > 1.01 * narrow[1]


def first_misfit(values: Tensor, target: torch.dtype) -> float | None:
    """Return a finite value that the target cannot hold, if there is one.

    The very ends of a float's range do not count, as masks use them to stand for infinity.
    """
    source, narrow = _limits(values.dtype), _limits(target)
    if not (source and narrow and values.numel() and is_possible(values.dtype, target)):
        return None
    wide = values if values.dtype is torch.float32 else values.double()
    low, high = wide.aminmax()
    if narrow[0] <= float(low) and float(high) <= narrow[1]:
        return None
    is_outside = (wide < narrow[0]) | (wide > narrow[1])
    if values.dtype.is_floating_point:
        is_outside &= wide.abs() < source[1]
    return float(wide[is_outside][0]) if is_outside.any() else None
