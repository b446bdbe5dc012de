"""Record when each storage is allocated and freed, and find the peak from that."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Kind = Literal["weights", "gradients", "optimizer", "activations"]


@dataclass(eq=False)
class _Allocation:
    """One storage, from when it is first seen until it is freed."""

    device: torch.device
    size: int = 0
    kind: Kind = "activations"  # What it is for shows only later, as when it becomes a gradient.


class _Change(NamedTuple):
    """One step in the history: a storage was allocated, resized or freed."""

    allocation: _Allocation
    added: int  # In bytes. It is negative when memory is freed.


class Peak(NamedTuple):
    """A device, and the bytes of each kind that it held when it was fullest."""

    device: torch.device
    by_kind: Counter[Kind]

    @property
    def size(self) -> int:
        return self.by_kind.total()


class Ledger:
    """The history of all allocations. It is replayed to find a peak, once their kinds are known."""

    def __init__(self) -> None:
        self._live: dict[int, _Allocation] = {}  # By the id of the storage.
        self._changes: list[_Change] = []
        self._start = 0  # How many changes there had been at the last call of `start`.

    def see(self, tensor: Tensor) -> None:
        """Record a tensor's storage, if it is new or has been resized."""
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._live:
            self._live[key] = _Allocation(tensor.device)
            # Torch keeps a storage's Python object alive for as long as the storage itself.
            weakref.finalize(storage, self._free, key)
        self._resize(self._live[key], storage.nbytes())

    def _free(self, key: int) -> None:
        self._resize(self._live.pop(key), 0)

    def _resize(self, allocation: _Allocation, size: int) -> None:
        if size != allocation.size:
            self._changes.append(_Change(allocation, size - allocation.size))
            allocation.size = size

    def label(self, tensors: Iterable[Tensor], kind: Kind) -> None:
        """Say what these tensors' storages are for. One that holds weights keeps that label."""
        for tensor in tensors:
            allocation = self._live.get(id(tensor.untyped_storage()))
            if allocation and allocation.kind != "weights":
                allocation.kind = kind

    def start(self) -> None:
        """Look for the peak from here on."""
        self._start = len(self._changes)

    def peak(self) -> Peak:
        """Return the peak since `start` of the fullest accelerator, or else of the CPU."""
        changes = self._changes.copy()  # A finalizer may add to the list at any time.
        device, change_count = self._fullest_moment(changes)
        by_kind: Counter[Kind] = Counter()
        for allocation, added in changes[:change_count]:
            if allocation.device == device:
                by_kind[allocation.kind] += added
        return Peak(device, by_kind)

    def _fullest_moment(self, changes: list[_Change]) -> tuple[torch.device, int]:
        """Return the device of the peak, and how many of the changes lead up to it."""
        in_use: Counter[torch.device] = Counter()
        moment = (torch.device("cpu"), 0)
        highest = (False, 0)
        for count, (allocation, added) in enumerate(changes, 1):
            device = allocation.device
            in_use[device] += added
            if count < self._start or device.type == "meta":
                continue
            level = (device.type != "cpu", in_use[device])  # Any accelerator outranks the CPU.
            if level > highest:
                highest = level
                moment = (device, count)
        return moment
