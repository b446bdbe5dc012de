"""An optimizer for each parameter, as when the step is fused into the backward pass."""

import pytest
import torch

from mmweights import load_flat, save_flat
from tests.support import state_of, tiny_model


def build(seed, by_name):
    model = tiny_model(seed)
    optimizers = {
        name if by_name else parameter: torch.optim.Adam([parameter])
        for name, parameter in model.named_parameters()
    }
    return model, optimizers


def train(model, optimizers):
    model(torch.randint(11, (6,))).square().mean().backward()
    for optimizer in optimizers.values():
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("saved_by_name", [False, True])
@pytest.mark.parametrize("loaded_by_name", [False, True])
@pytest.mark.parametrize("writer", ["save_flat", "torch.save"])
def test_they_resume_under_either_kind_of_key(run, saved_by_name, loaded_by_name, writer):
    model, optimizers = build(0, saved_by_name)
    train(model, optimizers)
    if writer == "save_flat":
        save_flat(model, optimizers, run)
    else:
        states = [optimizer.state_dict() for optimizer in optimizers.values()]
        by_name = dict(zip(dict(model.named_parameters()), states))
        torch.save({"model": model.state_dict(), "optimizer": by_name}, run)
    twin, twins = build(1, loaded_by_name)
    load_flat(twin, dict(reversed(twins.items())), run)
    for pair in ((model, optimizers), (twin, twins)):
        torch.manual_seed(2)
        train(*pair)
    assert state_of(twin, *twins.values()) == state_of(model, *optimizers.values())


def test_a_key_that_is_no_parameter_of_the_model_is_refused(run):
    _, optimizers = build(0, by_name=False)
    with pytest.raises(ValueError, match="no parameter of the model"):
        save_flat(tiny_model(), optimizers, run)
    assert not run.exists()
