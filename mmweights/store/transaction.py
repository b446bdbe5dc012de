"""The right to change a directory of checkpoints, and the hidden names for work in progress."""

from __future__ import annotations

import os
import re
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from mmweights.errors import CheckpointError
from mmweights.format.manifest import checksum
from mmweights.store import fs
from mmweights.store.directory import KnownDirectory
from mmweights.store.lock import Lock, signature
from mmweights.store.room import retry_if_disk_full

# The names that `Transaction.hidden_path` makes. The last form is from the first Lightning plugin.
HIDDEN_NAME = re.compile(
    r"(?P<prefix>\.[0-9a-f]{16}|)\.(?:new|old-(?P<was>[a-z]+-[0-9]+|))-(?P<id>[0-9a-f]{8})"
    r"-[0-9a-f]{8}-[0-9]{1,9}|\.removed-[0-9a-f]{8}"
)


def new_id() -> str:
    return secrets.token_hex(4)


def prefix_for(name: str) -> str:
    """Return how the lock and the hidden names of a checkpoint with no run around it begin.

    It is not the name itself, as other tools take whatever contains that for their checkpoint.
    """
    return f".{checksum(os.fsencode(name)):016x}"


class Transaction:
    """The right to change a run until it is closed, or `only` one checkpoint in a directory."""

    def __init__(self, directory: Path, only: str | None = None) -> None:
        self.directory = directory
        self.known = KnownDirectory.at(directory)
        self.prefix = prefix_for(only) if only else ""
        self.lock: Lock | None = None
        self.failures: list[OSError] = []  # Of housekeeping.
        self.is_synced = False  # Whether all the checkpoints that it can see are durable.
        self._cleanup = ExitStack()

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def before_close(self, action: Callable[[], object]) -> None:
        """Have an action run at the end, while the lock is still held."""
        self._cleanup.callback(action)

    def close(self) -> None:
        self._cleanup.close()

    def take_lock(self, only_removing: bool = False) -> None:
        """Make the directory if need be, and wait until no other writer is at work in it."""
        key = threading.get_ident(), self.prefix
        if key in self.known.transactions:
            raise CheckpointError(
                f"cannot save into {self.directory}: this thread is in the middle of a save there. "
                "In a signal handler, set a flag and save from the training loop."
            )
        self._cleanup.callback(self.known.transactions.pop, key, None)
        self.known.transactions[key] = self
        retry_if_disk_full(self.directory, partial(make_directories, self.directory))
        path = self.directory / f"{self.prefix}.lock"
        try:
            self.lock = retry_if_disk_full(self.directory, partial(Lock, path))
            self._cleanup.callback(self.lock.release)
        except OSError as error:
            # A lock file that cannot be made is held by nobody, and removing is how room is made.
            if not (only_removing and error.errno in fs.FULL):
                raise

    def hidden_path(self, kind: str, checkpoint_id: str) -> Path:
        """Return a path for work in progress. `kind` is "new", or "old-" and any former name."""
        return self.directory / f"{self.prefix}.{kind}-{checkpoint_id}-{signature()}"

    @contextmanager
    def housekeeping(self, path: Path) -> Iterator[None]:
        """Do work that training does not depend on. The next transaction finds what is left."""
        try:
            yield
        except OSError as error:
            error.filename = str(path)
            self.failures.append(error)

    def warn_of_failures(self) -> None:
        failures = self.failures
        self.failures = []
        for error in failures:
            self.known.warn_once(
                f"Could not tidy up {error.filename}: {error.strerror}. Later saves will try again."
            )


def make_directories(directory: Path) -> None:
    if fs.is_directory(directory):
        return
    if directory.parent != directory:
        make_directories(directory.parent)
    try:
        fs.make_directory(directory)
    except FileExistsError:
        if not fs.is_directory(directory):
            raise CheckpointError(f"cannot save into {directory}: it is not a directory") from None


def write_file(path: Path, data: bytes, sync: bool) -> None:
    """Write a small file in a checkpoint's directory."""
    run = path.parent.parent
    fd = fs.open_file(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    try:
        if data:
            retry_if_disk_full(run, partial(fs.write, fd, memoryview(data), 0))
        if sync:
            fs.sync_file(fd)
    finally:
        fs.close(fd)
