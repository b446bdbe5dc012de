import dataclasses
import enum
import multiprocessing
import random
import sys
from argparse import Namespace
from collections import Counter, namedtuple
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lrs
from torch.optim import swa_utils
from torch.utils.data import DataLoader

from mmweights import CheckpointError, CheckpointWarning, load_flat, save_flat
from tests.state.resuming import assert_exact, held_from, refused
from tests.support import frozen, state_of, steps_in, tiny_run, train

SCHEDULERS = {
    "ChainedScheduler": lambda o: lrs.ChainedScheduler([lrs.LinearLR(o), lrs.StepLR(o, 2)]),
    "ConstantLR": lambda o: lrs.ConstantLR(o, total_iters=4),
    "CosineAnnealingLR": lambda o: lrs.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: lrs.CyclicLR(o, 0.001, 0.1, 2, mode="exp_range", gamma=0.9),
    "ExponentialLR": lambda o: lrs.ExponentialLR(o, 0.9),
    "LambdaLR": lambda o: lrs.LambdaLR(o, lambda n: np.cos(n / 10)),
    "LinearLR": lrs.LinearLR,
    "MultiplicativeLR": lambda o: lrs.MultiplicativeLR(o, lambda n: 0.9),
    "MultiStepLR": lambda o: lrs.MultiStepLR(o, [2, 4, 4]),
    "OneCycleLR": lambda o: lrs.OneCycleLR(o, 0.1, total_steps=10),
    "PolynomialLR": lambda o: lrs.PolynomialLR(o, 8, 2),
    "ReduceLROnPlateau": lambda o: lrs.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.StepLR(o, 1)], [4]),
    "StepLR": lambda o: lrs.StepLR(o, 2),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.1, 5),
}


def test_every_scheduler_of_torch_is_tried():
    assert set(lrs.__all__) - {"LRScheduler"} <= set(SCHEDULERS)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_continues_bit_for_bit(run, name):
    def build(seed):
        model, opt = tiny_run(seed)
        return model, opt, {"sched": SCHEDULERS[name](opt)}

    def step(model, opt, extra):
        train(model, opt)
        extra["sched"].step(*[1.0] * (name == "ReduceLROnPlateau"))

    assert_exact(run, build, step)


def test_another_scheduler_is_refused(run):
    model, opt = tiny_run()
    save_flat(model, opt, run, extra={"sched": lrs.StepLR(opt, 2)})
    model, opt = tiny_run(1)
    other = lrs.LinearLR(opt)
    with refused("saved StepLR, given LinearLR", model, opt, other):
        load_flat(model, opt, run, extra={"sched": other})


def test_a_scaler_and_an_average_continue_bit_for_bit(run):
    def build(seed):
        model, opt = tiny_run(seed)
        ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
        return model, opt, {"scaler": torch.amp.GradScaler("cpu", growth_interval=2), "ema": ema}

    def step(model, opt, extra):
        opt.zero_grad()
        extra["scaler"].scale(model(torch.randint(11, (6,))).square().mean()).backward()
        extra["scaler"].step(opt)
        extra["scaler"].update()
        extra["ema"].update_parameters(model)

    assert_exact(run, build, step)


class Shadow:
    """An average that is no module, and keeps the tensors that it is given."""

    def __init__(self):
        self.values = [torch.randn(10_000)]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def test_an_object_may_keep_the_tensors_that_it_is_given(run):
    def step(model, opt, extra):
        extra["ema"].values[0].lerp_(torch.randn(10_000), 0.1)

    assert_exact(run, lambda seed: (*tiny_run(seed), {"ema": Shadow()}), step)


def test_global_and_given_generators_continue(run):
    kinds = [np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64]

    def build(seed):
        random.seed(seed)
        np.random.seed(seed)
        extra = {"numpy": [np.random.Generator(kind(seed)) for kind in kinds]}
        extra.update(legacy=np.random.RandomState(seed), python=random.Random(seed))
        return *tiny_run(seed), {**extra, "torch": torch.Generator().manual_seed(seed)}

    def step(model, opt, extra):
        drawn = [g.normal() for g in (*extra["numpy"], extra["legacy"], np.random)]
        drawn += [g.gauss(0, 1) for g in (random, extra["python"])]
        return drawn + [torch.randn(3, generator=g) for g in (None, extra["torch"])]

    assert_exact(run, build, step)


@pytest.mark.parametrize(
    ("with_opt", "rng", "restored"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_generators_are_restored_with_an_optimizer_unless_told(run, with_opt, rng, restored):
    model, opt = tiny_run()
    save_flat(model, opt, run)
    first = torch.rand(4)
    load_flat(model, opt if with_opt else None, run, rng=rng)
    assert torch.equal(torch.rand(4), first) == restored


def test_an_object_that_is_not_passed_again_is_named(run):
    model, opt = tiny_run()
    save_flat(model, opt, run, extra={"sched": lrs.StepLR(opt, 2)})
    with pytest.warns(CheckpointWarning, match="'sched'"):
        assert load_flat(model, opt, run, strict=False).unexpected == ["extra.sched"]


def test_an_object_that_was_never_saved_is_refused(run):
    save_flat(*tiny_run(), run)
    model, opt = tiny_run(1)
    with refused("extra.ema: not in the checkpoint", model):
        load_flat(model, opt, run, extra={"ema": Shadow()})


def test_plain_values_come_back_with_their_types(run):
    extra = {
        "numpy": [np.float32(0.1), np.int64(3), np.bool_(True), np.arange(6).reshape(2, 3).T],
        "args": Namespace(lr=0.1, out=Path("a/b")),
        "containers": [{1, 2}, b"\0", Counter("aab"), {1: (2,), (3, 4): None}, range(3)],
        "others": [torch.bfloat16, 2**130, float("inf"), date(2020, 2, 29), "\udcff\0"],
    }
    model, opt = tiny_run()
    save_flat(model, opt, run, extra=extra)
    assert frozen(load_flat(model, opt, run).extra) == frozen(extra)


def test_dataclasses_enums_and_named_tuples_come_back_as_plain_data(run):
    config = dataclasses.make_dataclass("Config", ["mode", "size"])
    mode, size = enum.Enum("Mode", {"FAST": "fast"}), namedtuple("Size", "h w")
    model, _ = tiny_run()
    save_flat(model, None, run, extra={"config": config(mode.FAST, size(2, 3))})
    found = load_flat(model, None, run).extra["config"]
    assert frozen(found) == frozen({"mode": "fast", "size": (2, 3)})


@pytest.mark.parametrize("value", [lambda: 0, object(), np.array([object()])])
def test_what_needs_pickle_is_refused_with_its_key_path(run, value):
    with pytest.raises(CheckpointError, match=r"extra\.config\.hooks\.1"):
        save_flat(*tiny_run(), run, extra={"config": {"hooks": [0, value]}})
    assert steps_in(run) == []


def stateful_loader(**options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(list(range(11)), 3, shuffle=True, drop_last=True, **options)


def assert_epochs_exact(run, build, stop):
    """Three epochs of three batches. `stop` is a step, or "epoch" for after the second epoch."""

    def fit(model, opt, extra, seen, saving):
        while len(seen) < 9:
            for tokens in extra["data"]:
                opt.zero_grad()
                nn.functional.cross_entropy(model(tokens), tokens).backward()
                opt.step()
                extra["sched"].step()
                seen.append(tokens.tolist())
                if saving and len(seen) == stop:
                    save_flat(model, opt, run, extra={**extra, "seen": seen})
            if saving and stop == "epoch" and len(seen) == 6:
                save_flat(model, opt, run, extra={**extra, "seen": seen})
        return seen, state_of(model, opt, extra["sched"])

    expected = fit(*build(0), [], saving=True)
    for _ in range(2):  # The second time, from a save made right after the resume.
        model, opt, extra = build(1)
        seen = load_flat(model, opt, run, extra=extra).extra["seen"]
        save_flat(model, opt, run, extra={**extra, "seen": seen})
    assert fit(model, opt, extra, seen, saving=False) == expected


@pytest.mark.parametrize("stop", [4, 6, "epoch"], ids=["middle", "last batch", "after the epoch"])
@pytest.mark.parametrize("kind", ["plain", "generator", "workers", "persistent workers"])
def test_a_shuffled_loader_continues_bit_for_bit_with_dropout(run, kind, stop):
    def build(seed):
        model, opt = tiny_run(seed)
        data = stateful_loader(
            generator=torch.Generator().manual_seed(seed) if kind == "generator" else None,
            num_workers=2 * ("workers" in kind),
            persistent_workers="persistent" in kind,
        )
        return model, opt, {"data": data, "sched": lrs.StepLR(opt, 2)}

    assert_epochs_exact(run, build, stop)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_resumed_loaders_workers_hold_nothing_of_the_checkpoint(run):
    model, opt = tiny_run(0, 1)
    save_flat(model, opt, run, extra={"data": stateful_loader(num_workers=1)})
    before = set(multiprocessing.active_children())
    data = stateful_loader(num_workers=1)
    load_flat(model, opt, run, extra={"data": data})
    batches = iter(data)
    (worker,) = set(multiprocessing.active_children()) - before
    assert held_from(run, worker.pid) == []
    assert len(list(batches)) == 3


class Epochs:
    """Somebody's wrapper around a loader."""

    def __init__(self, loader):
        self.loader, self.sampler = loader, loader.sampler
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.parametrize("kind", ["plain", "workers", "wrapped", "saved again"])
def test_the_loop_may_set_the_epoch_after_the_load(run, kind):
    def build():
        sampler = torch.utils.data.DistributedSampler(range(30), 2, 1)
        make = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
        loader = make(range(30), 3, sampler=sampler, num_workers=kind == "workers")
        return Epochs(loader) if kind == "wrapped" else loader

    loader = build()
    loader.sampler.set_epoch(5)
    batches = iter(loader)
    next(batches)
    save_flat(*tiny_run(), run, extra={"data": loader})
    expected = frozen([*batches, torch.rand(2)])
    fresh = tiny_run(1)
    loader = build()
    load_flat(*fresh, run, extra={"data": loader})
    if kind == "saved again":
        save_flat(*fresh, run, extra={"data": loader})
    loader.sampler.set_epoch(5)
    assert frozen([*loader, torch.rand(2)]) == expected


def test_a_position_in_a_dataset_of_another_length_is_refused(run):
    data = stateful_loader()
    next(iter(data))
    save_flat(*tiny_run(), run, extra={"data": data})
    with pytest.raises(CheckpointError, match=r"extra\.data .* 11 items, and now has 14"):
        load_flat(*tiny_run(), run, extra={"data": type(data)(range(14), 3, shuffle=True)})


@pytest.mark.parametrize("sampler", ["torch's", "torchdata's", "seedable"])
def test_a_share_of_a_shuffled_loader_under_accelerate_is_exact_or_named(run, accelerator, sampler):
    from accelerate.data_loader import prepare_data_loader

    def build():
        kind = type(stateful_loader()) if sampler == "torchdata's" else DataLoader
        data = kind(range(24), 2, True)
        options = {"use_seedable_sampler": sampler == "seedable", "data_seed": 3}
        return prepare_data_loader(data, None, 2, 1, use_stateful_dataloader=True, **options)

    accelerator()
    loader = build()
    list(loader)
    batches = iter(loader)
    next(batches)
    if sampler != "seedable":
        with pytest.warns(CheckpointWarning, match=r"extra\.data.*use_seedable_sampler"):
            save_flat(*tiny_run(), run, extra={"data": loader})
        return
    save_flat(*tiny_run(), run, extra={"data": loader})
    expected = frozen([*batches, *loader])
    loader = build()
    load_flat(*tiny_run(), run, extra={"data": loader})
    assert frozen([*loader, *loader]) == expected


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")

    def make(**options):
        config = accelerate.DataLoaderConfiguration(**options)
        return accelerate.Accelerator(cpu=True, dataloader_config=config)

    yield make
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize("stop", [4, 6, "epoch"])
@pytest.mark.parametrize("seedable", [False, True])
def test_what_accelerate_prepared_continues_bit_for_bit(run, accelerator, seedable, stop):
    def build(seed):
        model, opt = tiny_run(seed)
        data = stateful_loader()
        if seedable:
            data = DataLoader(list(range(11)), 3, shuffle=True, drop_last=True)
        options = {"use_seedable_sampler": True, "data_seed": 5} if seedable else {}
        prepare = accelerator(use_stateful_dataloader=True, **options).prepare
        model, opt, data, sched = prepare(model, opt, data, lrs.StepLR(opt, 2))
        return model, opt, {"data": data, "sched": sched}

    assert_epochs_exact(run, build, stop)


def test_a_prepared_optimizer_loads_into_a_bare_one(run, accelerator):
    model, opt = accelerator().prepare(*tiny_run(0, 2))
    save_flat(model, opt, run)
    other, fresh = tiny_run(1)
    load_flat(other, fresh, run)
    assert state_of(other, fresh) == state_of(model, opt)


def test_a_prepared_loader_with_no_state_is_refused(run, accelerator):
    data = accelerator().prepare(DataLoader(list(range(4))))
    with pytest.raises(CheckpointError, match=r"extra\.data.*StatefulDataLoader"):
        save_flat(*tiny_run(), run, extra={"data": data})


def test_a_sampler_that_cannot_resume_its_order_is_named(run):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    sampler = torch.utils.data.WeightedRandomSampler([1.0] * 8, 8)
    loader = module.StatefulDataLoader(range(8), 2, sampler=sampler)
    next(iter(loader))
    with pytest.warns(CheckpointWarning, match=r"extra\.data.*WeightedRandomSampler"):
        save_flat(*tiny_run(), run, extra={"data": loader})
