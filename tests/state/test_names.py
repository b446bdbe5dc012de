from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mmweights import load_flat, open_flat, save_flat
from tests.state.resuming import refused
from tests.support import frozen, state_of, tiny_model, tiny_run, train

WRAPPERS = {
    "DataParallel": nn.DataParallel,
    "DDP": nn.parallel.DistributedDataParallel,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "checkpointing": checkpoint_wrapper,
    "stacked": lambda m: torch.compile(nn.DataParallel(checkpoint_wrapper(m)), backend="eager"),
}


@pytest.fixture(params=WRAPPERS)
def wrap(request):
    if request.param == "DDP":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
    return WRAPPERS[request.param]


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("where", ["outside", "inside"])
@pytest.mark.parametrize("wrapped", ["saved", "loaded"])
def test_wrappers_do_not_show_in_names(run, wrap, wrapped, where, hooked):
    def dressed(model, when):
        if hooked:
            model.register_load_state_dict_pre_hook(lambda *args: None)
        if when != wrapped:
            return model
        if where == "outside":
            return wrap(model)
        model[1], model[2] = wrap(model[1]), wrap(model[2])
        return model

    (model, opt), (other, fresh) = tiny_run(0, 2), tiny_run(1)
    saved, live = list(model), list(other)
    save_flat(dressed(model, "saved"), opt, run)
    assert list(open_flat(run)) == list(tiny_model().state_dict())
    load_flat(dressed(other, "loaded"), fresh, run)
    assert state_of(*live, fresh) == state_of(*saved, opt)


def named(**children):
    return nn.Sequential(OrderedDict(children))


def test_a_submodule_that_is_called_module_is_left_alone(run):
    model = named(module=nn.Linear(2, 2))
    save_flat(nn.DataParallel(model), None, run)
    assert list(open_flat(run)) == ["module.weight", "module.bias"]
    other = named(module=nn.Linear(2, 2))
    load_flat(other, None, run)
    assert state_of(other) == state_of(model)
    bare = nn.Linear(2, 2)
    with refused("weight: not in the checkpoint", bare):
        load_flat(bare, None, run)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_new_head_is_left_out_and_listed(run, hooked):
    model = named(body=nn.Linear(4, 4), head=nn.Linear(4, 9), old=nn.PReLU())
    other = named(body=nn.Linear(4, 4), head=nn.Linear(4, 2), new=checkpoint_wrapper(nn.PReLU()))
    if hooked:
        other.register_load_state_dict_pre_hook(lambda *args: None)
    save_flat(model, None, run)
    with refused(r"(?s)head.weight: saved \[9, 4\], model has \[2, 4\].*strict=False", other):
        load_flat(other, None, run)
    head = state_of(other.head)
    loaded = load_flat(other, None, run, strict=False)
    assert sorted(loaded.missing) == ["head.bias", "head.weight", "new.weight"]
    assert sorted(loaded.unexpected) == ["head.bias", "head.weight", "old.weight"]
    assert state_of(other.body, other.head) == state_of(model.body) + head


@pytest.mark.parametrize("rename", [{"": "body."}, lambda name: f"body.{name}"])
def test_weights_and_moments_are_renamed_together(run, rename):
    model, opt = tiny_run(0, 2)
    save_flat(model, opt, run)
    other, fresh = tiny_run(1)
    load_flat(named(body=other), fresh, run, rename=rename)
    assert state_of(other, fresh) == state_of(model, opt)


def test_rename_can_drop_names_and_cannot_merge_them(run):
    model = named(a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    save_flat(model, None, run)
    other = named(a=nn.Linear(2, 2))
    with refused("two saved tensors", other):
        load_flat(other, None, run, rename={"b.": "a."})
    load_flat(other, None, run, rename={"b.": "a.", "a.": None})
    assert state_of(other.a) == state_of(model.b)


def test_weights_load_without_the_optimizer_files(run):
    model, opt = tiny_run(0, 2)
    files = list(save_flat(model, opt, run).path.glob("optimizer-*"))
    assert files
    for file in files:
        file.unlink()
    other = tiny_model(1)
    load_flat(other, None, run)
    assert state_of(other) == state_of(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_load_into_another_precision(run, dtype):
    model, opt = tiny_run()
    train(model, opt)
    save_flat(model, opt, run)
    other = tiny_model(1).to(dtype)
    load_flat(other, None, run)
    assert state_of(other) == state_of(model.to(dtype))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("shape", [(1,), (1, 4), (4,), (4, 3)])
def test_a_size_is_never_broadcast_or_reshaped(run, shape, hooked):
    save_flat(nn.ParameterList([torch.ones(shape), torch.ones(1)]), None, run)
    model = nn.ParameterList([torch.zeros(3, 4), torch.zeros(1)])
    if hooked:
        model.register_load_state_dict_pre_hook(lambda *args: None)
    with refused(r"model has \[3, 4\]", model):
        load_flat(model, None, run)
    load_flat(model, None, run, strict=False)
    assert frozen(model[0]) == frozen(torch.zeros(3, 4))


def test_floats_are_not_cut_to_integers(run):
    save_flat(nn.ParameterList([torch.rand(3)]), None, run)
    model = nn.ParameterList([nn.Parameter(torch.zeros(3, dtype=torch.int8), False)])
    with refused("cannot hold", model):
        load_flat(model, None, run)
