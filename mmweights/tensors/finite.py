"""Find NaN and infinity among a model's parameters, in the bytes that a save writes.

So every value is seen, after the work that was queued for it, and on the thread that hashes it.
Infinity counts only in a parameter that is trained: a frozen mask may hold it on purpose.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mmweights.tensors.plan import Block, Parameter


class _Bits(NamedTuple):
    """How a float's bits, less its sign, tell that it is not finite."""

    size: int
    least_not_finite: int
    least_nan: int


_FLOATS = {
    "float8_e4m3fn": _Bits(1, 0x7F, 0x7F),
    "float8_e5m2": _Bits(1, 0x7C, 0x7D),
    "float16": _Bits(2, 0x7C00, 0x7C01),
    "bfloat16": _Bits(2, 0x7F80, 0x7F81),
    "float32": _Bits(4, 0x7F80_0000, 0x7F80_0001),
    "float64": _Bits(8, 0x7FF0 << 48, (0x7FF0 << 48) + 1),
}
_FLOATS |= {f"complex{2 * bits}": _FLOATS[f"float{bits}"] for bits in (16, 32, 64)}
# These have no infinity, and one byte that is NaN.
_NAN_BYTES = {"float8_e4m3fnuz": 0x80, "float8_e5m2fnuz": 0x80, "float8_e8m0fnu": 0xFF}


class FileCheck:
    """Looks at the windows of one file, in any order and on any thread."""

    def __init__(self, placed: Iterable[tuple[Block, int]]) -> None:
        """`placed` has each block of the file with its offset, in their order."""
        self.is_finite = True
        self.has_nan = False  # In a parameter that is trained.
        self._ranges = _ranges(placed)
        self._reach = list(accumulate((found.stop for found in self._ranges), max))

    def see(self, data: memoryview, offset: int) -> None:
        end = offset + len(data)
        first, last = bisect_right(self._reach, offset), bisect_left(self._ranges, (end,))
        for found in self._ranges[first:last]:
            start, stop = max(found.start, offset), min(found.stop, end)
            if start >= stop:
                continue
            part = data[start - offset : stop - offset]
            if _holds_nan(part, found.dtype, or_infinity=found.is_trained):
                self.is_finite = False
                if found.is_trained and _holds_nan(part, found.dtype, or_infinity=False):
                    self.has_nan = True


def _ranges(placed: Iterable[tuple[Block, int]]) -> list[Parameter]:
    """Return the parameters' ranges in the file. Like ones with only padding between are joined."""
    ranges: list[Parameter] = []
    ends_in_parameter = False
    for block, offset in placed:
        for own in sorted(block.parameters):
            start = offset + own.start
            if ends_in_parameter and own.start == 0 and _are_alike(ranges[-1], own):
                start = ranges.pop().start
            ranges.append(Parameter(start, offset + own.stop, own.dtype, own.is_trained))
            ends_in_parameter = False
        ends_in_parameter = bool(block.parameters) and ranges[-1].stop == offset + block.size
    return ranges


def _are_alike(first: Parameter, second: Parameter) -> bool:
    return first.dtype == second.dtype and first.is_trained == second.is_trained


def _holds_nan(data: memoryview, dtype: str, or_infinity: bool) -> bool:
    if dtype in _NAN_BYTES:
        return bool((np.frombuffer(data, np.uint8) == _NAN_BYTES[dtype]).any())
    if dtype not in _FLOATS:
        return False
    size, least_not_finite, least_nan = _FLOATS[dtype]
    least = least_not_finite if or_infinity else least_nan
    # As signed integers, the largest is a positive float. As unsigned ones, it is a negative float.
    positive = int(np.frombuffer(data, f"i{size}").max())
    negative = int(np.frombuffer(data, f"u{size}").max()) - (1 << (8 * size - 1))
    return max(positive, negative) >= least
