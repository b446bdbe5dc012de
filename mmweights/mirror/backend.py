"""What a mirror needs of a bucket or a directory, and the retrying of calls that fail there."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from mmweights.errors import MirrorError, log

T = TypeVar("T")
PATIENCE = 20.0  # Seconds from a call's first failure to its last try.
_MOST_FRESH_STARTS = 8
_FIRST_PAUSE = 0.5  # In seconds, as is the next. Each pause is twice the one before.
_LONGEST_PAUSE = 4.0


class Item(NamedTuple):
    """What a listing says of one file."""

    size: int
    version: object  # Changes when the bytes do.


class Top(NamedTuple):
    """The names of what lies directly in a mirror's location."""

    files: list[str]
    folders: list[str]


class TransientError(MirrorError):
    """A failure that may not last."""


class SilenceError(TransientError):
    """A request that timed out."""


class Backend(Protocol):
    """The place where a mirror keeps its files.

    A file is known by its key, which is a relative path with slashes. A key that is not there
    raises FileNotFoundError, and any other failure raises MirrorError or TransientError.
    """

    def top(self) -> Top:
        """List the location itself, and enter no folder, as others may keep much in theirs."""

    def items(self, folder: str) -> dict[str, Item]:
        """Return the files in a folder and in the folders within it, by their paths from there."""

    def read(self, key: str, start: int, stop: int) -> memoryview:
        """Return a range of a file's bytes."""

    def write(self, key: str, data: bytes) -> None:
        """Write a file whole or not at all, after all that was sent to its folder is durable."""

    def send(self, key: str, file: Path) -> None:
        """Upload a local file, whole or not at all."""

    def copy(self, source: str, key: str) -> bool:
        """Copy a file without its bytes passing through this machine, or else return False."""

    def delete(self, key: str) -> None:
        """Delete a file, if it exists."""


def with_retries(call: Callable[..., T], *args: object) -> T:
    """Return `call(*args)`. After a TransientError, try again for up to PATIENCE seconds.

    A try that works for longer than that before it fails, as a large upload may, has met another
    fault. It gets as much patience as the first.
    """
    deadline = None
    fresh_starts = 0
    pause = _FIRST_PAUSE
    while True:
        began = time.monotonic()
        try:
            return call(*args)
        except TransientError as error:
            now = time.monotonic()
            has_worked_long = now - began > PATIENCE and not isinstance(error, SilenceError)
            if deadline is None or (has_worked_long and fresh_starts < _MOST_FRESH_STARTS):
                deadline = now + PATIENCE
                fresh_starts += 1
            if now >= deadline:
                raise MirrorError(str(error)) from None
            log.debug("Trying again: %s", error)
        time.sleep(min(pause, deadline - now))
        pause = min(2 * pause, _LONGEST_PAUSE)
