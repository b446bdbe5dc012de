"""A group of several ranks, which talk over gloo."""

from __future__ import annotations

import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import nn

from mmweights.errors import CheckpointError, DamageError
from mmweights.group import ALONE, Group, Result, Value
from mmweights.ranks import meeting, private, shards
from mmweights.ranks.job import job_cache, world_group


def connect(process_group: Any, models: Iterable[nn.Module] = ()) -> Group:
    """Return the group that makes a call. With sharded models, that is all ranks by default."""
    if process_group is None and world_group() is not None and shards.any_sharded(models):
        process_group = world_group()
    if process_group is None:
        return ALONE
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError("group must be a process group that this rank belongs to")
    if dist.get_world_size(process_group) == 1:
        return ALONE
    return GlooGroup.of(process_group, "calls", private.group_timeout(process_group))


class _Connection(NamedTuple):
    """A gloo process group, and its part of the job's store."""

    gloo: Any
    store: Any
    # Gloo's thread lets go of a finished collective a moment after the caller has its result. With
    # the last reference it would need the GIL, and that aborts a process which has begun to exit.
    recent_work: deque[Any]

    def mark_broken(self) -> None:
        with suppress(RuntimeError):
            self.store.set("broken", "")

    def is_broken(self) -> bool:
        try:
            return bool(self.store.check(["broken"]))
        except RuntimeError:  # The rank that served the store has gone, which gloo will report.
            return False


def _open_connection(process_group: Any, name: str, timeout: timedelta) -> _Connection:
    rank = dist.get_rank(process_group)
    size = dist.get_world_size(process_group)
    try:
        store = meeting.meet(name, rank, size, private.group_timeout(process_group))
        gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        return _Connection(gloo, store, deque(maxlen=16))
    except RuntimeError as error:
        raise CheckpointError(
            "not every rank joined this call. With group= or sharded state, all of them must "
            f"make it: {error}"
        ) from error


class _Message(NamedTuple):
    """What a rank sends in one step: a value, or else an error and the rank that it is from."""

    step: str
    value: Any = None
    error: Exception | None = None
    failed_rank: int = 0


class GlooGroup(Group):
    """Ranks with a gloo connection of the library's own, whatever backend training uses.

    So it needs no device memory, a background save cannot race training's collectives, and it
    outlives destroy_process_group.
    """

    def __init__(
        self, process_group: Any, connection: _Connection, timeout: timedelta, cache: dict[Any, Any]
    ) -> None:
        self.rank = dist.get_rank(process_group)
        self.size = dist.get_world_size(process_group)
        self.cache = cache
        self._process_group = process_group
        self._connection = connection
        self._timeout = timeout

    @staticmethod
    def of(process_group: Any, name: str, timeout: timedelta) -> GlooGroup:
        """Return the group of this name. The ranks connect at its first use, or if it broke."""
        ranks = tuple(dist.get_process_group_ranks(process_group))
        connections = job_cache().setdefault(("connections", ranks), {})
        if name not in connections or connections[name].is_broken():
            connections[name] = _open_connection(process_group, f"{name}/{hash(ranks)}", timeout)
        cache = job_cache().setdefault(("cache", ranks), {})
        return GlooGroup(process_group, connections[name], timeout, cache)

    def split(self, name: str, timeout: timedelta | None = None) -> Group:
        return GlooGroup.of(self._process_group, name, timeout or self._timeout)

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        own_error: BaseException | None = None
        try:
            yield
        except BaseException as error:
            own_error = error

        def outcome() -> None:
            if own_error is not None:
                raise own_error

        try:
            self.all_reduce(name, outcome, lambda _: None)
        finally:
            own_error = None  # Its traceback refers to this frame.

    def start_any(self, flags: Sequence[bool]) -> Callable[[], list[bool]]:
        counts = torch.tensor(flags, dtype=torch.int32, device="cpu")
        work = self._connection.gloo.allreduce([counts])
        self._connection.recent_work.append(work)

        def result() -> list[bool]:
            try:
                work.wait()
            except RuntimeError as error:
                raise CheckpointError(f"lost contact with another rank: {error}") from None
            return [count > 0 for count in counts.tolist()]

        return result

    def reduce_scatter(
        self, name: str, compute: Callable[[], Value], reduce: Callable[[list[Value]], list[Result]]
    ) -> Result:
        try:
            message = _Message(name, compute())
        except BaseException as error:
            reply = self._exchange(self._failure(name, error), reduce)
            # Ctrl-C and sys.exit stay what they are, whatever became of the other ranks.
            if reply.failed_rank == self.rank or not isinstance(error, Exception):
                raise
        else:
            reply = self._exchange(message, reduce)
        if reply.error is not None:
            raise reply.error
        return cast(Result, reply.value)

    def _exchange(self, message: _Message, reduce: Callable[[list[Any]], list[Any]]) -> _Message:
        """Send this rank's message to the first rank, and return its reply."""
        if self.rank != 0:
            self._send(message, 0)
            return self._receive(message.step, 0)
        messages = [message]
        for rank in range(1, self.size):
            messages.append(self._receive(message.step, rank))
        if failure := _first_failure(messages):
            return self._reply([failure] * self.size)
        try:
            _require_same_step(messages)
            results = reduce([received.value for received in messages])
        except BaseException as error:
            self._reply([self._failure(message.step, error)] * self.size)
            raise
        return self._reply([_Message(message.step, result) for result in results])

    def _reply(self, replies: list[_Message]) -> _Message:
        """Send each other rank its reply, and return that of the first."""
        for rank in range(1, self.size):
            self._send(replies[rank], rank)
        return replies[0]

    def _failure(self, step: str, error: BaseException) -> _Message:
        return _Message(step, error=_for_other_ranks(error, self.rank), failed_rank=self.rank)

    def _send(self, message: _Message, rank: int) -> None:
        # Pickled as in torch's own object collectives: between ranks only, never to a file.
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        size = torch.tensor([len(data)], device="cpu")
        with suppress(RuntimeError):  # The next receive reports it; the others must still hear.
            self._connection.gloo.send([size], rank, 0).wait()
            self._connection.gloo.send([data], rank, 0).wait()

    def _receive(self, step: str, rank: int) -> _Message:
        began = time.monotonic()
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        try:
            self._connection.gloo.recv([size], rank, 0).wait()
            data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
            self._connection.gloo.recv([data], rank, 0).wait()
        except RuntimeError as error:
            # One timeout closes a gloo group for good. A rank that died is not worth waiting for.
            if time.monotonic() - began > 0.9 * self._timeout.total_seconds():
                self._connection.mark_broken()
            lost = CheckpointError(f"lost contact with rank {rank}: {error}")
            return _Message(step, error=lost, failed_rank=rank)
        return cast(_Message, pickle.loads(data.numpy().data))


def _first_failure(messages: list[_Message]) -> _Message | None:
    """Return the failure that all ranks are to raise, if there is one.

    Damage comes last, so that falling back to an older checkpoint does not hide another error.
    """
    failures = [message for message in messages if message.error is not None]
    return min(failures, key=lambda failure: isinstance(failure.error, DamageError), default=None)


def _require_same_step(messages: list[_Message]) -> None:
    for rank, message in enumerate(messages):
        if message.step != messages[0].step:
            raise CheckpointError(
                f"the ranks are not making the same call: rank 0 is at the step "
                f"{messages[0].step!r}, and rank {rank} at {message.step!r}. All ranks of a group "
                "must save and load in the same order."
            )


def _for_other_ranks(error: BaseException, rank: int) -> Exception:
    """Return a copy of an error that can be pickled, and that says which rank it is from."""
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, f"{error.strerror} (on rank {rank})", error.filename)
    if isinstance(error, CheckpointError):
        *lines, last = error.args
        return type(error)(*lines, f"{last} (on rank {rank})")
    return CheckpointError(f"rank {rank} failed: {type(error).__name__}: {error}")
