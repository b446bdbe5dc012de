"""If a new torch moves one of its private interfaces, the test that names it fails."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from mmweights.ranks import private


def test_a_strided_shard_says_what_it_strides_over():
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    assert [private.split_factor(p) for p in (Shard(0), _StridedShard(0, split_factor=3))] == [1, 3]


def test_the_store_and_the_timeout_of_a_group_are_found(group):
    assert isinstance(private.default_store(), dist.Store)
    assert private.group_timeout(group) == timedelta(seconds=77)


def test_a_strided_shard_that_does_not_say_so_is_not_taken_for_a_plain_one():
    with pytest.raises(AttributeError):
        private.split_factor(SimpleNamespace(dim=0))
