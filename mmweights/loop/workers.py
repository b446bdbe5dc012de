"""Keep a DataLoader's workers alive through a signal that their trainer is going to handle.

torchrun and SLURM signal every process. Were the workers to die, the trainer would raise in the
middle of a step. A worker may start before the trainer catches signals and outlive that, and need
not be a fork, so it asks when the signal comes: the trainer keeps a file while it catches them.
"""

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType

from mmweights.state import private

STOPS = [
    getattr(signal, n) for n in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2") if hasattr(signal, n)
]


def sign(pid: int) -> Path:
    return Path(tempfile.gettempdir(), f"mmweights-catches-signals-{pid}")


def is_worker(frame: FrameType | None) -> bool:
    """For a fork that has yet to set its handlers. It has the stack of the call that made it."""
    while frame and "dataloader" not in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    return frame is not None


def _handle(number: int, frame: FrameType | None) -> None:
    parent = multiprocessing.parent_process()
    if parent and sign(parent.pid or 0).exists():
        return
    if number == signal.SIGTERM:
        os._exit(0)  # As torch's handler does when the trainer ends its workers.
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _start(set_torchs_handlers: Callable[[], None]) -> None:
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    set_torchs_handlers()
    for number in STOPS:
        # One that the user's code has set, or has told to ignore, is no danger.
        if number == signal.SIGTERM or _is_fatal(signal.getsignal(number)):
            signal.signal(number, _handle)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _is_fatal(handler: object) -> bool:
    is_ours = getattr(handler, "__module__", "").startswith(__package__)
    return is_ours or handler in (signal.SIG_DFL, signal.default_int_handler)


if hasattr(signal, "pthread_sigmask"):
    private.around_worker_signals(_start)
    with suppress(OSError):  # That of a killed process with this number.
        sign(os.getpid()).unlink()
