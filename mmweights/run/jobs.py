"""Work that a save leaves to another thread."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from mmweights.run.failures import Failures


def start_thread(name: str, work: Callable[[], None]) -> None:
    """Do work on a thread that the interpreter waits for, or here if there can be no new one."""
    try:
        threading.Thread(target=work, name=name).start()
    except RuntimeError:  # There are too many threads, or the interpreter is already exiting.
        work()


class Job:
    """Work in the background on the checkpoint at `target`."""

    def __init__(self, target: Path, failures: Failures) -> None:
        self.target = target
        self.error: BaseException | None = None
        self._failures = failures
        self._taken = threading.Lock()  # By `run` or by `cancel`, whichever comes first.
        self._done = threading.Event()
        self._pid = os.getpid()

    def run(self, work: Callable[[], None]) -> None:
        if not self._taken.acquire(blocking=False):
            return
        try:
            work()
        except BaseException as error:
            self.error = error
            self._failures.add(error, self.target)
        finally:
            self._done.set()

    def cancel(self) -> None:
        """Keep the work from being done, unless it has begun."""
        if self._taken.acquire(blocking=False):
            self._done.set()

    def is_done(self) -> bool:
        return self._done.is_set()

    def join(self) -> None:
        """Wait until the work has ended, well or badly."""
        if os.getpid() == self._pid:  # A forked child has no such thread.
            self._done.wait()

    def wait(self) -> None:
        """Wait until the work has ended, and raise its error if it failed."""
        self.join()
        if self.error is not None:
            self._failures.report(self.error)
