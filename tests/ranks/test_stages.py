"""Pipeline stages that are cut differently, and helpers that hold DTensors."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmweights import CheckpointError, load_flat, save_flat
from tests.ranks.launch import launch
from tests.ranks.runs import build
from tests.support import frozen, train


def _stage(layers, steps=0):
    """Each layer trains by itself, so that it ends the same in any stage."""
    model = nn.ModuleDict()
    for number in layers:
        torch.manual_seed(number + 10 * bool(steps))
        model[str(number)] = nn.Linear(3, 3)
    weights, biases = ([getattr(m, kind) for m in model.values()] for kind in ("weight", "bias"))
    opt = torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0.5}])
    return _train(model, opt, steps)


def _train(model, opt, steps):
    for _ in range(steps):
        opt.zero_grad()
        sum(layer(torch.ones(3)).square().sum() for layer in model.values()).backward()
        opt.step()
    return model, opt


def _save(rank, run, cuts):
    save_flat(*_stage(cuts[rank], 2), run, group=dist.group.WORLD)


def _resume(rank, run, cuts):
    model, opt = _stage(cuts[rank])
    loaded = load_flat(model, opt, run, group=dist.group.WORLD, rng=False)
    assert (loaded.missing, loaded.unexpected) == ([], [])
    assert frozen(_train(model, opt, 2)[0].state_dict()) == frozen(
        _stage(cuts[rank], 4)[0].state_dict()
    )


def _lose_a_layer(rank, run):
    with pytest.raises(CheckpointError, match=r"3\.weight: saved, but"):
        load_flat(*_stage([[0], [1, 2]][rank]), run, group=dist.group.WORLD, rng=False)


def test_optimizer_state_follows_names_when_stages_are_cut_differently(run):
    launch(2, _save, run, [[0, 1], [2, 3]])
    for cuts in ([[0, 1], [2, 3]], [[0], [1, 2, 3]], [[0], [1, 2], [3]], [[0, 1, 2, 3]]):
        launch(len(cuts), _resume, run, cuts)
    launch(2, _lose_a_layer, run)


def _with_an_average(rank, run, saving):
    from torch_ema import ExponentialMovingAverage

    model, opt = build("fsdp", seed=0 if saving else 1, steps=1)
    ema = ExponentialMovingAverage(model.parameters(), 0.5)
    extra = {"ema": ema, "copy": [p.detach() * 2 for p in model.parameters()]}
    if saving:
        train(model, opt)
        ema.update()
        save_flat(model, opt, run, extra=extra)
    else:
        load_flat(model, opt, run, extra=extra, rng=False)
    found = frozen([t.full_tensor() for t in (*ema.shadow_params, *extra["copy"])])
    ema.update()
    return found


@pytest.mark.filterwarnings("ignore")
def test_a_helper_and_plain_extra_may_hold_dtensors(run):
    saved = launch(2, _with_an_average, run, True)
    assert launch(2, _with_an_average, run, False) == saved
