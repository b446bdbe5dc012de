"""The ranks that save or load together. An error on one is raised on all."""

from __future__ import annotations

import os
import pickle
import secrets
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mmweights.errors import CheckpointError, DamageError
from mmweights.store import background
from mmweights.tensors import private

T = TypeVar("T")
_Message = tuple[Any, tuple[int, Exception] | None]  # A value, or a rank and its error.

# What was made for each job. A job is one init_process_group.
_made: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def position() -> tuple[int, int]:
    """This process's rank and the world size."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def _store(purpose: str) -> Any:
    # torchrun's store outlives the workers, and still holds what they left before a restart.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"mmweights/{attempt}/{purpose}"
    return dist.PrefixStore(prefix, private.default_store())  # type: ignore[attr-defined]


def _first_word(key: str, word: str) -> str:
    """What the first rank to ask said under this key. This waits for nobody."""
    try:
        return str(_store("lone").compare_set(key, "", word), "utf-8")
    except RuntimeError:  # The rank that served the store has finished.
        return word


def lone_writer(run: str) -> tuple[str, int, int] | None:
    """Job, rank and call number of a rank that saves without the others, which may save too."""
    rank, world = position()
    if world == 1:
        return None
    made = _made.setdefault(dist.group.WORLD, {})
    if "job" not in made:
        made["job"] = _first_word("job", secrets.token_hex(8))
    made["calls", run] = made.get(("calls", run), 0) + 1
    return made["job"], rank, made["calls", run]


def require_replica(run: Path, writer: tuple[str, int, int], step: Any, sample: int) -> None:
    """One rank's checkpoint may stand for another's only if they hold the same parameters."""
    _, rank, call = writer
    first = _first_word(f"{os.path.realpath(run)}/{step}/{call}", f"{rank} {sample}").split()
    if int(first[0]) != rank and int(first[1]) != sample:
        raise CheckpointError(
            f"cannot save to {run}: ranks {first[0]} and {rank} hold different parameters, so "
            "either's checkpoint would be only part of the model. Pipeline stages must save "
            "together, as in save_flat({f'stage{n}': stage}, ..., group=dist.group.WORLD). "
            "Replicas that save at different times must pass step=."
        )


def _connect(group: Any, ranks: tuple[int, ...]) -> Any:
    name = f"wire/{hash(ranks)}"
    # A second init_process_group may find the same store, with the addresses of the first in it.
    generation = (_store(name).add("arrivals", 1) - 1) // len(ranks)
    store, timeout = _store(f"{name}/{generation}"), private.group_timeout(group)
    try:
        return dist.ProcessGroupGloo(store, dist.get_rank(group), len(ranks), timeout)
    except RuntimeError as error:
        raise CheckpointError(
            "not every rank joined this call. With group= or sharded state, all of them must "
            f"make it: {error}"
        ) from error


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
            made[ranks] = _connect(group, ranks)
        self._wire: Any = made.get(ranks)

    def settle(self, path: Path | None) -> None:
        """Wait for the background save at a path. Ranks wait for all, which share their wire."""
        if self.size > 1:
            self.each(lambda: background.settle(None))
        elif path:
            background.settle(path)

    def exchange(self, offer: Callable[[], Any], answer: Callable[[list[Any]], list[Any]]) -> Any:
        """Every rank makes an offer; the first rank turns all of them into an answer for each."""
        if self.size == 1:
            return answer([offer()])[0]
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
    def _send(self, message: _Message, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        with suppress(RuntimeError):  # The next receive reports it; the others must still hear.
            for tensor in (torch.tensor([len(data)], device="cpu"), data):
                self._wire.send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> _Message:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        try:
            self._wire.recv([size], rank, 0).wait()
            data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
            self._wire.recv([data], rank, 0).wait()
        except RuntimeError as error:
            return None, (rank, CheckpointError(f"lost contact with rank {rank}: {error}"))
        return pickle.loads(data.numpy().data)  # type: ignore[no-any-return]
