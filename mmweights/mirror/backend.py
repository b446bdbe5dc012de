"""What a mirror needs of a bucket or a directory, and the retrying of calls that fail there."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from mmweights.errors import MirrorError, log

T = TypeVar("T")
PATIENCE = 20.0  # Seconds from a call's first failure to its last try.
_FIRST_PAUSE = 0.5  # In seconds, as is the next. Each pause is twice the one before.
_LONGEST_PAUSE = 4.0


class Item(NamedTuple):
    """What a listing says of one file."""

    size: int
    version: object  # Changes when the bytes do.


class TransientError(MirrorError):
    """A failure that may not last."""


class Backend(Protocol):
    """The place where a mirror keeps its files.

    A file is known by its key, which is a relative path with slashes. A key that is not there
    raises FileNotFoundError, and any other failure raises MirrorError or TransientError.
    """

    def items(self, folder: str = "") -> dict[str, Item]:
        """Return, by key, the files in a folder and in the folders within it."""

    def read(self, key: str, start: int, stop: int) -> memoryview:
        """Return a range of a file's bytes."""

    def write(self, key: str, data: bytes) -> None:
        """Write a file whole or not at all, after all that was sent to its folder is durable."""

    def send(self, key: str, file: Path) -> None:
        """Upload a local file. A failure may leave a part of it under the key."""

    def copy(self, source: str, key: str) -> bool:
        """Copy a file without its bytes passing through this machine, or else return False."""

    def delete(self, key: str) -> None:
        """Delete a file, if it exists."""


def with_retries(call: Callable[..., T], *args: object) -> T:
    """Return `call(*args)`. After a TransientError, try again for up to PATIENCE seconds."""
    deadline = None
    pause = _FIRST_PAUSE
    while True:
        try:
            return call(*args)
        except TransientError as error:
            if deadline is None:
                deadline = time.monotonic() + PATIENCE
            time_left = deadline - time.monotonic()
            if time_left <= 0:
                raise MirrorError(str(error)) from None
            log.debug("Trying again: %s", error)
        time.sleep(min(pause, time_left))
        pause = min(2 * pause, _LONGEST_PAUSE)
