import pytest
import torch
from torch import nn

from mmweights import CheckpointWarning, load_flat, save_flat
from tests.state.resuming import assert_exact, refused
from tests.support import frozen, state_of


def pair(tied):
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


def stored(saved):
    return sum(file.stat().st_size for file in saved.path.glob("*.bin"))


def test_a_tied_weight_is_stored_once_and_stays_tied_in_place(run):
    model, other = pair(tied=True), pair(tied=True)
    assert stored(save_flat(model, None, run)) < 1.5 * model[0].weight.nbytes
    weight, address = other[0].weight, other[0].weight.data_ptr()
    load_flat(other, None, run)
    assert other[0].weight is other[1].weight is weight
    assert weight.data_ptr() == address
    assert state_of(other) == state_of(model)


@pytest.mark.parametrize("assign", [False, True])
def test_separate_weights_each_get_a_tied_value_and_its_moments(run, assign):
    model, other = pair(tied=True), pair(tied=False)
    opt, fresh = torch.optim.Adam(model.parameters()), torch.optim.Adam(other.parameters())
    model(torch.arange(3)).sum().backward()
    opt.step()
    save_flat(model, opt, run)
    with pytest.warns(CheckpointWarning, match="0.weight, 1.weight are tied in the checkpoint"):
        load_flat(other, fresh, run, assign=assign, strict=False)
    assert state_of(other) == state_of(model)
    first, second = (fresh.state[p] for p in other.parameters())
    assert frozen(first) == frozen(second) == frozen(opt.state[model[0].weight])
    assert all(first[key].data_ptr() != second[key].data_ptr() for key in first)
    assert other[0].weight.data_ptr() != other[1].weight.data_ptr()


@pytest.mark.parametrize("strict", [True, False])
def test_different_values_are_refused_by_a_tied_model(run, strict):
    save_flat(pair(tied=False), None, run)
    model = pair(tied=True)
    with refused("one would overwrite the other", model):
        load_flat(model, None, run, strict=strict)


def test_equal_values_are_taken_by_a_tied_model(run):
    model = pair(tied=False)
    model[1].weight.data.copy_(model[0].weight)
    save_flat(model, None, run)
    other = pair(tied=True)
    load_flat(other, None, run)
    assert state_of(other) == state_of(model)


def views(*cuts):
    flat = torch.randn(12)
    model = nn.ParameterList(flat[cut] for cut in cuts)
    return model, flat


@pytest.mark.parametrize(
    "cuts",
    [
        (slice(0, 5), slice(5, 12)),
        (slice(0, None, 2), slice(1, None, 2)),
        (slice(0, 8), slice(4, 12)),
    ],
    ids=["end to end", "interleaved", "overlapping"],
)
def test_slices_of_one_buffer_are_still_its_views(run, cuts):
    (model, flat), (other, live) = views(*cuts), views(*cuts)
    save_flat(model, None, run)
    load_flat(other, None, run)
    assert frozen(live) == frozen(flat)
    assert {p.untyped_storage().data_ptr() for p in other} == {live.data_ptr()}


def test_views_that_overlap_only_in_the_model_are_refused(run):
    save_flat(nn.ParameterList([torch.randn(8), torch.randn(8)]), None, run)
    model = views(slice(0, 8), slice(4, 12))[0]
    with refused("one would overwrite", model):
        load_flat(model, None, run)


def test_a_layer_that_is_used_twice_continues_bit_for_bit(run):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(*[nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))] * 2)
        return model, torch.optim.Adam(model.parameters()), {}

    def step(model, opt, extra):
        opt.zero_grad()
        model(torch.randn(4, 3)).exp().sum().backward()
        opt.step()

    assert_exact(run, build, step)
