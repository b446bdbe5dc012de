"""When a Checkpointer's `every` makes a save due."""

import time
from datetime import timedelta
from math import inf
from typing import Any

from mmweights import arguments

_AUTO_LEAST_SECONDS = 60.0
_AUTO_SHARE = 0.01  # Of the training time that saves may take.


class Schedule:
    """An interval in steps or in time. With "auto", it follows what the last save cost."""

    def __init__(self, steps: int | None, seconds: float, is_auto: bool = False) -> None:
        self._steps = steps
        self._seconds = seconds
        self._is_auto = is_auto
        self._last_step_ended = 0.0
        self._last_save_ended = 0.0
        self._last_step_took = 0.0
        self._save_began = 0.0
        self._pause = 0.0  # Of a save that was made since the last step.

    @staticmethod
    def of(every: Any) -> "Schedule":
        if every == "auto":
            return Schedule(None, _AUTO_LEAST_SECONDS, is_auto=True)
        if isinstance(every, timedelta) and every >= timedelta(0):
            return Schedule(None, every.total_seconds())
        if isinstance(every, str | timedelta | float):
            raise ValueError(
                f"every must be a number of steps, a timedelta or 'auto'; found {every!r}"
            )
        return Schedule(arguments.whole_number(every, "every", 1), inf)

    def start(self) -> None:
        self._last_step_ended = self._last_save_ended = time.monotonic()
        self._last_step_took = self._pause = 0.0

    def note_step(self) -> None:
        now = time.monotonic()
        took = now - self._last_step_ended
        if self._pause and self._is_auto:  # The step after a save pays for some of it too.
            cost = self._pause + max(took - self._last_step_took, 0)
            self._seconds = max(_AUTO_LEAST_SECONDS, cost / _AUTO_SHARE)
        self._last_step_ended = now
        self._last_step_took = took
        self._pause = 0.0

    def note_start_of_save(self) -> None:
        self._save_began = time.monotonic()

    def note_end_of_save(self) -> None:
        self._last_step_ended = self._last_save_ended = time.monotonic()
        self._pause = self._last_save_ended - self._save_began

    def is_time_up(self) -> bool:
        return time.monotonic() - self._last_save_ended >= self._seconds

    def passed_a_multiple(self, before: int, step: int) -> bool:
        """Return whether the step count has reached or passed a multiple of the interval."""
        return self._steps is not None and step // self._steps > before // self._steps
