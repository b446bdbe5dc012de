"""Let somebody's load_state_dict run, while its copies go through the windowed path."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mmweights.tensors import layout, private
from mmweights.tensors.loader import Loader

_ATTRIBUTES = "shape dtype device ndim layout is_meta is_cpu is_cuda is_sparse requires_grad"
# These tell nothing of a tensor's values and hand out no way to reach them.
_BLIND = {getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()} | {
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.is_floating_point,
}


def is_copyable(target: Any) -> bool:
    """Whether writing a tensor's memory does all that its copy_ would."""
    if not isinstance(target, Tensor) or not layout.is_strided(target):
        return False
    return private.is_ordinary(type(target)) or layout.is_sharded(target)


class DeferredCopies(TorchFunctionMode):
    """Holds back each `target.copy_(saved tensor)` until the target is looked at, or `flush`.

    So the copies run together and leave no pages resident, and when load_state_dict ends by
    rejecting the checkpoint, the weights are still as they were.
    """

    def __init__(self, loader: Loader, pending: list[tuple[int, Tensor]]) -> None:
        super().__init__()
        self._loader, self._sources = loader, loader.sources()
        self._pending: dict[int, tuple[int, Tensor]] = {}
        self._storages: set[int] = set()
        self.done: set[tuple[int, int]] = set()  # (row, id of a target) that need no copy.
        self.flushed = False
        for index, target in pending:
            self._defer(index, target)

    def _defer(self, index: int, target: Tensor) -> None:
        self._pending[id(target)] = index, target
        self._storages.add(_storage(target))

    def flush(self) -> None:
        pairs, self._pending, self._storages = list(self._pending.values()), {}, set()
        self.flushed = self.flushed or bool(pairs)
        self._loader.copy(pairs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.copy_ and len(args) > 1 and self._absorb(*args[:2]):
            return args[0]
        if func not in _BLIND:
            for tensor in tensors_in((args, kwargs)):
                # It may be about to change, and then it no longer stands for its row.
                self._sources.pop(id(tensor), None)
                if self._pending and _storage(tensor) in self._storages:
                    self.flush()
        return func(*args, **(kwargs or {}))

    def _absorb(self, target: Any, source: Any) -> bool:
        if source is target:
            return True
        if id(source) not in self._sources or not is_copyable(target):
            return False
        index = self._sources[id(source)][1]
        if (index, id(target)) in self.done:
            return True
        if target.shape != source.shape or target.is_meta:
            return False
        self._defer(index, target)
        return True


def _storage(tensor: Tensor) -> int:
    if torch.nn.parameter.is_lazy(tensor) or not is_copyable(tensor):
        return id(tensor)
    return layout.local_part(tensor)[0].untyped_storage().data_ptr()


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
