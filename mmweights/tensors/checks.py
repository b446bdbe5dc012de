"""Check the checksums of what a load needs, and fill its new tensors from the same read."""

import threading
from collections.abc import Callable
from functools import partial

from mmweights.format.records import Extent, Shard
from mmweights.store.reader import Reader
from mmweights.store.windows import DataFile, Progress
from mmweights.transfer import copies
from mmweights.transfer.copies import Read

Pass = Callable[[Progress | None], None]  # One pass over some files, still to be run.


class PendingChecks:
    """The extents that a load has yet to check, and the reads to do in the same pass."""

    def __init__(self, reader: Reader, verify: bool) -> None:
        self._reader = reader
        self._verify = verify
        self.files: dict[int, DataFile] = {}  # By number, those of all shards added so far.
        self.fills: list[Read] = []  # These go into tensors that nothing live refers to yet.
        self.size = 0  # The bytes that are yet to be checked.
        self._extents: list[tuple[int, Extent]] = []  # Each with the number of its file.
        self._added: set[int] = set()  # The ids of extents, which the manifest keeps alive.

    def add(self, shard: Shard) -> Extent:
        """Open a shard's file and return its extent, which is checked unless it has been before."""
        number, offset, _, _, _ = shard
        if number not in self.files:
            self.files[number] = self._reader.file(number)
        extent = self._reader.manifest.files[number].extent_at(offset)
        if self._verify and id(extent) not in self._added:
            self._added.add(id(extent))
            self._extents.append((number, extent))
            self.size += extent.size
        return extent

    def take_pass(self) -> Pass:
        """Return a pass that does all that is pending, which then no longer is."""
        next_pass = partial(_check_and_fill, self._reader, self._extents, self.fills)
        self._extents = []
        self.fills = []
        self.size = 0
        return next_pass


def _check_and_fill(
    reader: Reader, extents: list[tuple[int, Extent]], fills: list[Read], progress: Progress | None
) -> None:
    damaged: set[tuple[int, int]] = set()
    checks = reader.fetch(reader.checks(extents, damaged), progress)
    if checks or fills:
        copies.read(fills, reader.manifest.window, checks, progress)
    if damaged:
        raise reader.damage(damaged)


class _CancelledError(Exception):
    """The way out of a pass whose result nobody wants."""


class BackgroundPass:
    """A pass that runs on a thread of its own, while the caller goes on."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._is_cancelled = False
        self._error: BaseException | None = None
        self._done = threading.Event()

    def start(self, work: Pass) -> None:
        try:
            threading.Thread(target=self._run, args=(work,), name="mmweights").start()
        except RuntimeError:  # No more threads to be had.
            self._run(work)

    def _run(self, work: Pass) -> None:
        try:
            work(self._report)
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()

    def _report(self, done: int, total: int) -> None:
        """Pass on the progress after a window, or end the pass there if it has been cancelled."""
        if self._is_cancelled:
            raise _CancelledError
        if self._progress:
            self._progress(done, total)

    @property
    def is_running(self) -> bool:
        return not self._done.is_set()

    def wait(self) -> None:
        """Wait for the pass, and raise its error."""
        self._done.wait()
        error = self._error
        self._error = None
        if error:
            raise error

    def cancel(self) -> None:
        """Stop the pass at its next window, and wait for that."""
        self._is_cancelled = True
        self._done.wait()
        self._error = None
