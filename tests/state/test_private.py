"""If a new torch moves one of its private interfaces, the test that names it fails."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
    offload_wrapper,
)

from mmweights.format import values
from mmweights.state import private, wrappers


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
    module = nn.PReLU()
    wrapper = wrap(module)
    attribute, shown = wrappers.module_attribute(type(wrapper))
    assert getattr(wrapper, attribute) is module
    assert list(wrapper.state_dict()) == [f"{attribute}.weight" if shown else "weight"]
    assert wrappers.module_attribute(nn.PReLU) is None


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


def test_buffers_that_are_not_persistent_are_listed():
    module = nn.BatchNorm1d(2)
    module.register_buffer("passing", torch.ones(1), persistent=False)
    module.register_buffer("unset", None, persistent=False)
    assert list(private.non_persistent_buffers(module)) == ["passing"]


def test_a_change_in_place_raises_a_tensors_version():
    tensor = torch.ones(2)
    before = private.version_of(tensor)
    tensor.add_(1)
    assert private.version_of(tensor) > before


def test_a_function_outside_the_compiler_is_not_traced():
    seen = []
    look = private.outside_compiler(lambda: seen.append(torch.compiler.is_compiling()))

    @torch.compile(backend="eager")
    def step(value):
        look()
        return value + 1

    step(torch.ones(1))
    assert seen == [False]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loaders_place_in_its_epoch_is_read(workers):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    loader = module.StatefulDataLoader(range(3), num_workers=workers)

    def place():
        state = values.encode(loader.state_dict(), "loader", lambda value, path: ("other",))
        return private.batches_into_epoch(state)

    assert [place() for _ in loader] == [1, 2, 3]
    assert place() == 0
