"""What is used of torch.distributed that torch does not make public. Each use has a test."""

from typing import Any

import torch


def default_store() -> Any:
    """Return the key-value store through which the default process group was set up."""
    return torch.distributed.distributed_c10d._get_default_store()


def group_timeout(group: Any) -> Any:
    """Return the timeout that the user gave a process group, or torch's default."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, RuntimeError, IndexError):
        return torch.distributed.default_pg_timeout


def split_factor(placement: Any) -> int:
    """Return how many parts a dimension was in before a _StridedShard cut them, or else 1."""
    from torch.distributed.tensor import Shard

    # No default for other kinds: if torch renamed this, shards would land in the wrong places.
    return 1 if type(placement) is Shard else int(placement.split_factor)
