"""Turn the signals that end a job into a flag, and pass them on once the state is safe."""

import os
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from mmweights.errors import CheckpointError, warn
from mmweights.loop import workers
from mmweights.loop.workers import STOPS
from mmweights.ranks.job import rank_and_world_size
from mmweights.run import Run
from mmweights.saved import Saved


class Signals:
    """Notes the signals that arrive between `catch` and `release`."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._earlier_handlers: dict[int, Any] = {}
        self._pid = os.getpid()
        self._made_marker = False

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
            self._earlier_handlers[number] = signal.signal(number, self._note) or signal.SIG_DFL

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A fork has inherited this handler.
            if not workers.is_worker(frame):
                signal.signal(number, self._earlier_handlers.get(number, signal.SIG_DFL))
                signal.raise_signal(number)
            return
        if number not in self.received:
            self.received.append(number)
        if number == signal.SIGINT:  # The second ends the process, but spares a notebook's.
            second = signal.default_int_handler if _is_interactive() else signal.SIG_DFL
            signal.signal(number, second)
            _acknowledge_ctrl_c()

    def flags(self) -> list[bool]:
        """Return, for each signal in STOPS, whether it has arrived."""
        return [number in self.received for number in STOPS]

    def release(self) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        if self._made_marker:
            workers.marker_file(self._pid).unlink(missing_ok=True)
            workers.notify()
        self._made_marker = False
        self._earlier_handlers = {}

    def pass_on(self) -> None:
        """Put back the earlier handlers, and call those of the signals that this rank has had."""
        handlers = self._earlier_handlers
        received = self.received
        self.release()
        self.received = []
        for number in received:
            handler = handlers[number]
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, sys._getframe())

    def exit(self, flags: Iterable[bool]) -> NoReturn:
        """Pass this rank's signals on, and end the loop. `flags` has any rank's."""
        numbers = self.received or [number for number, is_set in zip(STOPS, flags) if is_set]
        self.pass_on()
        if numbers == [signal.SIGINT] and _is_interactive():
            raise KeyboardInterrupt
        sys.exit(128 + numbers[0])


def _is_interactive() -> bool:
    """Return whether this is a notebook's kernel or a prompt, or will be, as under `python -i`."""
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _acknowledge_ctrl_c() -> None:
    """Say at once why the loop goes on for now. A step may take minutes."""
    rank, _ = rank_and_world_size()
    # RuntimeError: the signal has interrupted another write. OSError: `tee` had the Ctrl-C too.
    with suppress(RuntimeError, OSError, ValueError):
        if rank == 0:
            line = (
                "mmweights: saving and stopping after this step. Interrupt again to stop at once."
            )
            print(line, file=sys.stderr, flush=True)


def wait_before_exit(run: Run, saved: Saved | None) -> None:
    """Wait for the last save before a stop. Once the disk has it, other failures are warnings.

    Raising one would hide the exit status by which a scheduler knows that the job can go on.
    """
    if saved and saved._job:
        saved._job.wait()
    try:
        if saved:
            saved.wait()
    except CheckpointError as reason:
        warn(f"The last step is saved in {run.path}, but the mirror is behind: {reason}")
    run.join_uploads()
    for error in run.failures.unreported():
        run.failures.forget(error)
        warn(f"The last step is saved, but an earlier save to {run.path} failed: {error}")
