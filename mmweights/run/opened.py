"""Open one checkpoint on every rank, and have the caller check it before anything changes."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Generic, TypeVar

from mmweights.errors import ManifestError
from mmweights.group import Group
from mmweights.store.reader import Reader
from mmweights.store.url import Location

T = TypeVar("T")


@dataclass(frozen=True)
class Opened(Generic[T]):
    """A checkpoint that passed the caller's check, and what that returned. The caller closes it."""

    reader: Reader
    result: T


def open_and_check(
    location: Location,
    open_reader: Callable[[], Reader],
    check: Callable[[Reader], T],
    group: Group,
) -> Opened[T]:
    """Return the open checkpoint. If any rank fails, all of them close it and raise."""
    with ExitStack() as unless_returned:
        try:
            with group.step("check a checkpoint"):
                reader = unless_returned.enter_context(open_reader())
                result = check(reader)
        except ManifestError as error:
            where = "" if str(location) in str(error) else f"{location}: "
            raise ManifestError(f"{where}{error}") from None
        unless_returned.pop_all()
    return Opened(reader, result)
