import sys

import pytest
import torch
from torch import nn

from mmweights import CheckpointError, CheckpointWarning, load_flat, save_flat
from tests.state.resuming import mapped_from
from tests.support import frozen, state_of, steps_in, tiny_model, tiny_run, train


def on_meta(make):
    with torch.device("meta"):
        return make()


def with_hook(model, hooked=True):
    if hooked:
        model.register_load_state_dict_pre_hook(lambda *args: None)
    return model


@pytest.mark.parametrize("hooked", [False, True])
def test_a_meta_model_gets_mapped_weights_with_its_ties(run, hooked):
    model = tiny_run(0, 2)[0]
    save_flat(model, None, run)
    other = with_hook(on_meta(tiny_model), hooked)
    other[1].bias.requires_grad_(False)
    weight = other[0].weight
    load_flat(other, None, run, assign=True)
    assert other[0].weight is other[4].weight is weight
    assert type(weight) is nn.Parameter
    assert (weight.requires_grad, other[1].bias.requires_grad) == (True, False)
    assert state_of(other) == state_of(model)
    if sys.platform == "linux":
        spans = [[int(n, 16) for n in line.split()[0].split("-")] for line in mapped_from(run)]
        assert any(first <= weight.data_ptr() < last for first, last in spans)


def test_training_on_mapped_weights_is_exact_and_leaves_the_checkpoint_alone(run):
    model, opt = tiny_run(0, 2)
    save_flat(model, opt, run)
    saved = state_of(model)
    train(model, opt, 3)
    other = on_meta(tiny_model)
    fresh = torch.optim.AdamW(other.parameters())
    load_flat(other, fresh, run, assign=True)
    train(other, fresh, 3)
    assert state_of(other, fresh) == state_of(model, opt)
    load_flat(model, None, run)
    assert state_of(model) == saved


def test_mapped_weights_outlive_their_checkpoint(run):
    model = nn.Linear(300, 300)
    save_flat(model, None, run, keep=1)
    other = on_meta(lambda: nn.Linear(300, 300))
    load_flat(other, None, run, assign=True)
    for _ in range(4):
        save_flat(nn.Linear(300, 300), None, run, keep=1)
    assert steps_in(run) == [5]
    assert state_of(other) == state_of(model)
    del other
    assert mapped_from(run) == []


def test_what_is_still_meta_is_named(run):
    save_flat(tiny_model(), None, run)
    model = on_meta(tiny_model)
    model[1].register_buffer("mask", torch.empty(3, device="meta"), persistent=False)
    with pytest.warns(CheckpointWarning, match=r"meta device.*1\.mask"):
        assert load_flat(model, None, run, assign=True).missing == ["1.mask"]


@pytest.mark.parametrize("hooked", [False, True])
def test_a_meta_model_is_refused_without_assign(run, hooked):
    save_flat(tiny_model(), None, run)
    with pytest.raises(CheckpointError, match="meta device; pass assign=True"):
        load_flat(with_hook(on_meta(tiny_model), hooked), None, run, strict=False)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_refused_model_stays_on_the_meta_device(run, hooked):
    save_flat(tiny_model(), None, run)
    model = with_hook(on_meta(lambda: tiny_model().append(nn.PReLU())), hooked)
    with pytest.raises(CheckpointError, match="nothing was changed"):
        load_flat(model, None, run, assign=True)
    assert all(type(p) is nn.Parameter and p.is_meta for p in model.parameters())


def test_a_recurrent_layer_uses_its_mapped_weights(run):
    model = nn.LSTM(3, 4)
    save_flat(model, None, run)
    other = on_meta(lambda: nn.LSTM(3, 4))
    load_flat(other, None, run, assign=True)
    batch = torch.randn(5, 3)
    assert frozen(other(batch)) == frozen(model(batch))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_weight_that_is_computed_from_mapped_ones_is_right(run, norm):
    model = norm(nn.Linear(3, 4))
    save_flat(model, None, run)
    other = on_meta(lambda: norm(nn.Linear(3, 4)))
    load_flat(other, None, run, assign=True)
    batch = torch.randn(5, 3)
    assert frozen(other(batch)) == frozen(model(batch))


def test_weights_that_a_hook_renames_are_assigned_too(run):
    def upgrade(module, state, *args):
        state.update({f"0.{key}": state.pop(key) for key in list(state)})

    model = nn.Linear(80, 80)
    save_flat(model, None, run)
    other = on_meta(lambda: nn.Sequential(nn.Linear(80, 80)))
    other.register_load_state_dict_pre_hook(upgrade)
    load_flat(other, None, run, assign=True)
    assert state_of(other[0]) == state_of(model)


def test_parameters_that_share_only_their_memory_still_do(run):
    def make():
        shared = torch.randn(4)
        return nn.ParameterList([nn.Parameter(shared), nn.Parameter(shared)])

    model = make()
    save_flat(model, None, run)
    other = make()
    load_flat(other, None, run, assign=True)
    assert other[0].data_ptr() == other[1].data_ptr()
    assert state_of(other) == state_of(model)


def test_assigned_weights_keep_the_saved_dtype(run):
    model = tiny_model().bfloat16()
    save_flat(model, None, run)
    other = on_meta(tiny_model)
    load_flat(other, None, run, assign=True)
    assert state_of(other) == state_of(model)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_weight_that_a_hook_assigns_gets_its_optimizer_state(run):
    def to_saved(module, state, *_):
        state["w"] = state.pop("weight").t().contiguous()

    def from_saved(module, state, *_):
        state["weight"] = state.pop("w").t()

    def build(seed):
        with torch.device("meta" if seed else "cpu"):
            model = nn.Linear(4, 3)
        model.register_state_dict_post_hook(to_saved)
        model.register_load_state_dict_pre_hook(from_saved)
        return model, torch.optim.Adam(model.parameters())

    def step(model, opt):
        opt.zero_grad()
        model(torch.ones(4)).square().sum().backward()
        opt.step()

    saved = build(0)
    step(*saved)
    save_flat(*saved, run)
    resumed = build(1)
    load_flat(*resumed, run, assign=True)
    assert resumed[0].weight.is_contiguous()
    step(*saved)
    step(*resumed)
    assert state_of(*resumed) == state_of(*saved)
