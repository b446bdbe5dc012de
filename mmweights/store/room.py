"""Give back the disk space of spares: when a run is no longer saved to, and when a disk is full."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from mmweights.store import fs, spare

T = TypeVar("T")
_MOST_SPARES = 4
_claims_by_process: dict[int, dict[Path, float]] = {}  # A forked child owns none of its parent's.


def _claims() -> dict[Path, float]:
    """Return the runs whose spare this process is to remove, with the time of their last save."""
    return _claims_by_process.setdefault(os.getpid(), {})


def claim_spare(run: Path) -> None:
    """Take charge of a run's spare. Runs that were not saved to since its last save lose theirs."""
    others = _claims().copy()
    last_save = others.pop(run, 0.0)
    newest_first = sorted(others, key=lambda other: others[other], reverse=True)
    for position, other in enumerate(newest_first, start=1):
        if others[other] < last_save or position >= _MOST_SPARES:
            give_back_spare(other)
    _claims()[run] = time.perf_counter()


def give_back_spare(run: Path) -> None:
    if _claims().pop(run, None) is not None:
        with suppress(OSError):  # The next save to this run tries again.
            spare.remove(run / spare.NAME)


def give_back_spares() -> None:
    for run in _claims().copy():
        give_back_spare(run)


def retry_if_disk_full(run: Path, call: Callable[[], T]) -> T:
    """Make a call. If the disk is full, give back the spares and make it again.

    A sync must not be retried, as the kernel reports lost pages only once.
    """
    try:
        return call()
    except OSError as error:
        if error.errno not in fs.FULL:
            raise
    give_back_spares()
    with suppress(OSError):
        spare.remove(run / spare.NAME)
    return call()
