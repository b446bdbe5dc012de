"""When each storage was allocated and freed, and from that the peak."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["weights", "gradients", "optimizer", "activations"]


@dataclass(eq=False)
class _Allocation:
    device: torch.device
    size: int = 0
    kind: Kind = "activations"  # What it is for shows only later, as when it becomes a gradient.


class Ledger:
    def __init__(self) -> None:
        self._live: dict[int, _Allocation] = {}
        self._changes: list[tuple[_Allocation, int]] = []
        self._start = 0

    def see(self, tensor: Tensor) -> None:
        """Record a tensor's storage, if it is new or has been resized."""
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._live:
            self._live[key] = _Allocation(tensor.device)
            # Torch keeps a storage's Python object alive for as long as the storage itself.
            weakref.finalize(storage, self._free, key)
        self._resize(self._live[key], storage.nbytes())

    def _free(self, key: int) -> None:
        self._resize(self._live.pop(key), 0)

    def _resize(self, allocation: _Allocation, size: int) -> None:
        if size != allocation.size:
            self._changes.append((allocation, size - allocation.size))
            allocation.size = size

    def label(self, tensors: Iterable[Tensor], kind: Kind) -> None:
        for tensor in tensors:
            allocation = self._live.get(id(tensor.untyped_storage()))
            if allocation and allocation.kind != "weights":
                allocation.kind = kind

    def start(self) -> None:
        """Look for the peak from here on."""
        self._start = len(self._changes)

    def peak(self) -> tuple[torch.device, Counter[Kind]]:
        """The fullest accelerator, or else the CPU, and what it held when it was fullest."""
        changes = self._changes[:]
        held: Counter[torch.device] = Counter()
        best, device, end = (False, 0), torch.device("cpu"), 0
        for count, (allocation, change) in enumerate(changes, 1):
            held[allocation.device] += change
            rank = allocation.device.type != "cpu", held[allocation.device]
            if count >= self._start and rank > best and allocation.device.type != "meta":
                best, device, end = rank, allocation.device, count
        split: Counter[Kind] = Counter()
        for allocation, change in changes[:end]:
            if allocation.device == device:
                split[allocation.kind] += change
        return device, split
