"""Put modules back as they were, when their own loading code has run and refused a checkpoint.

A hook may rename, resize or forgive anything, so only running it tells whether a checkpoint fits.
Most copies wait for that answer (see deferred.py). This keeps what cannot wait.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mmweights.format import containers
from mmweights.tensors.layout import is_copyable, storage_of, tensors_in

_BUDGET = 16 << 20  # For old values: a part of the 64 MiB that a load may use.


class _OldValues(NamedTuple):
    tensor: Tensor
    values: Tensor  # A copy on the host.


class Undo:
    """The way back for some modules.

    Their attributes and shapes are noted at once, and their values just before they are written.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._old_values: list[_OldValues] = []
        self._unwritten: dict[int, list[Tensor]] = defaultdict(list)  # By storage.
        self._bytes_left = _BUDGET

    def remember(self, modules: Iterable[nn.Module]) -> None:
        """Note all about some modules but the values of their tensors."""
        tensors: dict[int, Tensor] = {}
        for module in modules:
            attributes = vars(module)
            for value in (attributes, *attributes.values()):
                if isinstance(value, dict | list | set):
                    self.add(partial(_put_items_back, value, copy.copy(value)))
            for value in containers.walk(attributes, containers.stored_values):
                if isinstance(value, Tensor):
                    tensors[id(value)] = value
            self._remember_extra_state(module)
        for tensor in tensors.values():
            self._remember_tensor(tensor)

    def _remember_extra_state(self, module: nn.Module) -> None:
        can_get = type(module).get_extra_state is not nn.Module.get_extra_state
        can_set = type(module).set_extra_state is not nn.Module.set_extra_state
        if can_get and can_set:
            state = module.get_extra_state()
            # Tensors are not copied here: `keep_values` looks after them.
            not_to_copy = {id(tensor): tensor for tensor in tensors_in(state)}
            self.add(partial(module.set_extra_state, copy.deepcopy(state, not_to_copy)))

    def _remember_tensor(self, tensor: Tensor) -> None:
        alias = tensor.data  # This keeps its present memory and shape.
        self.add(partial(_put_memory_back, tensor, type(tensor), alias))
        if not is_lazy(tensor) and not tensor.is_meta:
            # A sparse tensor's alias does not follow it to new indices.
            self._unwritten[storage_of(tensor)].append(alias if is_copyable(alias) else tensor)

    def add(self, step: Callable[[], object]) -> None:
        """Add a step to the way back. Later ones run first."""
        self._steps.append(step)

    def keep_values(self, storage: int) -> None:
        """Copy the values in a storage that is about to be written, while the budget lasts."""
        for tensor in self._unwritten.pop(storage, ()):
            if is_copyable(tensor):
                self._bytes_left -= tensor.nbytes
            if self._bytes_left >= 0:
                self._old_values.append(_OldValues(tensor, tensor.detach().to("cpu", copy=True)))

    def run(self) -> bool:
        """Put the modules back, and return whether everything is as it was."""
        with torch.no_grad():
            for step in reversed(self._steps):
                step()
            for tensor, values in reversed(self._old_values):
                tensor.copy_(values)
        return self._bytes_left >= 0


def _put_items_back(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(items)
    else:
        container.update(items)


def _put_memory_back(tensor: Tensor, kind: type[Tensor], alias: Tensor) -> None:
    if is_copyable(alias) and type(alias) is Tensor:
        tensor.data = alias
    tensor.__class__ = kind  # Materialising a lazy tensor changes its class.
