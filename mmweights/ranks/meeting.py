"""Let ranks find each other in a store that still holds what earlier attempts left there.

torchrun's store outlives the workers, and nodes do not agree on how often they have restarted.
So nothing is counted: each rank shows a token that no earlier attempt can have answered.

1. Each rank but the first puts its token under "here/RANK".
2. The first rank answers under that token, with a token of its own. That names the meeting.
3. The other rank confirms under "MEETING/RANK".
"""

import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mmweights.ranks import private


def store(purpose: str) -> Any:
    """Return the part of the default store that mmweights uses for one purpose."""
    return dist.PrefixStore(f"mmweights/{purpose}", private.default_store())  # type: ignore[attr-defined]


def meet(name: str, rank: int, size: int, timeout: timedelta) -> Any:
    """Return a part of the store that is new, and the same for all ranks."""
    shared = store(name)
    meeting = _host(shared, size, timeout) if rank == 0 else _join(shared, rank, timeout)
    return store(f"{name}/{meeting}/met")


def _host(shared: Any, size: int, timeout: timedelta) -> str:
    """Answer the other ranks until all have confirmed, and return the meeting's token."""
    meeting = secrets.token_hex(8)
    unconfirmed = set(range(1, size))

    def answer_all() -> bool:
        for rank in sorted(unconfirmed):
            if shared.check([f"{meeting}/{rank}"]):
                unconfirmed.remove(rank)
            elif shared.check([f"here/{rank}"]):
                # This may be an earlier attempt's token, so it is read again each time.
                token = shared.get(f"here/{rank}").decode()
                shared.set(token, meeting)
        return not unconfirmed

    _poll(answer_all, timeout)
    return meeting


def _join(shared: Any, rank: int, timeout: timedelta) -> str:
    """Ask the first rank for the meeting's token, confirm it, and return it."""
    token = secrets.token_hex(8)
    shared.set(f"here/{rank}", token)
    _poll(lambda: shared.check([token]), timeout)
    meeting: str = shared.get(token).decode()
    shared.set(f"{meeting}/{rank}", "")
    return meeting


def _poll(is_done: Callable[[], bool], timeout: timedelta) -> None:
    """Call `is_done` until it returns True, less and less often."""
    began = time.monotonic()
    while not is_done():
        waited = time.monotonic() - began
        if waited > timeout.total_seconds():
            raise RuntimeError(f"waited for {timeout}")
        time.sleep(min(0.002 + waited / 10, 0.5))
