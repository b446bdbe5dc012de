"""The work of a save or a load grows no faster than what is saved."""

import cProfile
import sys
import tracemalloc

import pytest
import torch
from torch import nn

from mmweights import Checkpointer, CheckpointError, load, load_flat, save_flat
from mmweights.format import values
from tests.support import tiny_run


def count_calls(function, *args, **kwargs):
    profile = cProfile.Profile()
    profile.runcall(function, *args, **kwargs)
    return sum(entry.callcount for entry in profile.getstats())


def stepped(parameters):
    optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


class Agent:
    """Holds an optimizer, and leaves it out of its state."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def for_each_model(count):
    models = [nn.Linear(1, 1) for _ in range(count)]
    return models, [stepped(model.parameters()) for model in models], {}


def for_each_parameter(count):
    model = nn.ParameterList(nn.Parameter(torch.ones(2)) for _ in range(count))
    return model, [stepped([parameter]) for parameter in model], {}


def for_each_tie(count):
    model, optimizers, extra = for_each_parameter(count)
    model.extend(list(model))
    return model, optimizers, extra


def with_a_scheduler_each(count):
    model, optimizers, _ = for_each_parameter(count)
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1) for optimizer in optimizers]
    return model, optimizers, {"schedulers": schedulers}


def with_a_holder_each(count):
    model, optimizers, _ = for_each_parameter(count)
    return model, None, {"agents": list(map(Agent, optimizers))}


@pytest.mark.parametrize(
    "build",
    [for_each_model, for_each_parameter, for_each_tie, with_a_scheduler_each, with_a_holder_each],
)
def test_work_is_in_proportion_to_the_number_of_optimizers(tmp_path, build):
    def calls(count):
        model, opt, extra = build(count)
        run = tmp_path / str(count)
        saving = count_calls(save_flat, model, opt, run, extra=extra)
        loading = count_calls(load_flat, model, opt, run, extra=extra)
        return saving, loading

    calls(1)  # The first call imports modules.
    for few, many in zip(calls(40), calls(320)):
        assert many < 1.1 * 8 * few


@pytest.mark.parametrize("item", [0, 0.0, None])
def test_encoding_a_long_list_takes_a_few_times_its_size(item):
    history = [item] * 200_000
    tracemalloc.start()
    try:
        values.encode(history, "a long key path " * 20, hook=lambda value, path: None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * sys.getsizeof(history)


def test_an_integer_past_64_bits_in_a_list_of_integers_comes_back(run):
    numbers = [0, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1]
    save_flat(*tiny_run(), run, extra={"numbers": numbers})
    assert load(run)["extra"]["numbers"] == numbers


@pytest.mark.parametrize("item", [0.5, (1, 0.5)], ids=["floats", "tuples"])
def test_a_checkpointer_resumes_a_history_with_no_more_calls_than_a_load(run, item):
    model, opt = tiny_run(steps=1)
    history = [item] * 50_000
    save_flat(model, opt, run, step=1, extra={"history": history})
    live = {"history": [type(item)()] * len(history)}

    def resume():
        with Checkpointer(model, opt, run, extra=live):
            pass

    assert count_calls(resume) < 1.5 * count_calls(load_flat, model, opt, run) + 20_000
    assert live["history"] == history


class Outer:
    """A wrapper that keeps its optimizer's state_dict three containers down."""

    def __init__(self, inner):
        self.inner = inner

    def state_dict(self):
        return {"a": [{"b": self.inner.state_dict()}]}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["a"][0]["b"])


@pytest.mark.parametrize("place", ["state", "group"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_deepest_optimizer_state_that_saves_can_be_read(tmp_path, place, is_wrapped):
    model, inner = tiny_run(steps=1)
    opt = Outer(inner) if is_wrapped else inner
    holder = inner.state[model[1].weight] if place == "state" else inner.param_groups[0]
    holder["deep"] = 1
    for _ in range(85):
        holder["deep"] = [holder["deep"]]
    with pytest.raises(CheckpointError, match=r"cannot save.*nested over"):
        for step in range(20):
            holder["deep"] = [holder["deep"]]
            save_flat(model, opt, tmp_path, step=step)
            load(tmp_path)
            load_flat(model, opt, tmp_path)
            holder = inner.state[model[1].weight] if place == "state" else inner.param_groups[0]
    assert step >= 5
