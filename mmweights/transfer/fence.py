"""Make optimizers' steps wait while an overlapped save is still copying their tensors."""

import os
import threading
import time
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

_copies_in_progress: set["Fence"] = set()
if hasattr(os, "register_at_fork"):
    # A forked child does not have the threads that would set them.
    os.register_at_fork(after_in_child=_copies_in_progress.clear)


def wait_for_copies(*_hook_arguments: Any) -> None:
    """Wait until no overlapped save of this process is still copying live tensors."""
    for fence in list(_copies_in_progress):
        fence.wait()


@cache
def _hook_optimizers() -> None:
    """Make every optimizer call `wait_for_copies` before its step, from now on.

    Every one, as a save need not be given the one that trains its model. The hook is never
    removed, as a compiled step would be compiled again each time that its hooks change.
    """
    register_optimizer_step_pre_hook(torch.compiler.disable(wait_for_copies))


class Fence:
    """A barrier for one save, at which optimizers' steps wait from `close` until `open`."""

    def __init__(self) -> None:
        self.seconds_waited = 0.0
        self._copied = threading.Event()

    def wait(self) -> None:
        began = time.perf_counter()
        self._copied.wait()
        self.seconds_waited += time.perf_counter() - began

    def close(self) -> None:
        _hook_optimizers()
        _copies_in_progress.add(self)

    def open(self) -> None:
        self._copied.set()
        _copies_in_progress.discard(self)
