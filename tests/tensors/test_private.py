"""If a new torch moves one of its private interfaces, the test that names it fails."""

import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
    offload_wrapper,
)

from mmweights.tensors import private


@pytest.fixture
def group():
    timeout = timedelta(seconds=77)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        nn.parallel.DistributedDataParallel,
        lambda module: torch.compile(module, backend="eager"),
        checkpoint_wrapper,
        offload_wrapper,
    ],
)
def test_each_wrapper_holds_its_module_where_we_look(group, wrap):
    wrapper = wrap(module := nn.PReLU())
    attribute, shown = private.wrapper_attribute(type(wrapper))
    assert getattr(wrapper, attribute) is module
    assert list(wrapper.state_dict()) == [f"{attribute}.weight" if shown else "weight"]
    assert private.wrapper_attribute(nn.PReLU) is None


def test_a_modules_own_parts_are_listed():
    module, child = nn.Linear(2, 2, bias=False), nn.ReLU()
    module.first = module.second = child
    module.register_buffer("unset", None)
    module.register_buffer("passing", torch.ones(1), persistent=False)
    assert private.children(module) == [("first", child), ("second", child)]
    assert list(private.own_parameters(module)) == ["weight"]
    assert private.own_buffers(module) == {"unset": None}


def test_loading_code_is_noticed():
    plain, before, after = (nn.Linear(2, 2) for _ in range(3))
    before.register_load_state_dict_pre_hook(print)
    after.register_load_state_dict_post_hook(print)
    modules = [plain, nn.BatchNorm2d(2), before, nn.LazyLinear(2), after]
    assert [private.sees_loaded_values(m) for m in modules] == [False, False, True, True, False]
    assert [private.has_post_hooks(m) for m in modules] == [False] * 4 + [True]
    assert [private.is_norm(m) for m in modules] == [False, True, False, False, False]


def test_extra_state_has_the_key_that_we_expect():
    class Noting(nn.Module):
        def get_extra_state(self):
            return 1

    assert Noting().state_dict() == {private.EXTRA_STATE: 1}


def test_only_classes_that_intercept_nothing_are_ordinary():
    class Marked(nn.Parameter):
        pass

    class Tagged(torch.Tensor):
        pass

    kinds = [torch.Tensor, nn.Parameter, Marked, Tagged, nn.UninitializedParameter]
    assert [private.is_ordinary(kind) for kind in kinds] == [True, True, True, False, False]


def test_the_version_counts_writes_through_views():
    tensor = torch.zeros(4)
    before = private.version(tensor)
    tensor.sum()
    assert private.version(tensor) == before
    tensor.detach()[1:].add_(1)
    assert private.version(tensor) != before
    with torch.inference_mode():
        assert private.version(torch.zeros(1)) is None


@pytest.mark.parametrize("watched", [False, True])
def test_a_swap_keeps_the_object_its_class_and_its_attributes(watched):
    live = nn.Parameter(torch.empty(2, device="meta"))
    live.note, reference = "kept", weakref.ref(live) if watched else lambda: live
    private.swap(live, other := torch.ones(2, requires_grad=True))
    assert (type(live), live.note, live.tolist()) == (nn.Parameter, "kept", [1, 1])
    assert other.is_meta
    assert reference() is live
    live.sum().backward()
    assert live.grad.tolist() == [1, 1]


def test_a_sparse_tensor_gives_its_parts_uncoalesced():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True)
    assert [part.tolist() for part in private.coo_parts(tensor)] == [[[1, 1]], [2, 3]]


def test_quantized_tensors_are_made_from_their_integers():
    values = torch.tensor([[2], [4]], dtype=torch.int8)
    assert private.quantized(values, 0.5, 2, None).dequantize().tolist() == [[0], [1]]
    scales, zeros = torch.tensor([1.0, 2.0], dtype=torch.float64), torch.tensor([0, 1])
    assert private.quantized(values, scales, zeros, 0).dequantize().tolist() == [[2], [6]]


def test_a_shard_knows_where_it_starts(group):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    tensor = distribute_tensor(torch.ones(2, 3), init_device_mesh("cpu", (1,)), [Shard(0)])
    assert private.shard_start(tensor) == (0, 0)


def test_each_block_goes_to_one_rank_that_holds_it():
    first, second = private.share_out([{0: 100, 1: 100, 2: 1}, {0: 100, 1: 100, 3: 1}])
    assert sorted([*first, *second]) == [0, 1, 2, 3]
    assert (2 in first, 3 in second, len(first)) == (True, True, 2)


def test_the_store_and_the_timeout_of_a_group_are_found(group):
    assert isinstance(private.default_store(), dist.Store)
    assert private.group_timeout(group) == timedelta(seconds=77)
