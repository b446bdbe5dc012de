"""Let ranks agree, step by step, on what any one of them has noticed."""

import time
from collections.abc import Callable
from typing import NamedTuple

from mmweights.errors import warn
from mmweights.ranks.channel import Channel

_SLOW = 1.0  # Seconds a step. Then one more step costs more than waiting for the others does.


class _Ballot(NamedTuple):
    """What one rank says. In the result, each field is true if it was so on any rank."""

    flags: list[bool]
    is_slow: bool
    has_metric: bool = False
    lacks_metric: bool = True
    is_better: bool = False


class Votes:
    """A result is read a step later, by when it costs no wait.

    A metric cannot wait for that, as its weights will be gone. So ranks that all have one read the
    result at once. If only some have one, the others hear of it late, and never wait a step again.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel.beside("votes")
        self._open: Callable[[], _Ballot] | None = None
        self._last, self._is_slow, self._is_always_prompt = time.monotonic(), True, False

    @property
    def is_first_rank(self) -> bool:
        return not self._channel.rank

    def cast(self, flags: list[bool], now: bool = False) -> list[bool]:
        return self.cast_with_metric(flags, now, None)[0]

    def cast_with_metric(
        self, flags: list[bool], now: bool, is_better: bool | None
    ) -> tuple[list[bool], bool]:
        """Return any rank's flags, and whether any has a better metric. None is for no metric."""
        earlier = self._close()
        heard = earlier.flags if earlier else [False] * len(flags)
        is_prompt = now or self._is_slow or self._is_always_prompt
        is_slow, has_metric = time.monotonic() - self._last > _SLOW, is_better is not None
        self._open = self._send(
            _Ballot(flags, is_slow, has_metric, not has_metric, bool(is_better))
        )
        # Only a rank with a metric looks ahead. It acts only if it finds that all have looked.
        is_prompt = is_prompt or (has_metric and not self._open().lacks_metric)
        result = self._close() if is_prompt else None
        self._last = time.monotonic()
        if result:
            return [a or b for a, b in zip(heard, result.flags)], result.is_better
        if is_better:
            warn(
                "This metric could make no save due, as the other ranks heard of it too late. "
                "Later ones will. Pass the metric to after_step on every rank."
            )
        return heard, False

    def forget(self) -> None:
        """Drop the vote that is open, as all ranks have just acted."""
        self._close()

    def _send(self, ballot: _Ballot) -> Callable[[], _Ballot]:
        count, wait = len(ballot.flags), self._channel.any_of([*ballot.flags, *ballot[1:]])

        def result() -> _Ballot:
            answers = wait()
            return _Ballot(answers[:count], *answers[count:])

        return result

    def _close(self) -> _Ballot | None:
        """Read the vote that is open. All ranks do so at the same point."""
        result, self._open = self._open() if self._open else None, None
        if result:
            self._is_slow = result.is_slow
            self._is_always_prompt |= result.has_metric and result.lacks_metric
        return result
