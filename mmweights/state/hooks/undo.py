"""Put modules back as they were, when their own loading code has run and refused a checkpoint.

A hook may rename, resize or forgive anything, so only running it tells whether a checkpoint fits.
Most copies wait for that answer (see deferred.py). This keeps what cannot wait.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mmweights.tensors.layout import is_copyable, storage_of, tensors_in

_BUDGET = 16 << 20  # For old values: a part of the 64 MiB that a load may use.


class Undo:
    """Attributes and shapes are noted at once, and values just before they are touched."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._values: list[tuple[Tensor, Tensor]] = []
        self._untouched: dict[int, list[Tensor]] = defaultdict(list)
        self._room = _BUDGET

    def remember(self, modules: Iterable[nn.Module]) -> None:
        tensors: dict[int, Tensor] = {}
        for module in modules:
            for held in (vars(module), *vars(module).values()):
                if isinstance(held, dict | list | set):
                    self.add(partial(_refill, held, copy.copy(held)))
            tensors.update({id(tensor): tensor for tensor in tensors_in(vars(module))})
            if type(module).set_extra_state is not nn.Module.set_extra_state:
                self._keep_extra_state(module)
        for tensor in tensors.values():
            alias = tensor.data
            self.add(partial(_point, tensor, type(tensor), alias))
            if not is_lazy(tensor) and not tensor.is_meta:
                # A sparse tensor's alias does not follow it to new indices.
                self._untouched[storage_of(tensor)].append(alias if is_copyable(alias) else tensor)

    def _keep_extra_state(self, module: nn.Module) -> None:
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            state = module.get_extra_state()
            # Tensors are not copied here: `touching` looks after their values.
            state = copy.deepcopy(state, {id(tensor): tensor for tensor in tensors_in(state)})
            self.add(partial(module.set_extra_state, state))

    def add(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def touching(self, storage: int) -> None:
        for alias in self._untouched.pop(storage, ()):
            self._room -= alias.nbytes if is_copyable(alias) else 0
            if self._room >= 0:
                self._values.append((alias, alias.detach().to("cpu", copy=True)))

    def run(self) -> bool:
        """Return whether everything is back."""
        with torch.no_grad():
            for step in reversed(self._steps):
                step()
            for alias, value in reversed(self._values):
                alias.copy_(value)
        return self._room >= 0


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(items)


def _point(tensor: Tensor, kind: type[Tensor], alias: Tensor) -> None:
    if is_copyable(alias) and type(alias) is Tensor:
        tensor.data = alias
    tensor.__class__ = kind  # Materialising a lazy tensor changes its class.
