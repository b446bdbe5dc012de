"""How ranks find each other in a store that still holds what earlier attempts left there.

torchrun's store outlives the workers, and nodes do not agree on how often they have restarted.
So nothing is counted: each rank shows a token that no earlier attempt can have answered.
"""

import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mmweights.ranks import private


def store(purpose: str) -> Any:
    return dist.PrefixStore(f"mmweights/{purpose}", private.default_store())  # type: ignore[attr-defined]


def meet(name: str, rank: int, size: int, timeout: timedelta) -> Any:
    """Return a part of the store that is new, and the same for all ranks."""
    shared, token = store(name), secrets.token_hex(8)
    if rank:
        shared.set(f"here/{rank}", token)
        _poll(lambda: shared.check([token]), timeout)
        token = shared.get(token).decode()
        shared.set(f"{token}/{rank}", "")
    else:
        waiting = set(range(1, size))

        def answer() -> bool:
            for other in sorted(waiting):
                if shared.check([f"{token}/{other}"]):
                    waiting.remove(other)
                elif shared.check([f"here/{other}"]):
                    shared.set(shared.get(f"here/{other}").decode(), token)
            return not waiting

        _poll(answer, timeout)
    return store(f"{name}/{token}/met")


def _poll(done: Callable[[], bool], timeout: timedelta) -> None:
    began = time.monotonic()
    while not done():
        if (waited := time.monotonic() - began) > timeout.total_seconds():
            raise RuntimeError(f"waited for {timeout}")
        time.sleep(min(0.002 + waited / 10, 0.5))
