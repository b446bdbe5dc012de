"""Let ranks agree, step by step, on what any one of them has noticed."""

import time
from collections.abc import Callable

from mmweights.ranks.channel import Channel

_SLOW = 1.0  # Seconds a step. Then one more step costs more than waiting for the others does.


class Votes:
    """An answer is read a step later, by when it costs no wait."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel.beside("votes")
        self._open: Callable[[], list[bool]] | None = None
        self._last, self._is_slow = time.monotonic(), True

    def cast(self, flags: list[bool], now: bool = False) -> list[bool]:
        before = self._open() if self._open else [False] * len(flags) + [self._is_slow]
        self._open = self._channel.any_of([*flags, time.monotonic() - self._last > _SLOW])
        if now or before[-1]:
            answer, self._open = self._open(), None
            before = [a or b for a, b in zip(before[:-1], answer)] + answer[-1:]
        self._last, self._is_slow = time.monotonic(), before[-1]
        return before[:-1]

    def forget(self) -> None:
        """Drop the vote that is open, as all ranks have just acted."""
        if self._open:
            self._open()
        self._open = None
