"""If a new torch moves one of its private interfaces, the test that names it fails."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
    offload_wrapper,
)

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
    wrapper = wrap(module := nn.PReLU())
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
