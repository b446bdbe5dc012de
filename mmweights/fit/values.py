"""The values of the few fake tensors that can decide a shape or a branch.

Masks, lengths, indices and counters are small and do not depend on the weights, so they are
computed for real, on the side. Values belong to storages, which makes views cost nothing.
"""

from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
from torch import Tensor, UntypedStorage

from mmweights.fit import private
from mmweights.tensors.layout import tensors_in

_MOST_INTEGER_BYTES = 16 << 20
_MOST_FLOAT_BYTES = 256 << 10
_MOST_BYTES_IN_ALL = 128 << 20
_UNINITIALISED = ("empty", "new_empty", "resize", "set_")


class Values:
    def __init__(self) -> None:
        self._own: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()
        self._lent: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()
        self._held = 0

    def borrow(self, fake: Tensor, real: Tensor) -> None:
        """Read a fake tensor's values from one of the user's, which is never written to."""
        self._lent[fake.untyped_storage()] = real.untyped_storage()

    def is_borrowed(self, fake: Tensor) -> bool:
        return fake.untyped_storage() in self._lent

    def knows(self, fake: Tensor) -> bool:
        return fake.untyped_storage() in self._own or self.is_borrowed(fake)

    def forget(self, fake: Tensor) -> None:
        self._own.pop(fake.untyped_storage(), None)

    def read(self, fake: Tensor) -> Tensor:
        """A real tensor on the CPU, with a fake one's values or else with stand-ins."""
        key, dtype = fake.untyped_storage(), fake.dtype
        offset, shape, strides = fake.storage_offset(), fake.shape, fake.stride()
        with private.for_real():
            if (storage := self._own.get(key, self._lent.get(key))) is None:
                return torch.full((), _stand_in(dtype), dtype=dtype, device="cpu").expand(shape)
            empty = torch.empty(0, dtype=dtype, device=storage.device)
            return empty.set_(storage, offset, shape, strides).cpu()

    def write(self, fake: Tensor, real: Tensor | float) -> None:
        key = fake.untyped_storage()
        with private.for_real():
            self._own[key] = storage = UntypedStorage(key.nbytes(), device="cpu")
        self._hold(key.nbytes())
        finalize(storage, self._hold, -key.nbytes())
        target = self.read(fake)
        with private.for_real():
            target.copy_(real) if isinstance(real, Tensor) else target.fill_(real)

    def _hold(self, size: int) -> None:
        self._held += size

    def _is_small(self, fake: Tensor) -> bool:
        most = _MOST_FLOAT_BYTES if fake.is_floating_point() else _MOST_INTEGER_BYTES
        room = max(_MOST_BYTES_IN_ALL - self._held, fake.element_size())
        return fake.untyped_storage().nbytes() <= min(most, room) and fake.device.type != "meta"

    def compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = private.tree_map_only(Tensor, self.read, (args, kwargs))
        # Not on the user's device, and not from the user's generator.
        changes = {"device": torch.device("cpu"), "pin_memory": False, "generator": None}
        with private.for_real():
            return op(*args, **{name: changes.get(name, v) for name, v in kwargs.items()})

    def follow(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Do for real what an operation has just done to fake tensors, where that is cheap."""
        inputs, outputs = tensors_in((args, kwargs)), tensors_in(result)
        if any(tensor.layout is not torch.strided for tensor in inputs + outputs):
            return
        old = {tensor.untyped_storage() for tensor in inputs}
        new = {n: t for n, t in enumerate(outputs) if t.untyped_storage() not in old}
        written = private.written_by(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags or not (new or written):
            return
        if (
            not op.__name__.startswith(_UNINITIALISED)
            and op.namespace == "aten"
            and all(map(self.knows, inputs))
            and all(map(self._is_small, new.values()))
            and not any(map(self.is_borrowed, written))
        ):
            try:
                real = tensors_in(self.compute(op, args, kwargs))
            except (RuntimeError, IndexError):
                pass  # The CPU has no such kernel, or a stand-in was out of range.
            else:
                for position, tensor in new.items():
                    self.write(tensor, real[position])
                return
        for tensor in written:
            # A flag stays as it was: otherwise GradScaler would find an overflow in every step.
            if tensor.numel() > 1:
                self.forget(tensor)
        for tensor in new.values():
            # A loss or a norm gets a value, so that isfinite and isnan agree about it.
            if tensor.ndim == 0:
                self.write(tensor, op is torch.ops.aten.all.default or _stand_in(tensor.dtype))


def _stand_in(dtype: torch.dtype) -> float:
    return dtype is not torch.bool  # One, which can be divided by; or False.
