"""What a resume can see and cannot restore is named once, and correct loops hear nothing."""

from types import SimpleNamespace

import pytest
import torch
from torch.optim.lr_scheduler import StepLR

from mmweights import CheckpointWarning, load_flat, save_flat
from mmweights.format import values
from mmweights.state import generators
from tests.support import tiny_run


def test_a_scheduler_that_is_passed_to_neither_call_is_named(run):
    (first, one), (second, other) = tiny_run(), tiny_run()
    extra, _forgotten = {"sched": StepLR(one, 1)}, StepLR(other, 1)
    both = {"a": first, "b": second}, {"a": one, "b": other}
    save_flat(*both, run, extra=extra)
    load_flat(both[0], None, run)
    with pytest.warns(CheckpointWarning, match=r"scheduler drives optimizer\.b,") as heard:
        load_flat(*both, run, extra=extra)
    assert len(heard) == 1


@pytest.mark.parametrize("way", ["as a state_dict", "made after the load"])
def test_other_correct_ways_with_a_scheduler_hear_nothing(run, way):
    model, opt = tiny_run()
    scheduler = StepLR(opt, 1)
    by_hand = way == "as a state_dict"
    save_flat(model, opt, run, extra={"rest": [scheduler.state_dict()]} if by_hand else None)
    assert load_flat(*((model, opt) if by_hand else tiny_run()), run).step == 1


def test_the_generator_of_another_kind_of_device_is_restored_or_named(run, monkeypatch):
    drawn = torch.Generator()
    stand_in = SimpleNamespace(
        get_rng_state=lambda device: drawn.get_state(),
        set_rng_state=lambda state, device: drawn.set_state(state),
    )
    save_flat(*tiny_run(), run, step=1)
    for name, method in vars(stand_in).items():
        monkeypatch.setattr(torch.mps, name, method)
    monkeypatch.setattr(generators, "other_devices", lambda names: [torch.device("mps")])
    save_flat(*tiny_run(), run, step=2)
    expected = torch.rand(3, generator=drawn)
    load_flat(*tiny_run(), run)
    assert torch.equal(torch.rand(3, generator=drawn), expected)
    with pytest.warns(CheckpointWarning, match="The mps generator was not restored"):
        load_flat(*tiny_run(), run, step=1)


def test_equal_sets_are_equal_nodes():
    first, second = set(range(0, 24, 8)), set(range(16, -8, -8))
    assert list(first) != list(second)
    assert values.encode(first, "", None) == values.encode(second, "", None)
