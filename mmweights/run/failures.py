"""The one rule for failures in the background.

Each is raised once, to the run's own caller, and saving can then go on. Apart from that, a
checkpoint's `wait()` raises for as long as that checkpoint is not safe.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn


class _Failure(NamedTuple):
    error: BaseException
    source: object  # The path of the checkpoint that a job worked on, or a queue of uploads.


class Failures:
    """The failures of one run's background work that nobody has heard of yet."""

    def __init__(self) -> None:
        self._unreported: list[_Failure] = []
        self._reservations = 0

    def add(self, error: BaseException, source: object) -> None:
        self._unreported.append(_Failure(error, source))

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

    def of(self, source: object) -> list[BaseException]:
        return [failure.error for failure in self._unreported.copy() if failure.source is source]

    def for_a_save(self) -> list[BaseException]:
        """Return the failures that a save is to raise, once it has done its own work."""
        return [] if self._reservations else self.unreported()

    def for_a_load(self, path: Path) -> list[BaseException]:
        """Return the failed saves that would make a load from a path take older state unnoticed."""
        if self._reservations:
            return []
        errors = []
        for error, source in self._unreported.copy():
            if isinstance(source, Path) and (path == source.parent or path.is_relative_to(source)):
                errors.append(error)
        return errors

    def report_first_of(self, errors: list[BaseException]) -> None:
        if errors:
            self.report(errors[0])

    def report_oldest(self) -> None:
        """Raise the oldest failure, if there is one."""
        self.report_first_of(self.unreported())

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Keep failures from all saves and loads, for a loop that raises them when it suits it."""
        self._reservations += 1
        try:
            yield
        finally:
            self._reservations -= 1
