"""Find NaN and infinity among a model's parameters, in the bytes that a save writes.

Looking at those bytes means that every value is seen, after the work that was queued for it, and
on the thread that hashes it.

Infinity counts only in a parameter that is trained: a frozen mask may hold it on purpose.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from mmweights.tensors.plan import Block, Parameter


class _Limits(NamedTuple):
    """Where a kind of float stops being finite, when it is read as an integer with no sign."""

    item_size: int
    least_not_finite: int
    least_nan: int


_FLOATS = {
    "float8_e4m3fn": _Limits(1, 0x7F, 0x7F),
    "float8_e5m2": _Limits(1, 0x7C, 0x7D),
    "float16": _Limits(2, 0x7C00, 0x7C01),
    "bfloat16": _Limits(2, 0x7F80, 0x7F81),
    "float32": _Limits(4, 0x7F80_0000, 0x7F80_0001),
    "float64": _Limits(8, 0x7FF0 << 48, (0x7FF0 << 48) + 1),
}
# A complex number is two floats.
_FLOATS |= {f"complex{2 * bits}": _FLOATS[f"float{bits}"] for bits in (16, 32, 64)}
# These have no infinity, and one byte that is NaN.
_NAN_BYTES = {"float8_e4m3fnuz": 0x80, "float8_e5m2fnuz": 0x80, "float8_e8m0fnu": 0xFF}


class FileCheck:
    """The search through one file. It takes the file's windows in any order and on any thread."""

    def __init__(self, placed: Iterable[tuple[Block, int]]) -> None:
        """`placed` has each block of the file with its offset, in their order."""
        self.is_finite = True
        self.has_nan = False  # In a parameter that is trained.
        self._parameters = _parameters_in_file(placed)
        # Parameters may overlap, so their own stops are not in order.
        self._furthest_stops = list(accumulate((each.stop for each in self._parameters), max))

    def see(self, data: memoryview, offset: int) -> None:
        """Look at the parameters in the bytes that the file has at an offset."""
        end = offset + len(data)
        first = bisect_right(self._furthest_stops, offset)
        last = bisect_left(self._parameters, end, key=attrgetter("start"))
        for parameter in self._parameters[first:last]:
            start = max(parameter.start, offset)
            stop = min(parameter.stop, end)
            if start >= stop:
                continue
            values = data[start - offset : stop - offset]
            if _holds_nan(values, parameter.dtype, or_infinity=parameter.is_trained):
                self.is_finite = False
                if parameter.is_trained and _holds_nan(values, parameter.dtype, or_infinity=False):
                    self.has_nan = True


def _parameters_in_file(placed: Iterable[tuple[Block, int]]) -> list[Parameter]:
    """Return the parameters of some blocks in order, with their ranges as offsets in the file.

    Neighbours that are alike and have only padding between them are joined, so that many small
    tensors take one look. The padding is zeros, which are finite.
    """
    in_file: list[Parameter] = []
    follows_parameter = False  # Whether the last of `in_file` reaches the end of the block before.
    for block, offset in placed:
        for parameter in sorted(block.parameters):
            start = offset + parameter.start
            stop = offset + parameter.stop
            if follows_parameter and parameter.start == 0 and _are_alike(in_file[-1], parameter):
                start = in_file.pop().start
            in_file.append(Parameter(start, stop, parameter.dtype, parameter.is_trained))
            follows_parameter = False
        follows_parameter = bool(block.parameters) and in_file[-1].stop == offset + block.size
    return in_file


def _are_alike(first: Parameter, second: Parameter) -> bool:
    return first.dtype == second.dtype and first.is_trained == second.is_trained


def _holds_nan(data: memoryview, dtype: str, or_infinity: bool) -> bool:
    """Return whether some floats include NaN. NumPy lacks most kinds, so it reads integers."""
    if dtype in _NAN_BYTES:
        return bool((np.frombuffer(data, np.uint8) == _NAN_BYTES[dtype]).any())
    if dtype not in _FLOATS:
        return False
    limits = _FLOATS[dtype]
    sign_bit = 1 << (8 * limits.item_size - 1)
    # As signed integers, the largest is a positive float. As unsigned ones, it is a negative float.
    largest_positive = int(np.frombuffer(data, f"i{limits.item_size}").max())
    largest_negative = int(np.frombuffer(data, f"u{limits.item_size}").max()) - sign_bit
    threshold = limits.least_not_finite if or_infinity else limits.least_nan
    return max(largest_positive, largest_negative) >= threshold
