"""The one rule for failures in the background.

Each is raised once, to the run's own caller, and saving can then go on. Apart from that, a
checkpoint's `wait()` raises for as long as that checkpoint is not safe.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn


class _Failure(NamedTuple):
    error: BaseException
    is_of_upload: bool


class Failures:
    """The failures of one run's background work that nobody has heard of yet."""

    def __init__(self) -> None:
        self._unreported: list[_Failure] = []
        self._reservations = 0

    def add(self, error: BaseException, is_of_upload: bool = False) -> None:
        self._unreported.append(_Failure(error, is_of_upload))

    def forget(self, error: BaseException) -> None:
        """Drop a failure, because it has been made good or its caller has dealt with it."""
        for failure in self._unreported.copy():
            if failure.error is error:
                with suppress(ValueError):  # Another thread has just done so.
                    self._unreported.remove(failure)

    def report(self, error: BaseException) -> NoReturn:
        self.forget(error)
        raise error

    def unreported(self) -> list[BaseException]:
        """Return the failures, oldest first."""
        return [failure.error for failure in self._unreported.copy()]

    def for_a_save(self) -> list[BaseException]:
        """Return the failures that a save is to raise, once it has done its own work."""
        return [] if self._reservations else self.unreported()

    def for_a_load(self) -> list[BaseException]:
        """Return the failures that a load is to raise, so that it takes no older step unnoticed."""
        if self._reservations:
            return []
        return [failure.error for failure in self._unreported.copy() if not failure.is_of_upload]

    def report_oldest(self) -> None:
        """Raise the oldest failure, if there is one."""
        if errors := self.unreported():
            self.report(errors[0])

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Keep failures from all saves and loads, for a loop that raises them when it suits it."""
        self._reservations += 1
        try:
            yield
        finally:
            self._reservations -= 1
