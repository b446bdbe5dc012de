"""Saved tensors that belong on an accelerator, and stay on the host until they are used or kept.

By then their owner has dropped the tensors that they replace, or has only copied from them.
"""

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from mmweights.tensors import layout, private
from mmweights.transfer import copies, views


@dataclass
class _Home:
    """Where a storage belongs, and its bytes there once they have moved."""

    device: torch.device
    moved: Tensor | None = None


@cache
def can_move_to(device: torch.device) -> bool:
    """Return whether torch lets a tensor on the host be given memory on a device."""
    try:
        torch.empty(0, device="cpu").data = torch.empty(0, device=device)
    except RuntimeError:
        return False
    return True


class Postponed:
    """The tensors of one load whose move has been put off. It keeps none of them alive.

    A storage is what is postponed, so `in` is also true of any view of such a tensor.
    """

    def __init__(self) -> None:
        self._tensors = WeakValueDictionary[int, Tensor]()  # By id.
        self._homes = WeakKeyDictionary[UntypedStorage, _Home]()

    def add(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Note that a tensor on the host belongs on a device, and return the tensor."""
        self._tensors[id(tensor)] = tensor
        self._homes.setdefault(tensor.untyped_storage(), _Home(device))
        return tensor

    def __contains__(self, value: Any) -> bool:
        return (
            bool(self._homes)
            and private.is_ordinary(type(value))
            and layout.is_strided(value)
            and value.untyped_storage() in self._homes
        )

    def device_of(self, tensor: Tensor) -> torch.device:
        """Return the device that a postponed tensor belongs on."""
        return self._homes[tensor.untyped_storage()].device

    def is_unchanged_by(self, func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        """Return whether a call would return its tensor as it is, were that on its device."""
        if func not in (Tensor.to, Tensor.cuda) or "memory_format" in kwargs:
            return False
        if args[0] not in self:
            return False
        stand_in = args[0].new_empty(0, device=self.device_of(args[0]))
        return func(stand_in, *args[1:], **kwargs) is stand_in

    def move(self, values: Iterable[Any], drop_pages: Callable[[int], None]) -> None:
        """Move to their devices, in place, those of some values that are postponed tensors.

        `drop_pages` is given the address of each storage that has been copied to its device.
        """
        moving = []
        uploads = []
        for value in values:
            if value not in self:
                continue
            storage = value.untyped_storage()
            home = self._homes[storage]
            if home.moved is None:
                home.moved = torch.empty(storage.nbytes(), dtype=torch.uint8, device=home.device)
                uploads.append((views.storage_bytes(value, 0, storage.nbytes()), home.moved))
            moving.append((value, home.moved))
        if uploads:
            copies.upload(uploads, lambda source: drop_pages(source.data_ptr()))
        for tensor, moved in moving:
            offset = tensor.storage_offset()
            view = moved.new_empty(0, dtype=tensor.dtype)
            tensor.data = view.set_(moved.untyped_storage(), offset, tensor.shape, tensor.stride())

    def move_all(self, drop_pages: Callable[[int], None]) -> None:
        """Move every postponed tensor that somebody has kept."""
        self.move(list(self._tensors.values()), drop_pages)
        # A storage that is still alive has a tensor that was never added: Parameter(tensor) shares
        # its storage, and no hook of torch's sees it.
        if self._homes:
            self.move(gc.get_objects(), drop_pages)
        self._homes.clear()
