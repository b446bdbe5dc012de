"""Turn the signals that end a job into a flag, and pass them on once the state is safe."""

import os
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from mmweights.errors import warn
from mmweights.loop import workers
from mmweights.loop.workers import STOPS


class Signals:
    def __init__(self) -> None:
        self.received: list[int] = []
        self._earlier: dict[int, Any] = {}
        self._pid, self._made_marker = os.getpid(), False

    def catch(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            warn("Only the main thread can catch signals, so this one will not save on them.")
            return
        self._pid = os.getpid()
        with suppress(FileExistsError):  # An outer block catches them too.
            workers.marker_file(self._pid).touch(exist_ok=False)
            self._made_marker = True
            workers.notify()
        for number in STOPS:
            self._earlier[number] = signal.signal(number, self._note) or signal.SIG_DFL

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A fork has inherited this handler.
            if not workers.is_worker(frame):
                signal.signal(number, self._earlier.get(number, signal.SIG_DFL))
                signal.raise_signal(number)
            return
        if number not in self.received:
            self.received.append(number)
        if number == signal.SIGINT:  # The second ends the process, but spares a notebook's.
            is_interactive = hasattr(sys, "ps1")
            signal.signal(number, signal.default_int_handler if is_interactive else signal.SIG_DFL)

    def flags(self) -> list[bool]:
        return [number in self.received for number in STOPS]

    def release(self) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
        if self._made_marker:
            workers.marker_file(self._pid).unlink(missing_ok=True)
            workers.notify()
        self._made_marker, self._earlier = False, {}

    def exit(self, flags: Iterable[bool]) -> NoReturn:
        """`flags` has those of all ranks. A handler hears only of what this rank was sent."""
        earlier = self._earlier
        self.release()
        for number in self.received:
            if callable(earlier[number]) and earlier[number] is not signal.default_int_handler:
                earlier[number](number, sys._getframe())
        first = self.received or [number for number, is_set in zip(STOPS, flags) if is_set]
        sys.exit(128 + first[0])
