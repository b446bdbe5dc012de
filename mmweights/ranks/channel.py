"""How the ranks that save or load together talk. An error on one is raised on all."""

from __future__ import annotations

import pickle
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from mmweights.errors import CheckpointError, DamageError
from mmweights.ranks import meeting, private, shards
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


def _is_broken(own_store: Any) -> bool:
    try:
        return bool(own_store.check(["broken"]))
    except RuntimeError:  # The rank that served the store has gone, which gloo will report.
        return False


def _new_group(group: Any, ranks: tuple[int, ...], purpose: str, patience: Any) -> tuple[Any, Any]:
    """A gloo group, and its part of the store."""
    rank, timeout = dist.get_rank(group), private.group_timeout(group)
    try:
        own = meeting.meet(f"{purpose}/{hash(ranks)}", rank, len(ranks), timeout)
        return dist.ProcessGroupGloo(own, rank, len(ranks), patience), own
    except RuntimeError as error:
        raise CheckpointError(
            "not every rank joined this call. With group= or sharded state, all of them must "
            f"make it: {error}"
        ) from error


def everyone() -> Any:
    """The group of all ranks, or None outside a job of several."""
    return dist.group.WORLD if position()[1] > 1 else None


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

    def __init__(self, group: Any, purpose: str = "channel", timeout: Any = None) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._group, self._timeout = group, timeout or private.group_timeout(group)
        self.ranks = ranks = tuple(dist.get_process_group_ranks(group))
        if (key := (purpose, ranks)) not in job_cache() or _is_broken(job_cache()[key][1]):
            job_cache()[key] = _new_group(group, ranks, purpose, self._timeout)
        self._gloo, self._store = job_cache()[key]

    def beside(self, purpose: str, timeout: Any = None) -> Channel:
        """Another between the same ranks, for talk that may cross this one's."""
        return Channel(self._group, purpose, timeout)

    def any_of(self, flags: Sequence[bool]) -> Callable[[], list[bool]]:
        """Begin to find which flags any rank has set. The function returned waits for that."""
        values = torch.tensor(flags, dtype=torch.int32, device="cpu")
        work = self._gloo.allreduce([values])

        def result() -> list[bool]:
            try:
                work.wait()
            except RuntimeError as error:
                raise CheckpointError(f"lost contact with another rank: {error}") from None
            return list(map(bool, values.tolist()))

        return result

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
            *lines, last = error.args
            return type(error)(*lines, f"{last} (on rank {self.rank})")
        return CheckpointError(f"rank {self.rank} failed: {type(error).__name__}: {error}")

    # Pickled as in torch's own object collectives: between ranks only, never to a file.
    def _send(self, message: _Message, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        with suppress(RuntimeError):  # The next receive reports it; the others must still hear.
            for tensor in (torch.tensor([len(data)], device="cpu"), data):
                self._gloo.send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> _Message:
        size, began = torch.zeros(1, dtype=torch.int64, device="cpu"), time.monotonic()
        try:
            self._gloo.recv([size], rank, 0).wait()
            data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
            self._gloo.recv([data], rank, 0).wait()
        except RuntimeError as error:
            # One timeout closes a gloo group for good. A rank that died is not worth waiting for.
            if time.monotonic() - began > 0.9 * self._timeout.total_seconds():
                with suppress(RuntimeError):
                    self._store.set("broken", "")
            return None, (rank, CheckpointError(f"lost contact with rank {rank}: {error}"))
        return pickle.loads(data.numpy().data)  # type: ignore[no-any-return]
