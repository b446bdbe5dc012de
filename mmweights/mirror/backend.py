"""What a mirror needs of a bucket or a directory, and how long a failure there is put up with."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from mmweights.errors import MirrorError, log

T = TypeVar("T")
PATIENCE = 20.0  # Seconds from a call's first failure to its last try.


class Item(NamedTuple):
    size: int
    version: object  # Changes when the bytes do.


class TransientError(MirrorError):
    """A failure that may not last."""


class Backend(Protocol):
    """Keys are relative, with slashes. A key that is not there raises FileNotFoundError."""

    def items(self, folder: str = "") -> dict[str, Item]:
        """Everything in a folder and in the folders within it."""

    def read(self, key: str, start: int, stop: int) -> memoryview: ...

    def write(self, key: str, data: bytes) -> None:
        """Whole or not at all, and only after all that was sent to its folder is durable."""

    def send(self, key: str, file: Path) -> None: ...

    def copy(self, source: str, key: str) -> bool:
        """Without the bytes passing through this machine. False if that cannot be done."""

    def delete(self, key: str) -> None: ...


def with_retries(call: Callable[..., T], *args: object) -> T:
    began, pause = None, 0.25
    while True:
        try:
            return call(*args)
        except TransientError as error:
            began = began or time.monotonic()
            if (left := began + PATIENCE - time.monotonic()) <= 0:
                raise MirrorError(str(error)) from None
            log.debug("Trying again: %s", error)
        time.sleep(min(pause := pause * 2, 4, left))
