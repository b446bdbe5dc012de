"""The ring of pinned slots through which bytes go to and from accelerators.

A thread borrows a slot, queues all the copies of one window, and waits once. Meanwhile other
threads read, hash or write their own slots. Each GPU has one stream for these copies, apart from
training's: its link carries one copy at a time anyway.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from torch import Tensor

from mmweights.store import memory
from mmweights.transfer import devices

SLOT = 16 << 20  # The bytes in a slot.
SLOTS = 8  # The most slots that are kept for reuse.

# A forked child must leave these alone. Freeing pinned memory calls CUDA, which would abort it.
_free_pinned_slots: list[Tensor] = []


@cache
def _copy_stream(gpu: torch.device) -> torch.cuda.Stream:
    """Return the stream that all of the ring's copies for a GPU are queued on."""
    return torch.cuda.Stream(gpu)


class Ring:
    """The slots and streams for one pass over the tensors of some accelerators."""

    def __init__(self, accelerators: set[torch.device]) -> None:
        self._gpus = [device for device in accelerators if device.type == "cuda"]
        # Pinning is slow, so pinned slots last. Other accelerators get plain ones for the pass.
        self._free_slots = _free_pinned_slots if self._gpus else []

    @contextmanager
    def slot(self, size: int) -> Iterator[memoryview]:
        """Yield the first `size` bytes of a slot, which the caller has to itself in the block."""
        try:
            slot = self._free_slots.pop()
        except IndexError:
            slot = self._new_slot()
        try:
            yield memory.view(slot.data_ptr(), SLOT)[:size]
        finally:
            if len(self._free_slots) < SLOTS:
                self._free_slots.append(slot)

    def _new_slot(self) -> Tensor:
        if self._gpus:
            return devices.pinned_empty(self._gpus[0], SLOT)
        return torch.empty(SLOT, dtype=torch.uint8, device="cpu")

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """Put the copies that the block makes on the ring's streams, and wait at its end."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            for gpu in self._gpus:
                stack.enter_context(torch.cuda.device(gpu))
                stack.enter_context(torch.cuda.stream(_copy_stream(gpu)))
            try:
                yield
            finally:  # After an error too, since what is queued may be using a slot.
                wait = devices.mark_streams(self._gpus)
                wait()

    @contextmanager
    def upload_slot(self, size: int) -> Iterator[memoryview]:
        """Yield a slot to queue uploads from. They have arrived when the block ends."""
        with self.slot(size) as data, self.queueing():
            yield data
