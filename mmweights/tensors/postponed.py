"""Saved tensors that belong on the GPU, and stay on the host until they are used or kept.

By then their owner has dropped the tensors that they replace, or has only copied from them.
"""

import gc
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor, UntypedStorage

from mmweights.tensors import layout, private
from mmweights.transfer import views


class Postponed:
    def __init__(self) -> None:
        self._tensors = WeakValueDictionary[int, Tensor]()
        # With its bytes on the GPU, once they are there. Tensors that shared it share those.
        self._storages = WeakKeyDictionary[UntypedStorage, Tensor | None]()

    def add(self, tensor: Tensor) -> Tensor:
        self._tensors[id(tensor)] = tensor
        self._storages.setdefault(tensor.untyped_storage(), None)
        return tensor

    def __contains__(self, value: Any) -> bool:
        return (
            bool(self._storages)
            and private.is_ordinary(type(value))
            and layout.is_strided(value)
            and value.untyped_storage() in self._storages
        )

    def is_unchanged_by(self, func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        """Whether a call would return its tensor as it is, were that on the GPU."""
        if func not in (Tensor.to, Tensor.cuda) or "memory_format" in kwargs or args[0] not in self:
            return False
        empty = args[0].new_empty(0).cuda()
        return func(empty, *args[1:], **kwargs) is empty

    def move(self, values: Iterable[Any], shed: Callable[[int], None]) -> None:
        """`shed` is given the address of each storage that has been copied to the GPU."""
        for tensor in filter(self.__contains__, values):
            if (raw := self._storages[storage := tensor.untyped_storage()]) is None:
                host = views.storage_bytes(tensor, 0, storage.nbytes())
                raw = self._storages[storage] = host.cuda()
                shed(storage.data_ptr())
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = raw.new_empty(0, dtype=tensor.dtype).set_(raw.untyped_storage(), *place)

    def move_all(self, shed: Callable[[int], None]) -> None:
        self.move(list(self._tensors.values()), shed)
        if self._storages:  # Parameter(tensor) shares its storage, and no hook of torch's sees it.
            self.move(gc.get_objects(), shed)
        self._storages.clear()
