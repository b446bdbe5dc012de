"""Keep a DataLoader's workers alive through a signal that their trainer is going to handle.

torchrun and SLURM signal every process. Were the workers to die, the trainer would raise in the
middle of a step. A worker may start before the trainer catches signals and outlive that, and need
not be a fork. So the trainer keeps a file while it catches them, and tells its children with SIGURG
when that changes. Only while the file is there does a worker have other handlers than torch's.
"""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from mmweights.state import private

STOPS = [
    getattr(signal, n) for n in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2") if hasattr(signal, n)
]
_CAN_PROTECT = hasattr(signal, "pthread_sigmask")


def marker_file(pid: int) -> Path:
    """Return the file that exists while a process catches the signals in STOPS."""
    return Path(tempfile.gettempdir(), f"mmweights-catches-signals-{pid}")


def notify() -> None:
    """Have this process's workers look at its marker file again. Others ignore the signal."""
    if not _CAN_PROTECT:
        return
    for child in multiprocessing.active_children():
        with suppress(ProcessLookupError):
            os.kill(child.pid or os.getpid(), signal.SIGURG)


def is_worker(frame: FrameType | None) -> bool:
    """Return whether a DataLoader made this fork, which still has the stack of that call."""
    while frame and "dataloader" not in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    return frame is not None


def _trainer_catches_signals() -> bool:
    parent = multiprocessing.parent_process()
    return bool(parent and parent.is_alive() and marker_file(parent.pid or 0).exists())


def _default(number: int) -> Any:
    return signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL


def _handle(number: int, frame: FrameType | None) -> None:
    if _trainer_catches_signals():
        return
    if number == signal.SIGTERM:
        os._exit(0)  # As torch's handler does when the trainer ends its workers.
    signal.signal(number, _default(number))
    signal.raise_signal(number)


class _Protection:
    """A worker's handlers. It leaves alone those that the user's code has set."""

    def __init__(self, set_torchs_handlers: Callable[[], None]) -> None:
        self._set_torchs_handlers = set_torchs_handlers
        self._is_watching = False

    def drop_inherited_handlers(self) -> None:
        """Give a fork the handlers that it would have had without mmweights."""
        for number in STOPS:
            module = getattr(signal.getsignal(number), "__module__", "")
            if module.startswith(__package__) or number == signal.SIGTERM:
                signal.signal(number, _default(number))
        self._set_torchs_handlers()

    def follow_the_trainer(self, *_: object) -> None:
        """Ignore the signals while the trainer catches them, and otherwise act on them."""
        if _trainer_catches_signals():
            self._watch_for_sigterm()
            for number in STOPS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    signal.signal(number, _handle)
            return
        ours = [number for number in STOPS if signal.getsignal(number) is _handle]
        for number in ours:
            signal.signal(number, _default(number))
        if signal.SIGTERM in ours:
            self._set_torchs_handlers()

    def _watch_for_sigterm(self) -> None:
        """Start a thread that sees SIGTERM. A worker stuck in native code runs no handler."""
        if not self._is_watching:
            self._is_watching = True
            reading, writing = os.pipe()
            os.set_blocking(writing, False)
            signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
            threading.Thread(target=_end_on_sigterm, args=(reading,), daemon=True).start()


def _end_on_sigterm(signals: int) -> None:
    while numbers := os.read(signals, 64):
        is_ours = signal.getsignal(signal.SIGTERM) is _handle
        if signal.SIGTERM in numbers and is_ours and not _trainer_catches_signals():
            os._exit(0)


def _start(set_torchs_handlers: Callable[[], None]) -> None:
    """Set a new worker's handlers. This runs in the place of torch's call that does so."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    protection = _Protection(set_torchs_handlers)
    protection.drop_inherited_handlers()
    signal.signal(signal.SIGURG, protection.follow_the_trainer)
    signal.siginterrupt(signal.SIGURG, False)
    protection.follow_the_trainer()
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


if _CAN_PROTECT:
    private.around_worker_signals(_start)
    with suppress(OSError):  # That of a killed process with this number.
        marker_file(os.getpid()).unlink()
