"""Notice a value that refers to the same parts so often that it cannot be written out.

A manifest stores a part again for each reference to it. So after forty rounds of `x = [x, x]`,
forty small lists stand for a million million. The measuring visits each part once.
"""

from collections.abc import Callable, Collection
from typing import Any

from mmweights.format.containers import SCALARS
from mmweights.format.records import MAX_NESTING

PartsOf = Callable[[Any], Collection[Any]]  # Returns what one value holds.

# Sizes are counted in scalars. The limit leaves room for 400 references to a list of 100,000.
_MAX_REPEATED_SIZE = 50_000_000
_CONTAINER_SIZE = 10  # A container takes about this many times the work of a scalar.
_WORTH_REMEMBERING = 32  # A smaller part is measured again, which saves memory in a long history.
_WORTH_MEASURING = 5000  # A walk that has met fewer values a second time is not measured.

REASON = (
    "it refers to the same parts too many times. A checkpoint stores a part again for each "
    "reference, so keep each shared part once, and refer to it by a key or an index."
)


def is_excessive(value: Any, parts_of: PartsOf) -> bool:
    """Return whether the parts that a value repeats would be too large to write out."""
    measurement = _Measurement(parts_of)
    measurement.size_of(value, depth=0)
    return measurement.repeated_size > _MAX_REPEATED_SIZE


class Repeats:
    """A count of what a walk meets again, which tells it when to ask `is_excessive`.

    Most values repeat next to nothing, and to measure them would double the time of the walk.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()  # An id that is used again costs only a needless measurement.
        self._count = 0

    def become_suspect(self, container: Any, length: int) -> bool:
        """Note a visit to a container. Return True once, when the repeats have become many."""
        if self._count >= _WORTH_MEASURING:
            return False
        if id(container) not in self._seen:
            self._seen.add(id(container))
            return False
        self._count += length
        return self._count >= _WORTH_MEASURING


class _Measurement:
    """The sizes of the parts of one value, and how much of the whole is repetition."""

    def __init__(self, parts_of: PartsOf) -> None:
        self._parts_of = parts_of
        self._sizes: dict[int, int] = {}  # By id.
        self._measured: list[Any] = []  # Holding the values keeps their ids from being used again.
        self.repeated_size = 0

    def size_of(self, value: Any, depth: int) -> int:
        """Return the size of a value with every reference written out."""
        if id(value) in self._sizes:
            self.repeated_size += self._sizes[id(value)]
            return self._sizes[id(value)]
        self._sizes[id(value)] = 0  # In case it contains itself, which is refused elsewhere.
        parts = self._parts_of(value) if depth < MAX_NESTING else ()
        size = _CONTAINER_SIZE + len(parts)
        if not SCALARS.issuperset(map(type, parts)):
            size += sum(
                self.size_of(part, depth + 1) for part in parts if type(part) not in SCALARS
            )
        if size < _WORTH_REMEMBERING:
            del self._sizes[id(value)]
        else:
            self._sizes[id(value)] = size
            self._measured.append(value)
        return size
