"""An overlapped save reuses its plan while the tensors stay the same, and only then."""

import gc
import weakref

import pytest
import torch
from torch import nn

from mmweights import CheckpointError, load, save_flat
from mmweights.store.manifests import read_manifest
from mmweights.tensors import plan, table
from tests.support import frozen, tiny_run, train


def overlapped(model, opt, run, **options):
    saved = save_flat(model, opt, run, blocking=False, overlap=True, **options)
    saved.wait()
    return saved.path


def test_a_later_save_checks_no_tensor_again_and_makes_no_plan(run, monkeypatch):
    model, opt = tiny_run(steps=1)
    overlapped(model, opt, run)
    train(model, opt)
    monkeypatch.setattr(table, "_checked", lambda tensor, name: pytest.fail(name))
    monkeypatch.setattr(plan, "_make", lambda *args: pytest.fail("it made a plan"))
    assert frozen(load(overlapped(model, opt, run))["model"]) == frozen(model.state_dict())


def set_data(parameter, change):
    parameter.data = change(parameter.data)


def moment(model, opt):
    return opt.state[model[1].weight]


CHANGES = {
    "replaced": lambda m, o: set_data(m[1].weight, lambda t: t + 1),
    "grown": lambda m, o: set_data(m[1].bias, lambda t: t.repeat(2)),
    "shrunk in place": lambda m, o: set_data(m[1].weight, lambda t: t[:4]),
    "reshaped": lambda m, o: set_data(m[1].weight, lambda t: t.view(4, 16)),
    "transposed": lambda m, o: set_data(m[1].weight, lambda t: t.T),
    "reinterpreted": lambda m, o: setattr(m[2], "running_var", m[2].running_var.view(torch.int32)),
    "negated lazily": lambda m, o: set_data(m[1].weight, torch._neg_view),
    "untied": lambda m, o: setattr(m[4], "weight", nn.Parameter(m[0].weight + 1)),
    "tied": lambda m, o: setattr(m[2], "bias", m[1].bias),
    "overlapping": lambda m, o: set_data(m[1].bias, lambda _: m[1].weight.data[2]),
    "frozen": lambda m, o: m[1].requires_grad_(False),
    "a new buffer": lambda m, o: m[0].register_buffer("new", torch.ones(3)),
    "a moment replaced": lambda m, o: moment(m, o).update(exp_avg=torch.ones(8, 8).T),
    "a moment renamed": lambda m, o: moment(m, o).update(last=moment(m, o).pop("exp_avg_sq")),
    "a moment tied": lambda m, o: moment(m, o).update(exp_avg=m[1].weight.detach()),
    "a number for a moment": lambda m, o: moment(m, o).update(step=3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_any_change_it_saves_what_a_fresh_plan_would(run, tmp_path, change):
    model, opt = tiny_run(steps=1)
    overlapped(model, opt, tmp_path / "before")
    CHANGES[change](model, opt)
    expected = save_flat(model, opt, tmp_path / "fresh").path
    for number in range(2):  # The second uses the plan of the first.
        found = overlapped(model, opt, run / str(number))
        assert frozen(load(found)) == frozen(load(expected))
        ours, theirs = (read_manifest(path / "manifest.msgpack") for path in (found, expected))
        assert (ours.tensors, ours.ties) == (theirs.tensors, theirs.ties)


def test_a_tensor_whose_storage_was_freed_since_is_refused(run):
    model, opt = tiny_run(steps=1)
    overlapped(model, opt, run)
    model[1].weight.untyped_storage().resize_(0)
    with pytest.raises(CheckpointError, match=r"1\.weight: its storage has been freed"):
        overlapped(model, opt, run)


def test_a_plan_keeps_no_memory_alive(run):
    model, opt = tiny_run(steps=1)
    overlapped(model, opt, run)
    tensors = model[1].weight, model[2].running_mean, moment(model, opt)["exp_avg"]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del model, opt, tensors
    gc.collect()
    assert [storage() for storage in storages] == [None] * 3
