"""A save sees NaN and infinity wherever they are among the trained parameters."""

import threading
import warnings

import pytest
import torch
from torch import nn

from mmweights import CheckpointWarning, save_flat
from mmweights.store.manifests import read_header
from mmweights.tensors import finite
from tests.ranks.launch import launch
from tests.ranks.runs import build
from tests.support import steps_in

SAVINGS = {
    "blocking": {},
    "background": {"blocking": False},
    "overlapped": {"blocking": False, "overlap": True},
    "safetensors": {"safetensors": True},
}


def is_saved_as_finite(model, opt, run, **options):
    """Also checks that the save warns if it is not."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CheckpointWarning)
        saved = save_flat(model, opt, run, **options)
        saved.wait()
    is_finite = read_header(saved.path).finite
    assert sum("NaN or infinity" in str(warning.message) for warning in caught) == (not is_finite)
    return is_finite


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("row", [0, 8191, 8192, 19_999])
def test_nan_in_one_row_of_an_embedding_does_not_retire_the_last_good_step(run, saving, row):
    model = nn.Embedding(20_000, 128)
    assert is_saved_as_finite(model, None, run, keep=1, **SAVINGS[saving])
    model.weight.data[row, -1] = torch.nan
    assert not is_saved_as_finite(model, None, run, keep=1, **SAVINGS[saving])
    assert steps_in(run) == [1, 2]


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2]
FLOATS += [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.complex64]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("trained", [True, False])
def test_each_dtype_tells_its_largest_values_from_infinity_and_nan(run, dtype, trained):
    most = torch.finfo(dtype).max
    for value in (most, -most, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan):
        weight = torch.tensor([1, value, 2], dtype=torch.float64).to(dtype)
        stored = weight.to(torch.complex128)
        expected = stored.isfinite().all() if trained else not stored.isnan().any()
        model = nn.ParameterList([nn.Parameter(weight, trained)])
        assert is_saved_as_finite(model, None, run) == bool(expected), value


LAYOUTS = {
    "transposed": lambda whole: [whole.T],
    "with gaps": lambda whole: [whole[:, 1::2]],
    "overlapping": lambda whole: [whole[:5], whole[3:]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_last_value_is_seen_in_any_layout(run, layout):
    whole = torch.zeros(8, 6)
    model = nn.ParameterList(LAYOUTS[layout](whole))
    assert is_saved_as_finite(model, None, run)
    whole[-1, -1] = torch.inf
    assert not is_saved_as_finite(model, None, run)


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("kind", ["needs no gradient", "not in the optimizer", "buffer"])
def test_a_frozen_mask_of_minus_infinity_is_not_divergence(run, saving, kind):
    model = nn.Sequential(nn.Linear(2, 2), nn.Module(), nn.Linear(2, 2))
    opt, mask = torch.optim.SGD(model.parameters()), torch.full((3,), -torch.inf)
    if kind == "buffer":
        model[1].register_buffer("mask", mask)
    else:
        model[1].mask = nn.Parameter(mask, kind == "not in the optimizer")
    assert is_saved_as_finite(model, opt, run, **SAVINGS[saving])


def test_what_is_not_a_parameter_of_the_model_may_hold_nan(run):
    flat = torch.zeros(12)
    model = nn.ParameterList([flat[:4]])
    model.register_buffer("around", flat)
    flat[4:] = torch.nan
    teacher = nn.ParameterList([torch.tensor(torch.nan)])
    assert is_saved_as_finite(model, None, run, extra={"loss": flat[5], "teacher": teacher})


def test_nan_in_weights_that_are_linked_is_still_found(run):
    model = nn.Linear(64, 64).requires_grad_(False)
    model.weight[5, 5] = torch.nan
    assert [is_saved_as_finite(model, None, run) for _ in range(3)] == [False] * 3
    assert next(run.glob("step-*3/model-*")).stat().st_nlink == 3


@pytest.mark.parametrize("saving", ["background", "overlapped"])
def test_a_save_in_the_background_looks_there(run, monkeypatch, saving):
    threads, see = set(), finite.FileCheck.see

    def noting(*args):
        threads.add(threading.current_thread())
        see(*args)

    monkeypatch.setattr(finite.FileCheck, "see", noting)
    assert is_saved_as_finite(nn.Linear(2, 2), None, run, **SAVINGS[saving])
    assert threads and threading.current_thread() not in threads


def _diverge_on_one_rank(rank, run, saving):
    model, opt = build("fsdp", steps=1)
    if rank:
        next(model.parameters()).data.to_local()[-1] = torch.nan
    return is_saved_as_finite(model, opt, run, **SAVINGS[saving])


@pytest.mark.parametrize("saving", ["blocking", "overlapped"])
def test_every_rank_hears_of_nan_in_one_ranks_shard(run, saving):
    assert launch(2, _diverge_on_one_rank, run, saving) == [False, False]


def test_infinity_counts_in_a_weight_of_which_the_optimizer_has_a_master_copy(run):
    model = nn.Linear(4, 4).half()
    opt = torch.optim.SGD([nn.Parameter(p.detach().float()) for p in model.parameters()])
    model.weight.data[0, 0] = torch.inf
    with pytest.warns(CheckpointWarning, match="NaN or infinity"):
        save_flat(model, opt, run)
