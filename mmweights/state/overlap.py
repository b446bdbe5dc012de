"""Which of a save's tensors can be copied beside training, and the step that waits for them."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mmweights.format import contents
from mmweights.state import names, uncast

_copying: set[threading.Event] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_copying.clear)


def late_rows(
    state: dict[str, Any], models: Mapping[str, names.Tree], optimizers: Iterable[Any]
) -> set[int]:
    """The rows that nothing should change before an optimizer's next step."""
    if not all(map(uncast.torch_optimizers, optimizers)):
        return set()  # Its step would not wait.
    nodes = [record["state"] for record in state["optimizers"].values()]
    early: list[Any] = []
    for part, tree in models.items():
        for name in tree.parameters():
            node = state["weights"].get(names.prefix_of(part) + name)
            (early if _renormalises(tree.owner(name)[0].module) else nodes).append(node)
    return set(contents.rows(tuple(nodes))) - set(contents.rows(tuple(early)))


def _renormalises(module: nn.Module) -> bool:
    """These are torch's only layers whose forward pass writes to a parameter."""
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None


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
