"""Make optimizers' steps wait while an overlapped save is still copying their tensors."""

import os
import threading
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

_copying: set[threading.Event] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_copying.clear)


def wait_for_copies(*_: Any) -> None:
    for copied in list(_copying):
        copied.wait()


@cache
def _hook_optimizers() -> None:
    # All of them, as a save need not be given the one that trains its model. And for good, as a
    # compiled step would be compiled again each time that its hooks change.
    register_optimizer_step_pre_hook(torch.compiler.disable(wait_for_copies))


class Fence:
    """Optimizers' steps wait from `close` until `open`."""

    def __init__(self) -> None:
        self._copied = threading.Event()

    def close(self) -> None:
        _hook_optimizers()
        _copying.add(self._copied)

    def open(self) -> None:
        self._copied.set()
        _copying.discard(self._copied)
