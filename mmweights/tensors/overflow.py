"""Find values that a cast to another dtype would turn into infinity, or wrap around."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_TOLERANCE = 1.01  # With this, the range of bfloat16 is as good as that of float32.


class _Range(NamedTuple):
    """The least and the greatest finite value of a dtype."""

    low: float
    high: float


@cache
def _range_of(dtype: torch.dtype) -> _Range | None:
    """Return the range of a dtype, if torch knows it."""
    try:
        info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        return _Range(info.min, info.max)
    except (TypeError, RuntimeError):  # Booleans, complex numbers, and packed bits.
        return None


def is_possible(source: torch.dtype, target: torch.dtype) -> bool:
    """Return whether the target's range is narrower than the source's."""
    source_range = _range_of(source)
    target_range = _range_of(target)
    if source_range is None or target_range is None:
        return False
    reaches_lower = source_range.low < _TOLERANCE * target_range.low
    reaches_higher = source_range.high > _TOLERANCE * target_range.high
    return reaches_lower or reaches_higher


def first_misfit(values: Tensor, target: torch.dtype) -> float | None:
    """Return a finite value that the target cannot hold, if there is one.

    The very ends of a float's range do not count, as masks use them to stand for infinity.
    """
    source_range = _range_of(values.dtype)
    target_range = _range_of(target)
    if source_range is None or target_range is None:
        return None
    if not values.numel() or not is_possible(values.dtype, target):
        return None
    floats = values if values.dtype is torch.float32 else values.double()
    least, greatest = floats.aminmax()
    if target_range.low <= float(least) and float(greatest) <= target_range.high:
        return None
    is_outside = (floats < target_range.low) | (floats > target_range.high)
    if values.dtype.is_floating_point:
        is_outside &= floats.abs() < source_range.high
    return float(floats[is_outside][0]) if is_outside.any() else None
