"""The ranks that save or load together. An error on one is raised on all."""

from __future__ import annotations

import pickle
import secrets
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mmweights.errors import CheckpointError, DamageError
from mmweights.store import background
from mmweights.tensors import private

T = TypeVar("T")

# What was made for each job. A job is one init_process_group.
_made: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def position() -> tuple[int, int]:
    """This process's rank and the world size."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def lone_writer(run: str) -> tuple[str, int, int] | None:
    """Job, rank and call number of a rank that saves without the others, which may save too."""
    rank, world = position()
    if world == 1:
        return None
    made = _made.setdefault(dist.group.WORLD, {})
    if "job" not in made:  # The first to ask names it; this waits for nobody.
        made["job"] = private.default_store().compare_set("mmweights/job", "", secrets.token_hex(8))
    made["calls", run] = made.get(("calls", run), 0) + 1
    return made["job"].decode(), rank, made["calls", run]


class Team:
    """With no group, a team of one.

    A team talks over a gloo group of its own. So it needs no device memory, a background save
    cannot race training's collectives, and it outlives destroy_process_group.
    """

    def __init__(self, group: Any = None) -> None:
        self.rank, self.size = 0, 1
        if group is None:
            return
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError("group must be a process group that this rank belongs to")
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        ranks = tuple(dist.get_process_group_ranks(group))
        made = _made.setdefault(dist.group.WORLD, {})
        if self.size > 1 and ranks not in made:
            store = dist.PrefixStore(f"mmweights/{hash(ranks)}", private.default_store())
            timeout = private.group_timeout(group)
            made[ranks] = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
        self._wire = made.get(ranks)

    def settle(self, path: Path) -> None:
        """Wait for the background save at a path, or for any: they share the team's wire."""
        self.each(lambda: background.settle(path if self.size == 1 else None))

    def exchange(self, offer: Callable[[], Any], answer: Callable[[list[Any]], list[Any]]) -> Any:
        """Every rank makes an offer; the first rank turns all of them into an answer for each."""
        if self.size == 1:
            return answer([offer()])[0]
        own: BaseException | None = None
        try:
            message = (offer(), None)
        except BaseException as error:
            own, message = error, (None, (self.rank, self._portable(error)))
        try:
            if self.rank:
                self._send(message, 0)
                result, failure = self._receive(0)
            else:
                messages = [message, *map(self._receive, range(1, self.size))]
                failures = [failure for _, failure in messages if failure]
                # Damage first: then all fall back to the same older checkpoint.
                failure = min(failures, key=lambda f: type(f[1]) is not DamageError, default=None)
                results = [None] * self.size
                if not failure:
                    try:
                        results = answer([offered for offered, _ in messages])
                    except BaseException as error:
                        own, failure = error, (0, self._portable(error))
                for rank in range(1, self.size):
                    self._send((results[rank], failure), rank)
                result = results[0]
        except RuntimeError as error:
            raise CheckpointError(f"lost contact with another rank: {error}") from error
        if failure:
            raise own if own and failure[0] == self.rank else failure[1]
        return result

    def each(self, action: Callable[[], T]) -> T:
        results: list[T] = []
        self.exchange(lambda: results.append(action()), lambda offers: offers)
        return results[0]

    def lead(self, action: Callable[[], T]) -> T:
        return self.exchange(lambda: None, lambda _: [action()] * self.size)  # type: ignore[no-any-return]

    def _portable(self, error: BaseException) -> Exception:
        if isinstance(error, OSError) and error.errno:
            return OSError(error.errno, f"{error.strerror} (on rank {self.rank})", error.filename)
        if isinstance(error, CheckpointError):
            return type(error)(f"{error} (on rank {self.rank})")
        return CheckpointError(f"rank {self.rank} failed: {type(error).__name__}: {error}")

    # Pickled as in torch's own object collectives: between ranks only, never to a file.
    def _send(self, message: Any, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)], device="cpu"), data):
            self._wire.send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._wire.recv([size], rank, 0).wait()
        data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self._wire.recv([data], rank, 0).wait()
        return pickle.loads(data.numpy().data)
