"""The values of the few fake tensors that can decide a shape or a branch.

Masks, lengths, indices and counters are small and do not depend on the weights, so they are
computed for real, on the side. Values belong to storages, which makes views cost nothing.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
from torch import Tensor, UntypedStorage

from mmweights.fit import private
from mmweights.format import containers
from mmweights.tensors.layout import tensors_in

# The most memory that values take: for one storage of each kind, and for all.
_MAX_INTEGER_BYTES = 16 << 20
_MAX_FLOAT_BYTES = 256 << 10
_MAX_TOTAL_BYTES = 128 << 20
# Operations whose names begin so give a tensor no values.
_UNINITIALISED = ("empty", "new_empty", "resize", "set_")


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """Return an operation's arguments or result with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    return containers.map_children(value, lambda child: map_tensors(child, function))


class Values:
    """The real storages that stand behind some fake ones. Each lasts as long as its fake."""

    def __init__(self) -> None:
        self._computed: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()
        self._borrowed: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()
        self._computed_bytes = 0

    def borrow(self, fake: Tensor, real: Tensor) -> None:
        """Read a fake tensor's values from one of the user's, which is never written to."""
        self._borrowed[fake.untyped_storage()] = real.untyped_storage()

    def is_borrowed(self, fake: Tensor) -> bool:
        return fake.untyped_storage() in self._borrowed

    def knows(self, fake: Tensor) -> bool:
        """Return whether a fake tensor has values, computed or borrowed."""
        return fake.untyped_storage() in self._computed or self.is_borrowed(fake)

    def forget(self, fake: Tensor) -> None:
        """Drop the values that were computed for a fake tensor's storage."""
        self._computed.pop(fake.untyped_storage(), None)

    def read(self, fake: Tensor) -> Tensor:
        """Return a real tensor on the CPU, with a fake one's values or else with stand-ins."""
        fake_storage = fake.untyped_storage()
        dtype = fake.dtype
        offset = fake.storage_offset()
        shape = fake.shape
        strides = fake.stride()
        storage = self._computed.get(fake_storage, self._borrowed.get(fake_storage))
        with private.for_real():
            if storage is None:
                return torch.full((), _stand_in(dtype), dtype=dtype, device="cpu").expand(shape)
            empty = torch.empty(0, dtype=dtype, device=storage.device)
            return empty.set_(storage, offset, shape, strides).cpu()

    def write(self, fake: Tensor, real: Tensor | float) -> None:
        """Give a new fake tensor the values of a real one, or one value throughout."""
        fake_storage = fake.untyped_storage()
        size = fake_storage.nbytes()
        with private.for_real():
            storage = UntypedStorage(size, device="cpu")
        self._computed[fake_storage] = storage
        self._count_bytes(size)
        finalize(storage, self._count_bytes, -size)
        target = self.read(fake)
        with private.for_real():
            if isinstance(real, Tensor):
                target.copy_(real)
            else:
                target.fill_(real)

    def _count_bytes(self, added: int) -> None:
        self._computed_bytes += added

    def compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation for real on the values of its fake arguments, and return the result."""
        args, kwargs = map_tensors((args, kwargs), self.read)
        # Not on the user's device, and not from the user's generator.
        overrides = {"device": torch.device("cpu"), "pin_memory": False, "generator": None}
        kwargs = {name: overrides.get(name, value) for name, value in kwargs.items()}
        with private.for_real():
            return op(*args, **kwargs)

    def follow(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Do for real what an operation has just done to fake tensors, where that is cheap."""
        inputs = tensors_in((args, kwargs))
        outputs = tensors_in(result)
        if any(tensor.layout is not torch.strided for tensor in inputs + outputs):
            return
        input_storages = {tensor.untyped_storage() for tensor in inputs}
        new_outputs = {
            position: tensor
            for position, tensor in enumerate(outputs)
            if tensor.untyped_storage() not in input_storages
        }
        written = private.written_by(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags or not (new_outputs or written):
            return  # It only makes views.
        can_compute = (
            op.namespace == "aten"
            and not op.__name__.startswith(_UNINITIALISED)
            and all(map(self.knows, inputs))
            and all(map(self._has_room_for, new_outputs.values()))
            and not any(map(self.is_borrowed, written))
        )
        if not (can_compute and self._try_to_compute(op, args, kwargs, new_outputs)):
            self._do_without_values(op, written, list(new_outputs.values()))

    def _has_room_for(self, fake: Tensor) -> bool:
        """Return whether a fake tensor is small enough to be given values."""
        limit = _MAX_FLOAT_BYTES if fake.is_floating_point() else _MAX_INTEGER_BYTES
        room = max(_MAX_TOTAL_BYTES - self._computed_bytes, fake.element_size())
        return fake.untyped_storage().nbytes() <= min(limit, room) and fake.device.type != "meta"

    def _try_to_compute(
        self, op: Any, args: Any, kwargs: dict[str, Any], new_outputs: dict[int, Tensor]
    ) -> bool:
        """Give an operation's outputs, by position, their values. Return False if that fails."""
        try:
            real_outputs = tensors_in(self.compute(op, args, kwargs))
        except (RuntimeError, IndexError):
            return False  # The CPU has no such kernel, or a stand-in was out of range.
        for position, tensor in new_outputs.items():
            self.write(tensor, real_outputs[position])
        return True

    def _do_without_values(self, op: Any, written: list[Tensor], new_outputs: list[Tensor]) -> None:
        """Account for an operation that was not done for real."""
        for tensor in written:
            # A flag stays as it was: otherwise GradScaler would find an overflow in every step.
            if tensor.numel() > 1:
                self.forget(tensor)
        for tensor in new_outputs:
            # A loss or a norm gets a value, so that isfinite and isnan agree about it.
            if tensor.ndim == 0:
                is_all = op is torch.ops.aten.all.default
                self.write(tensor, True if is_all else _stand_in(tensor.dtype))


def _stand_in(dtype: torch.dtype) -> float:
    """Return what an unknown value is taken to be: False, or else 1, which can be divided by."""
    return False if dtype is torch.bool else 1
