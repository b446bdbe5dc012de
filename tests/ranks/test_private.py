"""If a new torch moves one of its private interfaces, the test that names it fails."""

from datetime import timedelta

import torch
import torch.distributed as dist

from mmweights.ranks import private


def test_a_shard_knows_where_it_starts(group):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    tensor = distribute_tensor(torch.ones(2, 3), init_device_mesh("cpu", (1,)), [Shard(0)])
    assert private.shard_start(tensor) == (0, 0)


def test_the_store_and_the_timeout_of_a_group_are_found(group):
    assert isinstance(private.default_store(), dist.Store)
    assert private.group_timeout(group) == timedelta(seconds=77)
