"""A resume has the gradients that the saved run was going to use, and no others."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmweights import CheckpointError, load_flat, save_flat
from mmweights.store.manifests import read_manifest
from tests.ranks.launch import launch
from tests.support import frozen, python, state_of, tiny_run, train

SAVES = {"blocking": {}, "overlapped": {"blocking": False, "overlap": True}}


def backward(model, number):
    tokens = torch.randint(11, (6,), generator=torch.Generator().manual_seed(number))
    model(tokens).square().mean().backward()


def manifest_of(saved):
    saved.wait()
    return read_manifest(saved.path / "manifest.msgpack")


def gradients_of(model):
    return [frozen(parameter.grad) for parameter in model.parameters()]


@pytest.mark.parametrize("saving", SAVES)
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("stop", [2, 3, 5])
def test_a_save_in_the_middle_of_accumulation_resumes_exactly(run, stop, set_to_none, saving):
    def go(model, opt, first, last):
        for number in range(first, last + 1):
            backward(model, number)
            if number % 3 == 0:
                opt.step(), opt.zero_grad(set_to_none)

    straight = tiny_run()
    go(*straight, 1, stop)
    manifest = manifest_of(save_flat(*straight, run, step=stop, **SAVES[saving]))
    assert manifest.version == (1 if stop == 3 else 3)
    expected = gradients_of(straight[0])
    go(*straight, stop + 1, 9)
    resumed = tiny_run(1)
    load_flat(*resumed, run)
    assert gradients_of(resumed[0]) == expected
    go(*resumed, stop + 1, 9)
    assert state_of(*resumed) == state_of(*straight)


@pytest.mark.parametrize("moment", ["after the step", "in a hook before it", "in a hook after it"])
def test_gradients_that_a_step_has_used_are_left_out(run, moment):
    model, opt = tiny_run()
    saves = []

    def save(*_):
        saves.append(save_flat(model, opt, run))

    if moment == "in a hook before it":
        opt.register_step_pre_hook(save)
    elif moment == "in a hook after it":
        opt.register_step_post_hook(save)
    train(model, opt)
    if not saves:
        save()
    assert manifest_of(saves[0]).contents.gradients == {}
    resumed = tiny_run(1)
    load_flat(*resumed, run)
    assert all(parameter.grad is None for parameter in resumed[0].parameters())


def test_so_are_those_of_a_compiled_step_and_of_one_before_the_import(run):
    script = """
import sys, torch
def stepped(compiled):
    model = torch.nn.Linear(2, 2)
    opt = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    (torch.compile(opt.step, backend="eager") if compiled else opt.step)()
    return model, opt
early = stepped(False)
from mmweights import save_flat
save_flat(*early, sys.argv[1])
save_flat(*stepped(True), sys.argv[1])
"""
    python("-c", script, run)
    saved = [read_manifest(path) for path in run.glob("*/manifest.msgpack")]
    assert [manifest.contents.gradients for manifest in saved] == [{}, {}]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_roll_back_clears_the_gradients_that_caused_it(run, set_to_none):
    model, opt = tiny_run(steps=1)
    opt.zero_grad(set_to_none)
    save_flat(model, opt, run)
    expected = gradients_of(model)
    backward(model, 1)
    gradient = model[1].bias.grad
    gradient.fill_(torch.nan)
    load_flat(model, None, run)
    assert model[1].bias.grad.isnan().all()
    load_flat(model, opt, run)
    assert gradients_of(model) == expected
    assert model[1].bias.grad is (None if set_to_none else gradient)


def test_sparse_gradients_and_those_outside_the_model_come_back(run):
    def build():
        model, scale = nn.Embedding(9, 2, sparse=True), nn.Parameter(torch.ones(()))
        return model, torch.optim.SGD([model.weight, scale]), scale

    model, opt, scale = build()
    (model(torch.tensor([1, 4])) * scale).sum().backward()
    save_flat(model, opt, run)
    again, opt, other = build()
    load_flat(again, opt, run)
    assert frozen([again.weight.grad, other.grad]) == frozen([model.weight.grad, scale.grad])


def _accumulate_apart(rank, run):
    model, opt = tiny_run()
    wrapped = nn.parallel.DistributedDataParallel(model)
    with wrapped.no_sync():
        backward(wrapped, rank)
    with pytest.raises(CheckpointError, match="on one rank alone"):
        save_flat(wrapped, opt, run)
    save_flat(wrapped, opt, run, group=dist.group.WORLD)
    resumed = tiny_run(1)
    load_flat(*resumed, run, group=dist.group.WORLD)
    return gradients_of(resumed[0]) == gradients_of(model)


def test_each_rank_gets_its_own_and_no_other_number_of_ranks_gets_any(run):
    assert launch(2, _accumulate_apart, run) == [True, True]
    with pytest.raises(CheckpointError, match=r"Not restored: .*\.grad"):
        load_flat(*tiny_run(), run)


def _accumulate_shards(rank, run):
    from torch.distributed.fsdp import fully_shard

    def build():
        model = nn.Linear(3, 5)
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        return model, torch.optim.AdamW(model.parameters())

    model, opt = build()
    model(torch.ones(3) + rank).square().sum().backward()
    save_flat(model, opt, run)
    resumed = build()
    load_flat(*resumed, run)
    return torch.equal(resumed[0].weight.grad.full_tensor(), model.weight.grad.full_tensor())


def test_sharded_gradients_come_back(run):
    assert launch(2, _accumulate_shards, run) == [True, True]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_head_that_is_idle_after_a_resume_is_stepped_as_it_would_have_been(run, set_to_none):
    def job(path, last):
        torch.manual_seed(0)
        heads = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
        opt = torch.optim.AdamW(heads.parameters())
        for step in range(load_flat(heads, opt, path, missing_ok=True).step + 1, last + 1):
            opt.zero_grad(set_to_none)
            heads[step % 2](torch.randn(8, 4)).square().mean().backward()
            opt.step()
            assert manifest_of(save_flat(heads, opt, path, step=step)).version == 1
        return state_of(heads, opt)

    job(run, 4)
    assert job(run, 6) == job(run.with_name("unbroken"), 6)
