"""What this process remembers of a directory from one save to the next."""

from __future__ import annotations

import os
import weakref
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import warn
from mmweights.store.listing import History
from mmweights.store.request import Policy
from mmweights.store.verified import Verified

_known: dict[tuple[int, Path], KnownDirectory] = {}  # By process, as a fork holds no lock of ours.


class Retention(NamedTuple):
    """The retention that the save of one step asked for."""

    step: int
    policy: Policy


class KnownDirectory:
    """The checks that are done, the locks that are held and the warnings that were given."""

    def __init__(self, real_path: Path) -> None:
        self.real_path = real_path
        self.verified = Verified()
        self.history = History()
        self.last_retention: Retention | None = None
        self.thinned_ids: set[str | None] = set()  # Those that have no optimizer's files left.
        # The open transactions, by thread and by the name of their lock.
        self.transactions = weakref.WeakValueDictionary[tuple[int, str], object]()
        self.warnings: set[str] = set()

    @staticmethod
    def at(path: Path) -> KnownDirectory:
        real_path = Path(os.path.realpath(path))
        return _known.setdefault((os.getpid(), real_path), KnownDirectory(real_path))

    def warn_once(self, message: str) -> None:
        """Warn of housekeeping that failed. Each later save tries again, and may fail alike."""
        if message not in self.warnings:
            self.warnings.add(message)
            warn(message)
