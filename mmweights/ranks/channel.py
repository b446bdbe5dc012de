"""How the ranks that save or load together talk. An error on one is raised on all."""

from __future__ import annotations

import os
import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from mmweights.errors import CheckpointError, DamageError
from mmweights.ranks import private, shards
from mmweights.store.run import wait_for_saves

_Message = tuple[Any, tuple[int, Exception] | None]  # A value, or a rank and its error.

# What was made for each job. A job is one init_process_group.
_made: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def position() -> tuple[int, int]:
    """This process's rank and the world size."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def job_cache() -> dict[Any, Any]:
    return _made.setdefault(dist.group.WORLD, {})


def store(purpose: str) -> Any:
    # torchrun's store outlives the workers, and still holds what they left before a restart.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"mmweights/{attempt}/{purpose}"
    return dist.PrefixStore(prefix, private.default_store())  # type: ignore[attr-defined]


def _new_group(group: Any, ranks: tuple[int, ...]) -> Any:
    name = f"wire/{hash(ranks)}"
    # A second init_process_group may find the same store, with the addresses of the first in it.
    generation = (store(name).add("arrivals", 1) - 1) // len(ranks)
    meeting, timeout = store(f"{name}/{generation}"), private.group_timeout(group)
    try:
        return dist.ProcessGroupGloo(meeting, dist.get_rank(group), len(ranks), timeout)
    except RuntimeError as error:
        raise CheckpointError(
            "not every rank joined this call. With group= or sharded state, all of them must "
            f"make it: {error}"
        ) from error


def connect(models: Iterable[nn.Module], group: Any) -> Channel | None:
    """None for a call that one process makes alone. Sharded state makes a call collective."""
    if group is None and position()[1] > 1 and shards.any_sharded(models):
        group = dist.group.WORLD
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError("group must be a process group that this rank belongs to")
    return None if group is None or dist.get_world_size(group) == 1 else Channel(group)


@contextmanager
def together(channel: Channel | None, first: bool = False) -> Iterator[None]:
    """Raise an error of any rank's in this block on all of them.

    A call's `first` block waits for the saves in the background, which use the channel too.
    """
    if not channel:
        yield
        return
    try:
        if first:
            wait_for_saves(None)
        yield
    except BaseException as error:
        channel.exchange(partial(_raise, error), list)
    channel.exchange(bool, list)


def _raise(error: BaseException) -> None:
    raise error


class Channel:
    """A gloo group of the library's own, whatever backend training uses.

    So it needs no device memory, a background save cannot race training's collectives, and it
    outlives destroy_process_group.
    """

    def __init__(self, group: Any) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if (ranks := tuple(dist.get_process_group_ranks(group))) not in job_cache():
            job_cache()[ranks] = _new_group(group, ranks)
        self._gloo = job_cache()[ranks]

    def exchange(self, offer: Callable[[], Any], answer: Callable[[list[Any]], list[Any]]) -> Any:
        """Every rank makes an offer; the first rank turns all of them into an answer for each."""
        own: list[BaseException] = []

        def attempt(action: Callable[[], Any]) -> _Message:
            try:
                return action(), None
            except BaseException as error:
                own.append(error)
                return None, (self.rank, self._portable(error))

        message = attempt(offer)
        if self.rank:
            self._send(message, 0)
            result, failure = self._receive(0)
        else:
            messages = [message, *map(self._receive, range(1, self.size))]
            failures = [failure for _, failure in messages if failure]
            # Damage last: falling back to an older checkpoint must not hide another error.
            failure = min(failures, key=lambda f: isinstance(f[1], DamageError), default=None)
            results = None
            if not failure:
                results, failure = attempt(lambda: answer([offered for offered, _ in messages]))
            for rank in range(1, self.size):
                self._send((results and results[rank], failure), rank)
            result = results and results[0]
        # Ctrl-C and sys.exit stay what they are, whatever became of the other ranks.
        if own and failure and (failure[0] == self.rank or not isinstance(own[0], Exception)):
            raise own.pop()
        if failure:
            raise failure[1]
        return result

    def _portable(self, error: BaseException) -> Exception:
        if isinstance(error, OSError) and error.errno:
            return OSError(error.errno, f"{error.strerror} (on rank {self.rank})", error.filename)
        if isinstance(error, CheckpointError):
            return type(error)(f"{error} (on rank {self.rank})")
        return CheckpointError(f"rank {self.rank} failed: {type(error).__name__}: {error}")

    # Pickled as in torch's own object collectives: between ranks only, never to a file.
    def _send(self, message: _Message, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        with suppress(RuntimeError):  # The next receive reports it; the others must still hear.
            for tensor in (torch.tensor([len(data)], device="cpu"), data):
                self._gloo.send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> _Message:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        try:
            self._gloo.recv([size], rank, 0).wait()
            data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
            self._gloo.recv([data], rank, 0).wait()
        except RuntimeError as error:
            return None, (rank, CheckpointError(f"lost contact with rank {rank}: {error}"))
        return pickle.loads(data.numpy().data)  # type: ignore[no-any-return]
