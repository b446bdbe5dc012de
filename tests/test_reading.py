"""Reading a run after training: with no model, under a key, and what `info` recorded."""

import argparse
import copy
import dataclasses
import json

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from mmweights import Checkpointer, CheckpointError, load, load_flat, open_flat, save, save_flat
from mmweights.cli.main import main
from mmweights.mirror.bucket import Bucket
from tests.support import flip, frozen, state_of, tiny_model, tiny_run, train


@dataclasses.dataclass
class Config:
    width: int = 8


def test_a_checkpoint_tells_what_it_is_before_there_is_a_model(run):
    model, opt = tiny_run(steps=1)
    sched = torch.optim.lr_scheduler.StepLR(opt, 2)
    info = {"config": Config(), "args": argparse.Namespace(lr=0.1), "loss": torch.tensor(0.5)}
    for step, metric in ((1, 0.25), (2, 0.75)):
        extra = {"sched": sched, "seen": torch.full((3,), step), "epoch": step}
        save_flat(model, opt, run, step=step, metric=metric, extra=extra, info=info)
    best = open_flat(run, step="best")
    assert (best.step, best.path, best.metric) == (1, run / "step-00000001", 0.25)
    assert best.info == info | {"config": {"width": 8}}
    expected = {"seen": torch.full((3,), 1), "epoch": 1, "sched": sched.state_dict()}
    assert frozen(dict(best.extra)) == frozen(expected) == frozen(load(run, step="best")["extra"])
    assert (load(run)["step"], load(run, step=1)["info"]) == (2, best.info)
    assert load_flat(model, None, run).metric == 0.75
    with pytest.raises(KeyError):
        best.extra["absent"]


def test_only_what_is_asked_for_is_read(run):
    extra = {"replay": torch.ones(100), "epoch": 3}
    path = save_flat(*tiny_run(steps=1), run, extra=extra, info={"a": 1}).path
    next(path.glob("optimizer-*")).unlink()
    flip(next(path.glob("extra-*")))
    opened = open_flat(run)
    assert (opened.info, opened.extra["epoch"], "replay" in opened.extra) == ({"a": 1}, 3, True)
    with pytest.raises(CheckpointError, match=r"extra\.replay"):
        opened.extra["replay"]


def test_extra_can_be_read_after_its_checkpoint_has_been_retired(run):
    model = tiny_model()
    save_flat(model, None, run, extra={"seen": torch.zeros(9)})
    opened = open_flat(run, verify=False)
    for value in (1.0, 2.0, 3.0):
        save_flat(model, None, run, extra={"seen": torch.full((9,), value)}, keep=1)
    assert torch.equal(opened.extra["seen"], torch.zeros(9))


def test_the_info_of_a_checkpoint_in_a_bucket_costs_only_its_manifest(run, bucket, monkeypatch):
    model = tiny_model()
    save_flat(model, None, run, info={"a": 1}, extra={"ema": tiny_model(1)}, mirror=bucket).wait()
    keys = []
    real = Bucket.read
    monkeypatch.setattr(Bucket, "read", lambda *args: keys.append(args[1]) or real(*args))
    opened = open_flat(bucket, verify=False)
    assert opened.info == {"a": 1}
    assert {key.split("/")[-1] for key in keys} == {"manifest.msgpack"}
    assert torch.equal(opened["1.bias"], model[1].bias)
    assert torch.equal(opened.extra["ema"]["1.bias"], tiny_model(1)[1].bias)
    load_flat(model, None, bucket, key="ema")
    assert state_of(model) == state_of(tiny_model(1))


def test_other_formats_and_trees_have_the_same_attributes(tmp_path):
    tree = {"model": tiny_model().state_dict(), "iter_num": 7, "model_args": {"width": 8}}
    torch.save(tree, tmp_path / "ckpt.pt")
    save(tree, tmp_path / "tree")
    for name, step in (("ckpt.pt", 7), ("tree", 0)):
        opened = open_flat(tmp_path / name)
        assert (opened.step, opened.metric, opened.info) == (step, None, {})
        assert opened.extra["model_args"] == {"width": 8}
        with pytest.raises(CheckpointError, match="has no step 3"):
            load(tmp_path / name, step=3)


def test_info_is_shown_and_never_put_back(run, capsys):
    for max_iters in (2, 4):
        config = {"max_iters": max_iters}
        model, opt = tiny_run()
        with Checkpointer(model, opt, run, info={"config": config}) as loop:
            for step in range(loop.step + 1, config["max_iters"] + 1):
                train(model, opt)
                loop.after_step(step)
    assert [open_flat(run, step=n).info["config"]["max_iters"] for n in (2, 4)] == [2, 4]
    assert load_flat(model, opt, run).extra == {}
    assert main(["inspect", str(run)]) == 0
    assert '{"max_iters": 4}' in capsys.readouterr().out
    assert main(["inspect", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["info"] == {"config": {"max_iters": 4}}


def test_convert_keeps_info_or_says_that_it_did_not(run, tmp_path, capsys):
    save_flat(*tiny_run(steps=1), run, info={"commit": "abc"})
    assert main(["convert", str(run), str(tmp_path / "all.pt")]) == 0
    assert torch.load(tmp_path / "all.pt")["info"] == {"commit": "abc"}
    assert main(["convert", str(run), str(tmp_path / "small"), "--weights-only"]) == 0
    assert open_flat(tmp_path / "small").info == {"commit": "abc"}
    assert main(["convert", str(run), str(tmp_path / "model.safetensors")]) == 0
    assert "holds only weights: info" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("info", "error", "words"),
    [
        (Config(), TypeError, "info must be a dict"),
        ({"net": nn.Linear(1, 1)}, CheckpointError, "info.net: info takes plain values"),
        ({"config": {"act": lambda x: x}}, CheckpointError, "info.config.act"),
    ],
)
def test_info_that_cannot_be_stored_is_refused_before_the_first_step(run, info, error, words):
    with pytest.raises(error, match=words):
        save_flat(tiny_model(), None, run, info=info)
    with pytest.raises(error, match=words), Checkpointer(tiny_model(), None, run, info=info):
        raise AssertionError("the block was entered")


class LikeTimms(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.module = copy.deepcopy(model)


class Holder:
    def __init__(self, model):
        self.state_dict = lambda: {"decay": 0.9, "shadow": model.state_dict()}
        self.load_state_dict = lambda state: None


AVERAGES = {
    "a module": ("ema", copy.deepcopy),
    "AveragedModel": ("ema", AveragedModel),
    "AveragedModel of a compiled model": ("ema", lambda m: AveragedModel(torch.compile(m))),
    "timm's wrapper": ("ema", LikeTimms),
    "a state_dict": ("ema", lambda model: model.state_dict()),
    "a wrapper's state_dict": ("ema", lambda model: AveragedModel(model).state_dict()),
    "nested": ("ema.slow", lambda model: {"slow": AveragedModel(model), "fast": tiny_model(2)}),
    "a part": ("ema.average", lambda model: nn.ModuleDict({"average": model, "b": nn.PReLU()})),
    "within an object": ("ema.shadow", Holder),
}


@pytest.mark.parametrize("kind", AVERAGES)
def test_a_key_gives_the_average_under_the_bare_models_names(run, kind):
    key, wrap = AVERAGES[kind]
    average, _ = tiny_run(seed=1, steps=2)
    path = save_flat(*tiny_run(steps=1), run, extra={"ema": wrap(average), "epoch": 3}).path
    for file in (*path.glob("model-*"), *path.glob("optimizer-*")):
        file.unlink()
    served = tiny_model(3)
    assert load_flat(served, None, run, key=key).extra["epoch"] == 3
    assert state_of(served) == state_of(average)
    assert served[4].weight is served[0].weight
    assert frozen(dict(open_flat(run, key=key))) == frozen(dict(average.state_dict()))


def test_a_key_reads_no_other_tensors_of_extra(run):
    extra = {"replay": torch.ones(100), "ema": tiny_model(1).state_dict()}
    path = save_flat(tiny_model(), None, run, extra=extra).path
    flip(next(path.glob("extra-*")))
    assert load_flat(tiny_model(), None, run, key="ema").extra == {}
    with pytest.raises(CheckpointError, match=r"extra\.replay"):
        load_flat(tiny_model(), None, run)


def test_a_key_loads_into_a_wrapper_of_the_same_kind_too(run):
    average = AveragedModel(tiny_model(1))
    average.update_parameters(tiny_model(2))
    save_flat(tiny_model(), None, run, extra={"ema": average})
    served = AveragedModel(tiny_model())
    load_flat(served, None, run, key="ema")
    assert state_of(served) == state_of(average)


@pytest.mark.parametrize("writer", [torch.save, save])
def test_a_key_is_a_path_in_somebodys_dict(tmp_path, writer):
    average = tiny_model(1)
    tree = {"model": tiny_model().state_dict(), "avg": {"ema": AveragedModel(average).state_dict()}}
    writer(tree, tmp_path / "saved")
    served = tiny_model(2)
    load_flat(served, None, tmp_path / "saved", key="avg.ema")
    assert state_of(served) == state_of(average)
    assert open_flat(tmp_path / "saved", key="avg.ema").keys() == average.state_dict().keys()
    with pytest.raises(CheckpointError, match=r"'ema'.*model.*avg"):
        load_flat(served, None, tmp_path / "saved", key="ema")


def test_a_key_picks_one_of_several_models(run):
    save_flat({"gen": tiny_model(1), "disc": nn.Linear(2, 2)}, None, run)
    served = tiny_model()
    load_flat(served, None, run, key="gen")
    assert state_of(served) == state_of(tiny_model(1))


@pytest.mark.parametrize("key", ["average", "epoch"])
def test_an_unknown_keys_error_lists_those_that_there_are(run, key):
    extra = {"ema": AveragedModel(tiny_model()), "teacher": tiny_model().state_dict(), "epoch": 1}
    save_flat(tiny_model(), None, run, extra=extra)
    served = tiny_model(1)
    with pytest.raises(CheckpointError, match=f"key '{key}'. It has 'ema', 'teacher'"):
        load_flat(served, None, run, key=key, strict=False)
    with pytest.raises(CheckpointError, match="It has 'ema', 'teacher'"):
        open_flat(run, key=key)
    assert state_of(served) == state_of(tiny_model(1))
