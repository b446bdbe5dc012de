"""Let ranks agree, step by step, on what any one of them has noticed."""

import time
from collections.abc import Callable
from typing import NamedTuple

from mmweights.errors import warn
from mmweights.group import Group

_SLOW = 1.0  # Seconds a step. Then one more step costs more than waiting for the others does.


class _Ballot(NamedTuple):
    """What one rank says. In the result, each field is true if it was so on any rank."""

    flags: list[bool]
    is_slow: bool
    has_metric: bool = False
    lacks_metric: bool = True
    is_better: bool = False


class Votes:
    """One vote after each step. Its result is read a step later, by when that costs no wait.

    A metric cannot wait for that, as its weights will be gone. So ranks that all have one read the
    result at once. If only some have one, the others hear of it late, and never wait a step again.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._open_vote: Callable[[], _Ballot] | None = None  # Waits for the result.
        self._last_cast = time.monotonic()
        self._are_steps_slow = True
        self._never_waits_a_step = group.size == 1

    @staticmethod
    def of(group: Group) -> "Votes":
        """Return votes in a group of their own, since a background save talks meanwhile."""
        return Votes(group.split("votes"))

    @property
    def is_first_rank(self) -> bool:
        return self._group.rank == 0

    def cast(self, flags: list[bool], now: bool = False) -> list[bool]:
        """Return the flags that any rank has set. Without `now`, they may come a vote late."""
        result, _ = self.cast_with_metric(flags, now, is_better=None)
        return result

    def cast_with_metric(
        self, flags: list[bool], now: bool, is_better: bool | None
    ) -> tuple[list[bool], bool]:
        """Do as `cast`, and also return whether any rank has a better metric. None is no metric."""
        earlier = self._close()
        earlier_flags = earlier.flags if earlier else [False] * len(flags)
        has_metric = is_better is not None
        ballot = _Ballot(
            flags,
            is_slow=time.monotonic() - self._last_cast > _SLOW,
            has_metric=has_metric,
            lacks_metric=not has_metric,
            is_better=bool(is_better),
        )
        self._open_vote = self._send(ballot)
        reads_now = now or self._are_steps_slow or self._never_waits_a_step
        # Only a rank with a metric looks ahead. It acts only if it finds that all have looked.
        if not reads_now and has_metric:
            reads_now = not self._open_vote().lacks_metric
        result = self._close() if reads_now else None
        self._last_cast = time.monotonic()
        if result:
            return [old or new for old, new in zip(earlier_flags, result.flags)], result.is_better
        if is_better:
            warn(
                "This metric could make no save due, as the other ranks heard of it too late. "
                "Later ones will. Pass the metric to after_step on every rank."
            )
        return earlier_flags, False

    def forget(self) -> None:
        """Drop the vote that is open, as all ranks have just acted."""
        self._close()

    def _send(self, ballot: _Ballot) -> Callable[[], _Ballot]:
        count = len(ballot.flags)
        wait = self._group.start_any([*ballot.flags, *ballot[1:]])

        def result() -> _Ballot:
            answers = wait()
            return _Ballot(answers[:count], *answers[count:])

        return result

    def _close(self) -> _Ballot | None:
        """Read the vote that is open. All ranks do so at the same point."""
        if not self._open_vote:
            return None
        result = self._open_vote()
        self._open_vote = None
        self._are_steps_slow = result.is_slow
        self._never_waits_a_step |= result.has_metric and result.lacks_metric
        return result
