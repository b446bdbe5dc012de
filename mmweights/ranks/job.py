"""This process's place in a job of torch.distributed. A job is one init_process_group."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch.distributed as dist

_caches: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank and the number of ranks. Outside a job they are 0 and 1."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def world_group() -> Any:
    """Return torch's process group of all ranks, or None outside a job of several."""
    _, world_size = rank_and_world_size()
    return dist.group.WORLD if world_size > 1 else None


def job_cache() -> dict[Hashable, Any]:
    """Return a dict that lasts as long as the present job."""
    return _caches.setdefault(dist.group.WORLD, {})
