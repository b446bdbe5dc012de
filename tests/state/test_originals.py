"""State that is restored in place gets the user's own types and inner objects back."""

import enum
import random
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lrs

from mmweights import (
    CheckpointError,
    CheckpointWarning,
    load,
    load_flat,
    open_flat,
    save,
    save_flat,
)
from tests.state.resuming import assert_exact, refused
from tests.support import tiny_model, tiny_run, train

Phase = enum.Enum("Phase", "WARM MAIN")
Span = namedtuple("Span", "low high")


@dataclass(frozen=True)
class Config:
    phase: Phase
    span: Span

    def __post_init__(self):
        object.__setattr__(self, "span", Span(self.span.low / 2, self.span.high))


def config(phase=Phase.WARM):
    return Config(phase, Span(0.01, 0.1))


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, saved):
        self.state = saved["state"]


class Configured(nn.Linear):
    def get_extra_state(self):
        return self.config

    def set_extra_state(self, state):
        self.config = state


def test_enums_dataclasses_and_named_tuples_keep_their_types(run):
    def build(phase):
        model = Configured(2, 2)
        model.config = config(phase)
        opt = torch.optim.SGD([{"params": model.parameters(), "config": config(phase)}])
        opt.state[model.bias]["phase"] = phase
        return model, opt, Holder({phase: deque([config(phase)] * phase.value)})

    def held(model, opt, holder):
        return model.config, opt.param_groups[0]["config"], opt.state[model.bias], holder.state

    saved, fresh = build(Phase.MAIN), build(Phase.WARM)
    save_flat(*saved[:2], run, extra={"holder": saved[2]})
    load_flat(*fresh[:2], run, extra={"holder": fresh[2]})
    assert repr(held(*fresh)) == repr(held(*saved))
    assert load(run)["model"]["_extra_state"] == {"phase": 2, "span": (0.005, 0.1)}


def test_a_type_that_cannot_be_rebuilt_is_named(run):
    model, fresh = tiny_model(), Holder(None)
    save_flat(model, None, run, extra={"holder": Holder(Phase.MAIN)})
    with pytest.warns(CheckpointWarning, match=r"extra\.holder.*plain data.*Phase"):
        load_flat(model, None, run, extra={"holder": fresh})
    assert fresh.state == 2


def test_a_type_that_cannot_be_rebuilt_refuses_a_resume_until_it_is_allowed(run):
    model = tiny_model()
    opt, fresh = torch.optim.SGD(model.parameters()), Holder(None)
    save_flat(model, opt, run, extra={"holder": Holder(Phase.MAIN)})
    with pytest.raises(CheckpointError, match=r"add_safe_globals\(\[Phase\]\)"):
        load_flat(model, opt, run, extra={"holder": fresh})
    assert fresh.state is None
    with torch.serialization.safe_globals([Phase]):
        load_flat(model, opt, run, extra={"holder": fresh})
    assert fresh.state is Phase.MAIN


@pytest.mark.parametrize("value", [{config()}, {(1, config()): 2}])
def test_a_key_that_would_come_back_unhashable_is_refused(run, value):
    with pytest.raises(CheckpointError, match=r"tree\.seen.*key"):
        save({"seen": value}, run)


def test_tensors_inside_such_types_are_found_by_name(run):
    save({Phase.MAIN: Span(torch.ones(1), torch.zeros(1))}, run)
    assert list(open_flat(run)) == ["2.0", "2.1"]


class WarmUp(lrs.LRScheduler):
    def __init__(self, opt, after, seed):
        self.after, self.jitter = after, [random.Random(seed)]
        super().__init__(opt)

    def get_lr(self):
        if self.last_epoch > 1:
            self.after.step()
        return [self.after.get_last_lr()[0] * self.jitter[0].uniform(0.5, 1)]


def warmed_up(seed, kind=lrs.CosineAnnealingLR):
    model, opt = tiny_run(seed)
    return model, opt, {"all": OrderedDict(sched=WarmUp(opt, kind(opt, 9), seed))}


def test_objects_inside_an_object_are_restored_in_place(run):
    def step(model, opt, extra):
        train(model, opt)
        extra["all"]["sched"].step()
        return opt.param_groups[0]["lr"]

    _, opt, extra = assert_exact(run, warmed_up, step)
    assert extra["all"]["sched"].after.optimizer is opt


def test_another_object_inside_an_object_is_refused(run):
    model, opt, extra = warmed_up(0)
    save_flat(model, opt, run, extra=extra)
    model, opt, extra = warmed_up(1, lrs.StepLR)
    with refused("CosineAnnealingLR", model, opt):
        load_flat(model, opt, run, extra=extra)


class Wrapped:
    def __init__(self, sched):
        self.sched, self.state_dict, self.load_state_dict = (
            sched,
            sched.state_dict,
            sched.load_state_dict,
        )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda opt, sched: Wrapped(sched),
        lambda opt, sched: lrs.SequentialLR(opt, [lrs.LinearLR(opt), sched], [2]),
        lambda opt, sched: lrs.ChainedScheduler([sched]),
    ],
)
def test_another_scheduler_is_refused_inside_a_wrapper(run, wrap):
    model, opt = tiny_run()
    save_flat(model, opt, run, extra={"sched": wrap(opt, lrs.StepLR(opt, 9))})
    model, opt = tiny_run(1)
    other = wrap(opt, lrs.ExponentialLR(opt, 0.5))
    with refused("StepLR.*ExponentialLR", model, opt, other):
        load_flat(model, opt, run, extra={"sched": other})


@pytest.mark.parametrize("as_dict", [True, False])
def test_a_plain_value_that_is_not_its_state_never_reaches_an_object(run, as_dict):
    model, opt = tiny_run()
    save_flat(
        model, opt, run, extra={"sched": lrs.StepLR(opt, 9).state_dict() if as_dict else None}
    )
    model, opt = tiny_run(1)
    other = lrs.CosineAnnealingLR(opt, 9)
    with refused(r"extra\.sched", model, opt, other):
        load_flat(model, opt, run, extra={"sched": other})
    assert load_flat(model, opt, run, extra={"sched": other}, strict=False).missing == [
        "extra.sched"
    ]
