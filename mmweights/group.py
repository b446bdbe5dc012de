"""The ranks that make one call together. A process that calls alone is a group of one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

Value = TypeVar("Value")
Result = TypeVar("Result")


class Group(ABC):
    """Ranks that take the same named steps in the same order. An error on one is raised on all."""

    rank: int
    size: int
    cache: dict[Hashable, Any]  # What has been worked out for these ranks, until their job ends.

    @abstractmethod
    def step(self, name: str) -> AbstractContextManager[None]:
        """Return a block that no rank leaves before all have run it."""

    @abstractmethod
    def reduce_scatter(
        self, name: str, compute: Callable[[], Value], reduce: Callable[[list[Value]], list[Result]]
    ) -> Result:
        """Compute a value on every rank, and have the first turn them into a result for each."""

    @abstractmethod
    def start_any(self, flags: Sequence[bool]) -> Callable[[], list[bool]]:
        """Begin `any` without waiting. The function that is returned waits for its result."""

    @abstractmethod
    def split(self, name: str, timeout: timedelta | None = None) -> Group:
        """Return another group of the same ranks, whose messages may cross this one's."""

    def all_reduce(
        self, name: str, compute: Callable[[], Value], reduce: Callable[[list[Value]], Result]
    ) -> Result:
        """Compute a value on every rank, and have the first turn them into one result for all."""
        return self.reduce_scatter(name, compute, lambda values: [reduce(values)] * self.size)

    def broadcast(self, name: str, compute: Callable[[], Result]) -> Result:
        """Compute a value on the first rank alone, and return it on all."""
        return self.all_reduce(name, lambda: None, lambda _: compute())

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """Return, for each flag, whether any rank has set it."""
        return self.start_any(flags)()


class LocalGroup(Group):
    """One process. It only calls the functions that it is given."""

    def __init__(self) -> None:
        self.rank = 0
        self.size = 1
        self.cache = {}

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        yield

    def reduce_scatter(
        self, name: str, compute: Callable[[], Value], reduce: Callable[[list[Value]], list[Result]]
    ) -> Result:
        return reduce([compute()])[0]

    def start_any(self, flags: Sequence[bool]) -> Callable[[], list[bool]]:
        result = list(flags)
        return lambda: result

    def split(self, name: str, timeout: timedelta | None = None) -> Group:
        return self


ALONE = LocalGroup()
