"""A load that would not give the saved run is refused before anything changes."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import StepLR

from mmweights import Checkpointer, CheckpointError, CheckpointWarning, load_flat, save_flat
from tests.ranks.launch import launch
from tests.state.resuming import refused
from tests.support import tiny_model, tiny_run, train


def test_an_object_that_was_saved_has_to_be_passed(run):
    model, opt = tiny_run(steps=1)
    save_flat(model, opt, run, extra={"sched": StepLR(opt, 1)})
    both = tiny_run(1)
    with refused(r"(?s)'sched'.*same key.*strict=False", *both):
        load_flat(*both, run)
    with refused("'sched'", *both), Checkpointer(*both, run):
        pass
    assert load_flat(both[0], None, run).step == 1
    with pytest.warns(CheckpointWarning, match="'sched'"), Checkpointer(*both, run, strict=False):
        pass


def test_ties_that_came_apart_are_refused_only_where_they_would_be_trained(run):
    save_flat(*tiny_run(), run)
    model = tiny_model()
    model[4].weight = nn.Parameter(model[0].weight.clone())
    with refused("would train apart", model):
        load_flat(model, torch.optim.AdamW(model.parameters()), run)
    with pytest.warns(CheckpointWarning, match="would train apart"):
        load_flat(model, None, run)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_with_no_state_resumes_only_between_epochs(run, workers):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")

    def build():
        sampler = torch.utils.data.WeightedRandomSampler([1.0] * 6, 6)
        return {"data": loaders.StatefulDataLoader(range(6), 2, None, sampler, num_workers=workers)}

    both, extra = tiny_run(), build()
    batches = iter(extra["data"])
    next(batches)
    with pytest.warns(CheckpointWarning, match="WeightedRandomSampler"):
        save_flat(*both, run, extra=extra)
    with refused("middle of this epoch", *both):
        load_flat(*both, run, extra=build())
    list(batches)
    save_flat(*both, run, extra=extra)
    assert load_flat(*both, run, extra=build()).step == 2


@pytest.mark.parametrize("hooked", [False, True])
def test_a_load_that_matches_no_tensor_is_an_error(run, hooked):
    save_flat(nn.ModuleDict({"old": nn.Linear(2, 2)}), None, run)
    model = nn.ModuleDict({"new": nn.Linear(2, 2)})
    if hooked:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(CheckpointError, match="pass rename="):
        load_flat(model, None, run, strict=False)
    assert load_flat(model, None, run, rename={"old.": "new."}).missing == []


@pytest.mark.parametrize("strict", [True, False])
def test_a_prefix_that_matches_nothing_is_an_error(run, strict):
    model = tiny_model()
    save_flat(model, None, run)
    with refused(r"no saved weight starts with 'ema\.'", model):
        load_flat(model, None, run, strict=strict, rename={"1.": "1.", "ema.": ""})


@pytest.mark.parametrize("place", ["buffer", "integers", "moment", "extra", "array"])
def test_a_cast_that_overflows_is_refused(run, place):
    def build(dtype, large):
        model = nn.Linear(2, 2).to(dtype)
        model.register_buffer("mask", torch.full((2,), torch.finfo(dtype).min, dtype=dtype))
        model.register_buffer("scale", torch.ones(2, dtype=dtype))
        model.register_buffer("count", torch.ones(2, dtype=torch.int64 if large else torch.int16))
        opt = torch.optim.Adagrad(model.parameters())
        extra = {"mean": torch.ones(2, dtype=dtype), "array": torch.ones(2, dtype=dtype).numpy()}
        return model, opt, extra

    model, opt, extra = build(torch.float32, True)
    save_flat(model, opt, run, extra=extra)
    {
        "buffer": model.scale,
        "integers": model.count,
        "moment": opt.state[model.bias]["sum"],
        "extra": extra["mean"],
        "array": extra["array"],
    }[place][1] = 70_000
    save_flat(model, opt, run, extra=extra)
    model, opt, extra = build(torch.float16, False)
    with refused("the value 70000, which torch.(float|int)16 cannot hold", model, opt):
        load_flat(model, opt, run, extra=extra)
    with pytest.warns(CheckpointWarning, match="changed dtype"):
        load_flat(model, opt, run, step=1, extra=extra)
    assert model.mask.isneginf().all() and np.isfinite(extra["array"]).all()


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def _borrow(rank, run):
    model, opt = tiny_run()
    alike = {
        "sched": StepLR(opt, 1),
        "scaler": torch.amp.GradScaler("cpu"),
        "ema": Holder([p.detach().clone() for p in model.parameters()]),
    }
    if rank == 0:
        save_flat(model, opt, run, extra=alike)
        save_flat(model, opt, run, extra={"files": Holder([0, 2])})
    dist.barrier()
    load_flat(model, opt, run, step=1, extra=alike, rng=False)
    files = Holder([1, 3])
    with refused(r"as another rank had it: extra\.files.*group=", model):
        load_flat(model, opt, run, extra={"files": files}, rng=False, group=dist.group.WORLD)
    return files.value


def test_another_ranks_data_is_refused_and_what_all_ranks_share_is_not(run):
    assert launch(2, _borrow, run) == [[1, 3], [1, 3]]


class Dealt(torch.optim.Optimizer):
    """Keeps each parameter's state on one rank, as distributed Muon does."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"][dist.get_rank() :: 2]:
            self.state[parameter]["momentum"] = parameter.grad.clone()


def _deal(rank, run):
    model = tiny_model()
    opt = Dealt(model.parameters())
    train(model, opt)
    save_flat(model, opt, run, step=1, group=dist.group.WORLD)
    if rank == 0:
        save_flat(model, opt, run, step=2)
    dist.barrier()
    again = Dealt(model.parameters())
    with refused(r"Rank 0 saved alone.*no state for 1\.weight, 2\.weight", model):
        load_flat(model, again, run, rng=False)
    load_flat(model, again, run, step=1)
    return [*map(id, again.state)] == [*map(id, opt.state)]


def test_state_that_only_other_ranks_had_is_not_lost_unnamed(run):
    assert launch(2, _deal, run) == [True, True]


def test_a_plain_data_loader_is_told_what_to_use(run):
    extra = {"loader": torch.utils.data.DataLoader(range(4))}
    with pytest.raises(CheckpointError, match="StatefulDataLoader"):
        save_flat(tiny_model(), None, run, extra=extra)
