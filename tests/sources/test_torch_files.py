"""The files of torch.save, read with no convert first, and with nothing run."""

import argparse
import collections
import datetime as dt
import json
import os
import pickle
import sys
import zipfile
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest
import torch
from easydict import EasyDict
from omegaconf import OmegaConf
from torch import nn

from mmweights import CheckpointError, CheckpointWarning, load, load_flat, open_flat, save_flat
from mmweights.cli.main import main
from tests.state.resuming import held_from, refused
from tests.support import flip, frozen, python, state_of, tiny_model, tiny_run, train


@pytest.fixture
def file(tmp_path):
    return tmp_path / "old.anything"


def zipped_again(tree, file, compression):
    torch.save(tree, first := file.with_name("first"))
    with zipfile.ZipFile(first) as stored, zipfile.ZipFile(file, "w", compression) as packed:
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))


WRITERS = {
    "default": torch.save,
    "protocol 4": lambda tree, file: torch.save(tree, file, pickle_protocol=4),
    "protocol 5": lambda tree, file: torch.save(tree, file, pickle_protocol=5),
    "before 1.6": lambda tree, file: torch.save(tree, file, _use_new_zipfile_serialization=False),
    "compressed": lambda tree, file: zipped_again(tree, file, zipfile.ZIP_DEFLATED),
    "unaligned": lambda tree, file: zipped_again(tree, file, zipfile.ZIP_STORED),
}


@pytest.mark.parametrize("io", ["auto", "plain"])
@pytest.mark.parametrize("writer", WRITERS)
def test_switching_in_the_middle_of_a_run_is_one_line(file, writer, io):
    def build(seed):
        model, opt = tiny_run(seed)
        scale = nn.Parameter(torch.tensor(float(seed)))
        opt.add_param_group({"params": [scale]})
        sched = torch.optim.lr_scheduler.MultiStepLR(opt, [2, 5])
        return model, opt, {"sched": sched, "ema": tiny_model(seed + 5), "scale": scale}

    def go(model, opt, extra):
        torch.manual_seed(3)
        for _ in range(3):
            train(model, opt)
            extra["sched"].step()
        return state_of(model, opt, extra["sched"], extra["ema"]), frozen(extra["scale"])

    go(*(first := build(0)))
    things = {"model": first[0], "optimizer": first[1], **first[2]}
    tree = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in things.items()}
    WRITERS[writer]({**tree, "step": 3}, file)
    model, opt, extra = second = build(1)
    addresses = [p.data_ptr() for p in model.parameters()]
    loaded = load_flat(model, opt, file, extra=extra, io=io, missing_ok=True)
    assert (loaded.path, loaded.step, loaded.missing, loaded.unexpected) == (file, 3, [], [])
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert held_from(file) == []
    assert go(*second) == go(*first)


def values():
    base = torch.arange(24.0)
    return {
        "tensors": [base, base[3:9].view(2, 3).T, base[:1].expand(3), torch.empty(0, 2)],
        "dtypes": [torch.ones(2).to(d) for d in (torch.bfloat16, torch.bool, torch.float8_e5m2)],
        "conjugate": torch.tensor([1j]).conj(),
        "sparse": [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
        "quantized": torch.quantize_per_tensor(base, 0.5, 1, torch.qint8),
        "numpy": [np.arange(6.0).reshape(2, 3).T, np.float32(2), np.array(["ab"]), np.dtype("i2")],
        "torch": [torch.__version__, torch.float16, torch.Size([2]), torch.device("cpu")],
        "time": [dt.datetime(2020, 1, 2, tzinfo=dt.UTC), dt.date.max, dt.timedelta(1)],
        "containers": [{1}, frozenset([2]), collections.deque([1], 4), collections.Counter("aab")],
        "history": collections.defaultdict(list, train=[1.0]),
        "others": [b"", b"\xff", bytearray(b"a"), 1j, range(3), Decimal("1.5"), UUID(int=5)],
        "args": argparse.Namespace(out=Path("a/b")),
    }


@pytest.mark.parametrize("writer", WRITERS)
def test_values_come_back_as_they_were_saved(file, writer):
    WRITERS[writer]({"model": tiny_model().state_dict(), **values()}, file)
    assert frozen(load_flat(tiny_model(1), None, file).extra) == frozen(values())
    tree = load(file)
    assert frozen(tree) == frozen({"model": tiny_model().state_dict(), **values()})
    assert held_from(file) == []
    assert tree["model"]["0.weight"].data_ptr() == tree["model"]["4.weight"].data_ptr()


Pair = collections.namedtuple("Pair", "weights epoch")
LAYOUTS = {
    "bare": lambda w: w,
    "a tuple": lambda w: (w, 3),
    "a named tuple": lambda w: Pair(w, 3),
    "one level down": lambda w: {"checkpoint": {"model": w, "epoch": 3}},
    "an only key": lambda w: {"model": {"backbone": w}},
    "among scalars": lambda w: {**w, "epoch": 3, "name": "x"},
    "beside other tensors": lambda w: {"G": w, "rng": {"torch": torch.get_rng_state()}},
    "from DDP": lambda w: {"net": {f"module.{name}": tensor for name, tensor in w.items()}},
    "a subclass of dict": lambda w: EasyDict(model=w),
    "a Namespace": lambda w: argparse.Namespace(model=w),
    "a numbered key": lambda w: {0: w},
    "in a list": lambda w: {"models": [w], "epoch": 3},
    "a whole module": lambda w: tiny_model(),
    "a module in a dict": lambda w: {"model": nn.DataParallel(tiny_model()), "epoch": 3},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_found(file, layout):
    torch.save(LAYOUTS[layout](tiny_model().state_dict()), file)
    load_flat(model := tiny_model(1), None, file)
    assert state_of(model) == state_of(tiny_model())


@pytest.mark.parametrize("layout", ["whole", "one level down"])
def test_the_optimizer_is_found(file, layout):
    model, opt = tiny_run(0, 2)
    below = {"model": model.state_dict(), "train": {"opt": opt.state_dict(), "step": 2}}
    torch.save({"model": model, "opt": opt, "step": 2} if layout == "whole" else below, file)
    assert load_flat(*(second := tiny_run(1)), file).step == 2
    assert state_of(*second) == state_of(model, opt)


def test_an_object_may_be_nested_as_in_the_file(file):
    model, opt = tiny_run(0, 2)
    (sched := torch.optim.lr_scheduler.StepLR(opt, 2)).last_epoch = 7
    torch.save({"state_dict": model.state_dict(), "lr_schedulers": [sched.state_dict()]}, file)
    sched.last_epoch = 0
    load_flat(model, None, file, extra={"lr_schedulers": [sched]})
    assert sched.last_epoch == 7


def test_a_config_in_an_optimizers_settings_keeps_its_type(file):
    def build(rate):
        return torch.optim.SGD([{"params": model.parameters(), "config": EasyDict(rate=rate)}])

    model = tiny_model()
    torch.save({"model": model.state_dict(), "opt": build(1).state_dict()}, file)
    load_flat(model, opt := build(2), file)
    assert opt.param_groups[0]["config"].rate == 1


def test_several_models_are_chosen_by_the_names_passed(file):
    (g, opt_g), (d, opt_d) = tiny_run(0, 1), tiny_run(1, 2)
    things = {"G": g, "D": d, "opt_G": opt_g, "opt_D": opt_d}
    torch.save({name: thing.state_dict() for name, thing in things.items()}, file)
    (g2, opt_g2), (d2, opt_d2) = tiny_run(2), tiny_run(3)
    with pytest.raises(CheckpointError, match=r"G, D\. Pass the model as"):
        load_flat(g2, None, file)
    load_flat({"D": g2}, None, file)
    assert state_of(g2) == state_of(d)
    load_flat({"G": g2, "D": d2}, {"opt_G": opt_g2, "opt_D": opt_d2}, file)
    assert state_of(g2, d2, opt_g2, opt_d2) == state_of(*things.values())
    assert "G.1.bias" in open_flat(file)


def test_a_config_comes_back_as_its_data(file):
    config = {"lr": 0.1, "net": {"sizes": [1, 2], "name": None}}
    torch.save({"model": tiny_model().state_dict(), "config": OmegaConf.create(config)}, file)
    assert load_flat(tiny_model(), None, file).extra == {"config": config}


class Callback:
    def __init__(self, best=0):
        self.best = best


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("writer", ["default", "protocol 4", "before 1.6"])
def test_files_that_name_callables_run_and_import_nothing(file, writer, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    mark = str(file.with_name("ran"))
    named = [
        Calls(os.mkdir, (mark,)),
        Calls(exec, (f"open({mark!r}, 'w')",)),
        Calls(__import__, ("this",)),
        Calls(pickle.loads, (pickle.dumps(Calls(os.mkdir, (mark,))),)),
        Calls(collections.defaultdict, (os.abort,)),
        Calls(torch._tensor._rebuild_from_type_v2, (os.mkdir, torch.Tensor, (mark,), {})),
        Calls(Callback, (), mark, None, None, os.mkdir),
        {Callback: Callback()},
    ]
    WRITERS[writer]({"state_dict": tiny_model().state_dict(), "callbacks": named}, file)
    for call in (load, open_flat, lambda path: load_flat(tiny_model(1), None, path)):
        with pytest.warns(CheckpointWarning, match=r"posix\.mkdir.*Callback"):
            call(file)
    assert main(["inspect", str(file)]) == 0
    assert not os.path.exists(mark)
    assert "this" not in sys.modules


def test_an_allowed_class_is_rebuilt(file):
    torch.save({"model": tiny_model().state_dict(), "callback": Callback(torch.ones(2))}, file)
    with torch.serialization.safe_globals([Callback]):
        assert load_flat(tiny_model(), None, file).extra["callback"].best.tolist() == [1, 1]


def test_a_placeholder_that_the_load_needs_is_an_error(file):
    model, opt = tiny_run(steps=1)
    opt.state[model[1].bias]["helper"] = Callback()
    torch.save({"model": model.state_dict(), "optimizer": opt.state_dict()}, file)
    with pytest.warns(CheckpointWarning), refused("needs.*Callback", *(other := tiny_run(1))):
        load_flat(*other, file, strict=False)


def test_values_that_contain_themselves_or_repeat_without_end_do_not_hang(file):
    (loop := []).append(loop)
    torch.save({"model": tiny_model().state_dict(), "loop": loop}, file)
    with pytest.warns(CheckpointWarning, match="contains itself"):
        load_flat(tiny_model(), None, file)
    wide = [0]
    for _ in range(12):
        wide = [wide] * 10
    torch.save(wide, file)
    with pytest.raises(CheckpointError, match="over 20,000,000 values"):
        open_flat(file)


def test_a_parameter_outside_the_model_is_listed_if_it_is_not_restored(file):
    def build():
        model = tiny_model()
        return model, torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))], 0.1)

    torch.save(dict(zip(("model", "optimizer"), (t.state_dict() for t in build()))), file)
    with pytest.raises(CheckpointError, match="in no model"):
        load_flat(*build(), file)
    with pytest.warns(CheckpointWarning, match="in no model"):
        assert load_flat(*build(), file, strict=False).missing == ["optimizer.#0"]


def test_damage_is_found_before_anything_changes(file):
    torch.save((model := tiny_model()).state_dict(), file)
    flip(file, file.read_bytes().index(frozen(model[1].weight)[2]))
    before = state_of(other := tiny_model(1))
    for call in (load, open_flat, lambda path: load_flat(other, None, path)):
        with pytest.raises(CheckpointError, match=r"old\.anything is damaged"):
            call(file)
    assert state_of(other) == before
    load_flat(other, None, file, verify=False)


def test_a_file_with_no_checksums_loads(file):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tiny_model().state_dict(), file)
    finally:
        torch.serialization.set_crc32_options(True)
    assert frozen(dict(open_flat(file))) == frozen(dict(tiny_model().state_dict()))


def test_mistakes_are_explained(file):
    torch.save({"model": tiny_model().state_dict(), "step": 4}, file)
    assert load_flat(tiny_model(), None, file, step=4).step == 4
    for step in (5, "best"):
        with pytest.raises(CheckpointError, match="has no step"):
            load_flat(tiny_model(), None, file, step=step)
    with pytest.raises(CheckpointError, match="optimizer: not in the checkpoint"):
        load_flat(*tiny_run(), file)
    torch.jit.script(nn.Linear(1, 1)).save(file)
    with pytest.raises(CheckpointError, match="TorchScript"):
        open_flat(file)
    file.write_bytes(pickle.dumps({}))
    with pytest.raises(CheckpointError, match=r"not from torch\.save"):
        open_flat(file)


def test_inspect_and_diff_take_them(file, run, capsys):
    def output(*args):
        assert main([*map(str, args), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    model, opt = tiny_run(steps=1)
    torch.save({"model": model.state_dict(), "optimizer": opt.state_dict(), "step": 1}, file)
    shown = output("inspect", file, "--stats")
    assert (shown["step"], shown["ties"]) == (1, [["0.weight", "4.weight"]])
    assert set(shown["bytes"]) == {"model", "optimizer"}
    first = shown["tensors"][0]
    assert file.read_bytes()[first["offset"] :].startswith(frozen(model[0].weight)[2])
    model[1].bias.data[0] += 1
    save_flat(model, opt, run)
    changes = output("diff", file, run, "--weights")
    assert ([c["name"] for c in changes["changed"]], changes["added"]) == (["1.bias"], [])


PEAK = """
import sys, torch, safetensors.torch, mmweights.loading, mmweights.reading
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
model = torch.nn.Linear(8192, 6144, bias=False)  # 192 MiB
torch.save(model.state_dict(), "a")
torch.save(model.state_dict(), "b", _use_new_zipfile_serialization=False)
safetensors.torch.save_file(model.state_dict(), "c")
open("/proc/self/clear_refs", "w").write("5")
before = peak()
for name in "abc":
    mmweights.load_flat(model, None, name)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_load_needs_no_second_copy(tmp_path):
    assert int(python("-c", PEAK, cwd=tmp_path).stdout) < 64
    for path in tmp_path.iterdir():
        path.unlink()


ORDERED = {
    "columns of a transpose": (lambda: torch.randn(8, 8).T[:2], (1, 2)),
    "every other channel": (lambda: torch.randn(2, 3, 4).permute(0, 2, 1)[:, ::2], (6, 1, 2)),
    "a conjugate transpose": (lambda: torch.randn(3, 4, dtype=torch.cfloat).mH, (1, 4)),
}


@pytest.mark.parametrize("name", ORDERED)
def test_a_view_keeps_its_order_of_dimensions_as_it_does_in_a_run(run, tmp_path, name):
    make, strides = ORDERED[name]
    model, view = torch.nn.Linear(2, 2), make()
    save_flat(model, None, run, extra={"view": view})
    torch.save({"model": model.state_dict(), "view": view}, tmp_path / "old.pt")
    for source in (run, tmp_path / "old.pt"):
        found = load_flat(model, None, source).extra["view"]
        assert torch.equal(found, view)
        assert found.stride() == strides


def test_an_optimizer_that_adds_settings_at_its_first_step_resumes(tmp_path):
    class Warming(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                group["count"] = group.get("count", 0) + 1
                for parameter in group["params"]:
                    parameter -= group["lr"] * group["count"] * parameter.grad

    model, twin = tiny_model(0), tiny_model(1)
    opt, twins_opt = Warming(model.parameters()), Warming(twin.parameters())
    train(model, opt, 2)
    torch.save({"model": model.state_dict(), "optimizer": opt.state_dict()}, tmp_path / "last.pt")
    load_flat(twin, twins_opt, tmp_path / "last.pt")
    for pair in ((model, opt), (twin, twins_opt)):
        torch.manual_seed(2)
        train(*pair)
    assert state_of(twin) == state_of(model)
    assert twins_opt.param_groups[0]["count"] == 3


def test_verify_checks_its_checksums(file):
    weight = torch.arange(100.0)
    torch.save({"weight": weight}, file)
    assert main(["verify", str(file)]) == 0
    flip(file, file.read_bytes().index(weight.numpy().tobytes()))
    assert main(["verify", str(file)]) == 3
