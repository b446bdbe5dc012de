"""Let somebody's load_state_dict run, while its copies go through the windowed path."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mmweights.tensors import layout, private
from mmweights.tensors.layout import is_copyable, storage_of, tensors_in
from mmweights.tensors.loader import Loader

_ATTRIBUTES = "shape dtype device ndim layout is_meta is_cpu is_cuda is_sparse requires_grad"
# These tell nothing of a tensor's values and hand out no way to reach them.
_BLIND = {getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()} | {
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.is_floating_point,
}
_PLACE = {getattr(Tensor, name).__get__ for name in ("device", "is_cpu", "is_cuda")}
# After these, a tensor's memory can be written without its version counter moving.
_ESCAPES = {"data", "set_", "numpy", "__array__", "__dlpack__", "data_ptr", "apply_"}
_ESCAPES |= {"storage", "untyped_storage", "_typed_storage", "share_memory_", "map_"}


class DeferredCopies(TorchFunctionMode):
    """Holds back each `target.copy_(saved tensor)` until the target is looked at, or `flush`.

    So the copies run together and leave no pages resident, and when load_state_dict ends by
    rejecting the checkpoint, the weights are still as they were. `touching` hears of each storage
    before anything may write to it.
    """

    def __init__(
        self,
        loader: Loader,
        pending: list[tuple[int, Tensor]],
        touching: Callable[[int], None] = lambda storage: None,
    ) -> None:
        super().__init__()
        self._loader, self._touching = loader, touching
        # Both by storage. A saved tensor stands for its row until somebody writes to it.
        self._saved: dict[int, list[tuple[int, Tensor, int | None]]] = defaultdict(list)
        self._pending: dict[int, dict[int, tuple[int, Tensor]]] = defaultdict(dict)
        self.on_meta: Callable[[Tensor, Tensor], None] | None = None  # Takes (target, source).
        self.done: set[tuple[int, int]] = set()  # (row, id of a target) that need no copy.
        for row, tensor in loader.sources():
            self._saved[storage_of(tensor)].append((row, tensor, private.version(tensor)))
        for row, target in pending:
            self._pending[storage_of(target)][id(target)] = row, target

    def flush(self) -> None:
        pairs = [pair for targets in self._pending.values() for pair in targets.values()]
        self._pending.clear()
        self._loader.copy(pairs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, postponed = kwargs or {}, self._loader.postponed
        if func in _PLACE:
            postponed.move(args, self._loader.drop_pages)
        if func in _BLIND:
            return func(*args, **kwargs)
        if func is Tensor.copy_ and len(args) > 1 and self._absorb(*args[:2]):
            return args[0]
        if postponed.is_unchanged_by(func, args, kwargs):
            return args[0]
        stays = func in (Tensor.__deepcopy__, Tensor.clone) and args[0] in postponed
        # A deep copy's other argument holds all that has been copied so far, and uses none of it.
        used = [args[0]] if func is Tensor.__deepcopy__ else tensors_in((args, kwargs))
        postponed.move(() if stays else used, self._loader.drop_pages)
        storages = set(map(storage_of, used))
        for storage in storages:
            self._touching(storage)
            if storage in self._pending:
                self._loader.copy(list(self._pending.pop(storage).values()))
        result = func(*args, **kwargs)
        if stays:  # Helpers copy their state first, and drop their old tensors only after.
            postponed.add(result, postponed.device_of(args[0]))
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(getattr(func, "__self__", None), "__name__", "data")
        escaped = name in _ESCAPES
        for storage in storages & self._saved.keys():
            versions = [(was, private.version(t)) for _, t, was in self._saved[storage]]
            if escaped or any(was is None or was != now for was, now in versions):
                del self._saved[storage]
            else:
                self._loader.drop_pages(storage)
        return result

    def _absorb(self, target: Any, source: Any) -> bool:
        if source is target:
            return True
        if not is_copyable(target):
            return False
        if self.on_meta and target.is_meta and getattr(source, "shape", None) == target.shape:
            self.on_meta(target, source)  # Copying into it would do nothing.
            return True
        if (row := self._row(source)) is None:
            return False
        if (row, id(target)) in self.done:
            return True
        if torch.nn.parameter.is_lazy(target) or target.shape != source.shape or target.is_meta:
            return False
        self._pending[storage_of(target)][id(target)] = row, target
        return True

    def _row(self, source: Any) -> int | None:
        if type(source) is not Tensor:
            return None
        for row, tensor, _ in self._saved.get(storage_of(source), ()):
            if tensor is source or layout.identity(tensor) == layout.identity(source):
                return row
        return None
