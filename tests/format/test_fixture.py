"""Each folder of tests/fixtures was written once, in its version. Every release must open it.

Never write one again: add a directory for a new version instead.
"""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn

from mmweights import load, load_flat, open_flat, save, save_flat
from mmweights.format.manifest import MAGIC
from tests.format.released import V1, V2, V3, counting, training
from tests.support import frozen

EXTRA = {"vocab": {0: "a", 1: "b"}, "best": float("inf"), "shape": (2, 3)}


def tree():
    base = counting(6)
    return {
        "tensors": [counting(2, 3, dtype=d) for d in (torch.bfloat16, torch.int64, torch.bool)],
        "transposed": counting(2, 3).T,
        "overlapping": (base[:4], base[2:]),
        "empty": torch.empty(0, 3),
        "numpy": (np.arange(3, dtype=np.int16), np.float32(0.5)),
        "plain": [None, True, 2**100, 1j, b"\0", {1, 2}, Counter(a=2), Path("a/b"), torch.float16],
    }


def test_a_version_1_tree_loads():
    assert (V1 / "tree" / "manifest.msgpack").read_bytes().startswith(MAGIC + b"\x01")
    assert frozen(load(V1 / "tree")) == frozen(tree())


def test_a_version_1_run_resumes():
    model, opt, sched = training()
    loaded = load_flat(model, opt, V1 / "run", step="best", extra={"sched": sched})
    assert (loaded.step, loaded.extra, sched.last_epoch) == (7, EXTRA, 7)
    for parameter in model.parameters():
        assert torch.equal(parameter, counting(*parameter.shape))
        assert torch.equal(opt.state[parameter]["exp_avg"], -counting(*parameter.shape))
        assert opt.state[parameter]["step"] == 7
    assert opt.param_groups[0]["lr"] == 0.125
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(1)))
    assert torch.equal(open_flat(V1 / "run")["1.weight"], counting(4, 3))


def test_a_version_1_run_takes_its_last_step_again(run):
    shutil.copytree(V1 / "run", run)
    model, opt, sched = training()
    extra = load_flat(model, opt, run, extra={"sched": sched}).extra
    model[1].bias.data += 1
    # Refused if the way to tell models apart has changed.
    save_flat(model, opt, run, step=7, extra={"sched": sched, **extra})
    assert torch.equal(open_flat(run)["1.bias"], model[1].bias)


class Box:
    def __init__(self, value):
        self.value, self.function = value, None

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class Marked(torch.Tensor):
    pass


class Wrapper:
    def __init__(self, inner):
        self.inner, self.count = inner, 0

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.count = state["count"]


def test_a_version_2_run_resumes():
    assert next(V2.glob("run/*/manifest.msgpack")).read_bytes().startswith(MAGIC + b"\x02")
    model = training()[0]
    opt = torch.optim.Adam(model.parameters())
    wrapper, box = Wrapper(opt), Box(0)
    box.function = abs
    with torch.serialization.safe_globals([Box, Marked]):
        extra = load_flat(model, wrapper, V2 / "run", extra={"box": box}).extra
    assert (wrapper.count, box.value, box.function) == (7, 3, abs)
    for parameter in model.parameters():
        assert torch.equal(parameter, counting(*parameter.shape))
        assert torch.equal(opt.state[parameter]["exp_avg"], -counting(*parameter.shape))
    assert (type(extra["instance"].box), extra["instance"].box.value) == (Box, [1, 2])
    assert (type(extra["subclass"]), extra["subclass"].tolist()) == (Marked, [0, 0.25])
    assert extra["objects"].tolist() == [None, "a"]


class Switching(torch.optim.SGD):
    """An optimizer with a mode, as a schedule-free one has."""

    is_training = False

    def train(self):
        self.is_training = True

    def eval(self):
        self.is_training = False


class Temperature:
    """It has an optimizer, which its state_dict leaves out."""

    def __init__(self):
        self.value = nn.Parameter(torch.zeros(2))
        self.opt = torch.optim.SGD([self.value], lr=0.5, momentum=0.5)

    def state_dict(self):
        return {"value": self.value.detach()}

    def load_state_dict(self, state):
        self.value.data.copy_(state["value"])


def test_a_version_3_run_resumes():
    assert next(V3.glob("run/*/manifest.msgpack")).read_bytes().startswith(MAGIC + b"\x03")
    model, temperature = training()[0], Temperature()
    model.register_buffer("table", torch.zeros(5), persistent=False)
    opt = Switching(model.parameters())
    assert load_flat(model, opt, V3 / "run", extra={"temperature": temperature}).step == 7
    for parameter in model.parameters():
        assert torch.equal(parameter, counting(*parameter.shape))
        assert torch.equal(parameter.grad, -counting(*parameter.shape))
    assert torch.equal(model.table, counting(5))
    assert opt.is_training
    assert torch.equal(temperature.opt.state[temperature.value]["momentum_buffer"], counting(2))


def test_what_version_1_could_hold_is_still_written_in_it(tmp_path):
    model, opt, sched = training()
    save(tree(), tmp_path / "tree")
    save_flat(model, opt, tmp_path / "run", extra={"sched": sched, "subclass": "instance", **EXTRA})
    heads = [path.read_bytes()[: len(MAGIC) + 1] for path in tmp_path.rglob("manifest.msgpack")]
    assert heads == [MAGIC + b"\x01"] * 2
