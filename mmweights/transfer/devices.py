"""Put a save or a load in order with the work that is queued on accelerators."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

import torch
from torch import Tensor

_POOL_SIZE = 32  # For each priority, torch hands out this many streams of a GPU, in turn.
_PRIORITIES = (0, -1, -2, -3)


def accelerators_of(tensors: Iterable[Tensor]) -> set[torch.device]:
    """Return the devices, other than the CPU, that some tensors are on."""
    return {tensor.device for tensor in tensors if not tensor.is_cpu}


def by_device(tensors: Mapping[int, Tensor]) -> dict[torch.device, dict[int, Tensor]]:
    """Split a mapping of tensors into one for each device."""
    groups: dict[torch.device, dict[int, Tensor]] = {}
    for key, tensor in tensors.items():
        groups.setdefault(tensor.device, {})[key] = tensor
    return groups


def threads_for(accelerators: Iterable[torch.device], wanted: int) -> int:
    """Return how many threads may copy at once. MPS, for one, takes work from only one."""
    return wanted if all(device.type == "cuda" for device in accelerators) else 1


def wait_for_queued_work(devices: Iterable[torch.device]) -> None:
    """Wait for all streams of these devices, and of any GPU that may be filling host memory."""
    for device in {*devices, *_gpus_in_use()}:
        module = torch.get_device_module(device)
        if device.type == "mps":
            module.synchronize()  # It takes no device, as there is only one.
        else:
            module.synchronize(device)


def _gpus_in_use() -> list[torch.device]:
    """Return the GPUs that hold memory. Waiting for another would start a context on it."""
    if not torch.cuda.is_initialized():
        return []
    try:
        indices = range(torch.cuda.device_count())
        used = [index for index in indices if torch.cuda.memory_reserved(index)]
    except RuntimeError:  # A pluggable allocator, such as RMM, keeps no count.
        used = [torch.cuda.current_device()]
    return [torch.device("cuda", index) for index in used]


def may_be_filling(tensors: Iterable[Tensor]) -> bool:
    """Return whether a GPU may still be copying into one of these, which pinned memory allows."""
    if not torch.cuda.is_initialized():
        return False
    return any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors)


def follow_queued_work(gpus: Iterable[torch.device] = ()) -> None:
    """Make the current stream of these GPUs, and of any in use, wait for their other streams.

    The host does not wait.
    """
    for gpu in {*gpus, *_gpus_in_use()}:
        _follow_other_streams(gpu)


def _follow_other_streams(gpu: torch.device) -> None:
    current = torch.cuda.current_stream(gpu)
    if streams := _all_streams(gpu):
        for stream in streams:
            if stream.stream_id != current.stream_id and not stream.query():
                current.wait_stream(stream)
    elif current.query():
        # Only a wait of the host reaches streams that cannot be listed. It is made only when the
        # current stream is idle, since the host is then not ahead of training.
        torch.cuda.synchronize(gpu)


def hold_other_streams(gpus: Iterable[torch.device]) -> None:
    """Make later work on these GPUs' other streams wait for what the current one has queued."""
    for gpu in gpus:
        current = torch.cuda.current_stream(gpu)
        event = current.record_event()
        for stream in _all_streams(gpu):
            if stream.stream_id != current.stream_id:
                stream.wait_event(event)


@cache
def _all_streams(gpu: torch.device) -> list[torch.cuda.Stream]:
    """Return every stream that torch can hand out for a GPU, or none if they come from no pool."""
    streams = {}
    for priority in _PRIORITIES:  # A GPU that has fewer gives its highest again.
        # Draw more streams than a pool has. If they do not repeat, there is no such pool.
        drawn = (torch.cuda.Stream(gpu, priority) for _ in range(2 * _POOL_SIZE))
        pool = {stream.stream_id: stream for stream in drawn}
        if len(pool) > _POOL_SIZE:
            return []
        streams.update(pool)
    return [torch.cuda.default_stream(gpu), *streams.values()]


def mark_streams(gpus: Iterable[torch.device]) -> Callable[[], None]:
    """Return a function that waits, on any thread, for what the current streams have queued."""
    # A blocking event lets the thread sleep. Any other keeps a core spinning.
    events = [
        torch.cuda.current_stream(gpu).record_event(torch.cuda.Event(blocking=True)) for gpu in gpus
    ]

    def wait() -> None:
        for event in events:
            event.synchronize()

    return wait


def pinned_empty(gpu: torch.device, count: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Return host memory that a GPU can copy to and from while the host goes on."""
    with torch.cuda.device(gpu):  # Pinning must not start a context on GPU 0.
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


def download_later(tensor: Tensor) -> Tensor:
    """Return a host copy of a vector on a GPU. It is complete once the current stream gets here."""
    host = pinned_empty(tensor.device, len(tensor), tensor.dtype)
    return host.copy_(tensor, non_blocking=True)


class QueuedScalar:
    """The value that a tensor of one element has now, taken without waiting for its GPU.

    The wait comes when `float` is called on this object.
    """

    def __init__(self, tensor: Tensor) -> None:
        value = tensor.detach().reshape(1)
        self._value = download_later(value) if value.is_cuda else value.to("cpu", copy=True)
        self._wait = mark_streams([value.device] if value.is_cuda else [])

    def __float__(self) -> float:
        self._wait()
        return float(self._value)
