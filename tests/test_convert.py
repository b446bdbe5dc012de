import argparse
import errno
import json
import os
import shutil
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import mmweights
from mmweights import load_flat, open_flat, save_flat
from mmweights.cli.main import main
from mmweights.store import fs
from tests.support import (
    flip,
    frozen,
    logits_of,
    pretrained,
    state_of,
    steps_in,
    tiny_model,
    tiny_run,
    train,
)

INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def convert(capsys):
    def call(*args):
        capsys.readouterr()
        code = main(["convert", *map(str, args), "--json"])
        out, err = capsys.readouterr()
        assert code == 0, err
        return json.loads(out)

    return call


@pytest.fixture
def refused(capsys):
    """The message of a conversion that fails, and leaves every file as it was."""

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def call(*args):
        capsys.readouterr()
        before = files()
        assert main(["convert", *map(str, args)]) == 1
        assert files() == before
        message = capsys.readouterr().err
        assert message.count("\n") == 1
        return message

    return call


def weights(state):
    return frozen(dict(state))


def save_as_a_loop_would(model, opt, path="old.pt", **more):
    torch.save({"model": model.state_dict(), "optimizer": opt.state_dict(), **more}, path)


# Moving over mid-run


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.AdamW([{"params": p[:2], "lr": 0.1}, {"params": p[2:]}], lr=0.01),
        lambda p: torch.optim.AdamW(p, lr=0.01, fused=True),
        lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
        lambda p: torch.optim.NAdam(p),
        lambda p: torch.optim.Adafactor(p),
    ],
    ids=["groups", "fused", "SGD", "NAdam", "Adafactor"],
)
def test_a_torch_save_file_resumes_bit_for_bit(convert, make):
    def build(seed):
        model = tiny_model(seed)
        opt = make(list(model.parameters()))
        return model, opt, torch.optim.lr_scheduler.MultiStepLR(opt, [2, 5])

    def go(model, opt, sched):
        for _ in range(3):
            train(model, opt)
            sched.step()

    go(*(first := build(0)))
    more = {"sched": first[2].state_dict(), "step": 3, "rng": torch.get_rng_state()}
    save_as_a_loop_would(*first[:2], **more)
    go(*first)

    assert convert("old.pt", "run")["step"] == 3
    model, opt, sched = second = build(1)
    loaded = load_flat(model, opt, "run", extra={"sched": sched})
    torch.set_rng_state(loaded.extra["rng"])
    go(*second)
    assert loaded.step == 3
    assert state_of(*second) == state_of(*first)
    assert model[4].weight is model[0].weight
    save_flat(model, opt, "run", step=6, extra={"sched": sched})
    assert steps_in("run") == [3, 6]


@pytest.mark.parametrize(
    "model_key, optimizer_key, step_key",
    [
        ("model_state_dict", "optimizer_state_dict", "global_step"),
        ("state_dict", "optim", "iter_num"),
        ("backbone", "solver", "epoch"),
    ],
)
def test_the_usual_keys_are_found(convert, model_key, optimizer_key, step_key):
    first = tiny_run(steps=2)
    saved = {"epoch": 1, model_key: first[0].state_dict(), optimizer_key: first[1].state_dict()}
    torch.save({**saved, step_key: 7}, "old.pth.tar")
    convert("old.pth.tar", "run")
    second = tiny_run(1)
    assert load_flat(*second, "run").step == 7
    assert state_of(*second) == state_of(*first)


@pytest.mark.parametrize("prefix", ["module", "_orig_mod"])
def test_a_file_saved_under_a_wrapper_loads_bare(convert, prefix):
    model, opt = tiny_run(steps=2)
    save_as_a_loop_would(nn.ModuleDict({prefix: model}), opt)
    convert("old.pt", "run", "--step", 2)
    second = tiny_run(1)
    assert load_flat(*second, "run").step == 2
    assert state_of(*second) == state_of(model, opt)


def test_a_final_save_may_replace_the_converted_step(convert):
    save_as_a_loop_would(*(first := tiny_run(steps=2)), step=2)
    convert("old.pt", "run")
    extra = load_flat(*first, "run").extra | {"final": True}
    save_flat(*first, "run", step=2, extra=extra)
    assert load_flat(*tiny_run(1), "run").extra == {"step": 2, "final": True}


def test_several_models_are_chosen_by_key(convert, refused):
    (g, opt_g), (d, opt_d) = tiny_run(0, 1), tiny_run(1, 2)
    things = {"G": g, "D": d, "opt_G": opt_g, "opt_D": opt_d}
    torch.save({name: thing.state_dict() for name, thing in things.items()}, "gan.pt")
    assert "G, D. Choose with --model-key" in refused("gan.pt", "run")
    assert "no key 'E'" in refused("gan.pt", "run", "--model-key", "E")
    assert "not an optimizer" in refused("gan.pt", "run", "--model-key=G", "--optimizer-key=D")

    convert("gan.pt", "run", "--model-key", "G", "--model-key", "D")
    (g2, opt_g2), (d2, opt_d2) = tiny_run(2), tiny_run(3)
    load_flat({"G": g2, "D": d2}, {"opt_G": opt_g2, "opt_D": opt_d2}, "run")
    assert state_of(g2, d2, opt_g2, opt_d2) == state_of(*things.values())

    for source in ("gan.pt", "run"):
        convert(source, "d.pt", "--model-key=D", "--optimizer-key=opt_D", "--force")
        alone = torch.load("d.pt")
        assert [frozen(alone["model"]), frozen(alone["optimizer"])] == state_of(d, opt_d)


def test_a_key_reaches_into_nested_dicts_and_into_names(convert):
    model = tiny_model()
    torch.save({"state": {"net": model.state_dict(), "note": "x"}}, "old.pt")
    convert("old.pt", "run", "--model-key", "state.net")
    assert load_flat(tiny_model(1), None, "run").extra == {"state": {"note": "x"}}
    convert("old.pt", "norm.pt", "--model-key", "state.net.2", "--weights-only")
    assert frozen(norm := torch.load("norm.pt")) == frozen(model[2].state_dict())
    assert norm._metadata == {"": {"version": 2}}


def test_another_optimizer_is_refused_although_the_file_names_no_class(convert):
    save_as_a_loop_would(*tiny_run(steps=1))
    convert("old.pt", "run")
    model = tiny_model()
    with pytest.raises(mmweights.CheckpointError, match="betas"):
        load_flat(model, torch.optim.SGD(model.parameters(), lr=0.1), "run")


@pytest.mark.parametrize("zipped", [True, False])
def test_the_plain_values_of_a_training_loop_come_across(convert, zipped):
    more = {
        "args": argparse.Namespace(lr=0.1, out=Path("a/b")),
        "best": np.float64(0.25),
        "numpy_rng": np.random.RandomState(0).get_state(),
        "curve": [np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)), np.empty(0)],
    }
    saved = {"model": tiny_model().state_dict(), **more}
    torch.save(saved, "old.pt", _use_new_zipfile_serialization=zipped)
    convert("old.pt", "run")
    assert frozen(load_flat(tiny_model(1), None, "run").extra) == frozen(more)
    assert "weights_only=False" in convert("run", "new.pt")["notes"][0]


def test_what_cannot_be_rebuilt_is_named_and_the_rest_is_converted(capsys):
    torch.save({"model": tiny_model().state_dict(), "hook": os.getcwd}, "old.pt")
    assert main(["convert", "old.pt", "run"]) == 0
    assert "posix.getcwd" in capsys.readouterr().err
    assert (
        repr(load_flat(tiny_model(1), None, "run").extra)
        == "{'hook': <placeholder for posix.getcwd>}"
    )


# Out to torch.save's format


def test_stock_torch_resumes_from_an_exported_run(convert):
    model, opt = tiny_run(steps=3)
    sched = torch.optim.lr_scheduler.StepLR(opt, 2)
    save_flat(model, opt, "run", step=3, extra={"sched": sched, "vocab": ["a"]})
    convert("run", "out.pt")
    saved, (model2, opt2) = torch.load("out.pt", weights_only=True), tiny_run(1)
    assert list(saved) == ["model", "optimizer", "step", "vocab", "sched"]
    assert (saved["step"], saved["sched"]) == (3, sched.state_dict())
    assert saved["model"]["4.weight"].data_ptr() == saved["model"]["0.weight"].data_ptr()
    model2.load_state_dict(saved["model"])
    opt2.load_state_dict(saved["optimizer"])
    for pair in ((model, opt), (model2, opt2)):
        torch.manual_seed(5)
        train(*pair, 3)
    assert state_of(model2, opt2) == state_of(model, opt)


def test_exported_weights_carry_the_version_of_every_module(convert):
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.BatchNorm1d(2))
    save_flat(model, None, "run")
    convert("run", "out.bin")
    assert torch.load("out.bin")._metadata == model.state_dict()._metadata
    save_flat(model[0], None, "plain")
    convert("plain", "plain.bin")
    assert torch.load("plain.bin")._metadata == model[0].state_dict()._metadata


def test_versions_are_not_made_up_for_a_file_that_had_none(convert):
    torch.save(dict(tiny_model().state_dict()), "old.pt")
    convert("old.pt", "run")
    convert("run", "out.pt")
    assert not hasattr(torch.load("out.pt"), "_metadata")


def test_an_export_loses_neither_clashing_extras_nor_parameters_outside_the_model(convert):
    model, scale = tiny_model(), nn.Parameter(torch.tensor(0.5))
    opt = torch.optim.SGD([*model.parameters(), scale], lr=0.1)
    save_flat(model, opt, "run", extra={"model": "tiny"})
    convert("run", "out.pt")
    saved = torch.load("out.pt")
    opt.load_state_dict(saved["optimizer"])
    assert saved["extra"] == {"model": "tiny"}
    assert saved["optimizer"]["outside"] == {"#0": 0.5}


def test_any_tree_goes_to_a_pt_file_as_it_is_with_its_views(convert):
    base = torch.arange(10.0)
    mmweights.save([base, base[2:5], {"n": 1}], "tree")
    convert("tree", "out.pt")
    whole, view, rest = torch.load("out.pt")
    whole[2] = -1
    assert (view.tolist(), rest) == ([-1, 3, 4], {"n": 1})


def test_the_step_and_the_average_can_be_chosen_from_a_run(convert, refused):
    ema = tiny_model(9)
    for step, metric in enumerate([0.5, 0.1, 0.3], 1):
        save_flat(tiny_model(step), None, "run", step=step, metric=metric, extra={"ema": ema})
    for args, expected in [
        ([], tiny_model(3)),
        (["--step=1"], tiny_model(1)),
        (["--step=best"], tiny_model(2)),
        (["--model-key=ema"], ema),
    ]:
        convert("run", "out.pt", "--weights-only", "--force", *args)
        assert frozen(torch.load("out.pt")) == frozen(expected.state_dict())
    assert "no step 4" in refused("run", "x.pt", "--step=4")
    assert "needs a run" in refused("out.pt", "x", "--step=best")


# Safetensors


@pytest.mark.parametrize("shards", [[], ["--shard-size", "300"]])
def test_ties_are_stored_once_in_safetensors_and_come_back(convert, shards):
    model, opt = tiny_run(steps=2)
    save_flat(model, opt, "run", step=2)
    files = convert("run", "hf/model.safetensors", *shards)["files"]
    stored = [n for f in files if f.endswith("tensors") for n in safetensors.torch.load_file(f)]
    assert sorted(stored) == sorted(set(model.state_dict()) - {"4.weight"})
    assert (len(files) > 2) == bool(shards)
    assert convert("hf", "back")["notes"] == []
    back = open_flat("back", step=2)
    assert weights(back) == weights(model.state_dict())
    assert back["4.weight"].data_ptr() == back["0.weight"].data_ptr()


def test_save_model_and_load_model_agree_about_ties_and_metadata_is_kept(convert):
    model = tiny_model()
    safetensors.torch.save_model(model, "in.safetensors", {"licence": "MIT"})
    convert("in.safetensors", "run")
    convert("run", "out.safetensors")
    safetensors.torch.load_model(second := tiny_model(1), "out.safetensors")
    assert state_of(second) == state_of(model)
    with safetensors.safe_open("out.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "licence": "MIT", "4.weight": "0.weight"}
    Path("ordinary").touch()
    assert os.stat("out.safetensors").st_mode == os.stat("ordinary").st_mode


def test_tensors_in_any_layout_go_to_safetensors(convert):
    flat = torch.arange(24.0)
    state = {
        "whole": flat,
        "inside": flat[4:8],
        "gaps": flat[::5],
        "last": torch.randn(2, 3, 4, 5).bfloat16().to(memory_format=torch.channels_last),
        "large": torch.randn(1100, 1000).T,
        "expanded": torch.ones(1).expand(3, 3),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "empty": flat[3:3],
        "scalar": torch.tensor(True),
    }
    torch.save(state, "old.pt")
    convert("old.pt", "run")
    for source in ("old.pt", "run"):
        assert "whole, inside" in convert(source, "out.safetensors", "--force")["notes"][0]
        assert weights(safetensors.torch.load_file("out.safetensors")) == weights(state)


@pytest.mark.parametrize(
    "value, message",
    [
        (torch.eye(2).to_sparse(), "only dense tensors"),
        ({"n": 1}, "only dense tensors"),
        (torch.ones(1, dtype=torch.complex128), "complex128"),
    ],
)
def test_what_safetensors_cannot_hold_is_refused(refused, value, message):
    torch.save({"a": torch.ones(1), "a._extra_state": value}, "old.pt")
    assert message in refused("old.pt", "out.safetensors")


def test_the_safetensors_package_is_not_needed(convert, monkeypatch):
    save_flat(tiny_model(), None, "run")
    for name in ("safetensors", "safetensors.torch"):
        monkeypatch.setitem(sys.modules, name, None)
    convert("run", "out.safetensors")
    assert weights(open_flat("out.safetensors")) == weights(tiny_model().state_dict())


@pytest.fixture
def sharded(convert):
    torch.save(tiny_model().state_dict(), "old.pt")
    convert("old.pt", INDEX, "--shard-size", "0.4KB")
    return json.loads(Path(INDEX).read_text())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows_is_read(convert, sharded, encoding):
    sharded["metadata"]["total_size"] = float("nan")  # Only the weight map matters.
    Path(INDEX).write_text(json.dumps(sharded, indent=1), encoding, newline="\r\n")
    convert(INDEX, "run")
    assert weights(open_flat("run")) == weights(tiny_model().state_dict())


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "weight_map"),
        ('{"weight_map": {}}', "weight_map"),
        ('{"weight_map": {"a": 1}}', "inside its folder"),
        ('{"weight_map": {"a": "../old.pt"}}', "inside its folder"),
        ('{"weight_map": {"a": "/old.pt"}}', "inside its folder"),
        ('{"weight_map": {"a": "gone.safetensors"}}', "gone.safetensors, which is missing"),
        ('{"weight_map": {"a": "old.pt"}}', "lack: a in old.pt"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_index_is_explained(refused, sharded, text, message):
    Path(INDEX).write_text(text)
    assert message in refused(INDEX, "run")


def test_shards_from_torch_save_are_read_through_their_index(convert):
    a, b = {"a": torch.ones(2)}, {"b": torch.zeros(3), "c": torch.ones(1)}
    torch.save(a, "1.bin")
    torch.save(b, "2.bin")
    listing = {"weight_map": {"a": "1.bin", "b": "2.bin"}}
    Path("pytorch_model.bin.index.json").write_text(json.dumps(listing))
    assert convert(".", "run")["notes"] == ["Kept, though the index does not list them: c."]
    assert weights(open_flat("run")) == weights(a | b)


# A small file for inference


@pytest.mark.parametrize("target", ["out.safetensors", "out.pt", "small"])
def test_casting_keeps_ties_and_integers_and_needs_no_optimizer_files(convert, target):
    model, opt = tiny_run(steps=2)
    saved = save_flat(model, opt, "run")
    for path in saved.path.glob("optimizer-*"):
        path.unlink()
    assert convert("run", target, "--weights-only", "--dtype", "bf16")["optimizers"] == 0
    convert(target, "back.pt")
    back = torch.load("back.pt")
    assert weights(back) == weights(model.bfloat16().state_dict())
    assert back["4.weight"].data_ptr() == back["0.weight"].data_ptr()


def test_a_cast_that_overflows_is_refused(refused):
    state = {"big": torch.tensor([1e6]), "mask": torch.tensor([-torch.inf])}
    torch.save(state, "old.pt")
    message = refused("old.pt", "out.pt", "--dtype", "float16")
    assert "big" in message and "mask" not in message


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_direction_holds_the_model_in_memory():
    from mmweights.convert import Conversion, convert

    def anonymous():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) << 10

    def growth(source, target, **options):
        before, seen = anonymous(), []
        convert(
            Conversion(Path(source), Path(target), **options), lambda *_: seen.append(anonymous())
        )
        return max(seen) - before

    torch.save({"w": torch.ones(4096, 6144)}, "a.pt")  # 96 MiB
    assert growth("a.pt", "b") < 40 << 20
    assert growth("b", "c.safetensors") < 40 << 20
    assert growth("b", "half.safetensors", dtype="bfloat16") < 40 << 20
    assert growth("c.safetensors", "d") < 40 << 20
    assert growth("d", "e.pt", dtype="bfloat16") < 40 << 20


# Mistakes and failures


@pytest.mark.parametrize("target", ["out.pt", "out.safetensors", "out"])
def test_nothing_is_replaced_unasked(convert, refused, target):
    for seed in (0, 1):
        torch.save(tiny_model(seed).state_dict(), f"{seed}.pt")
    convert("0.pt", target)
    assert "--force" in refused("1.pt", target)
    convert("1.pt", target, "--force")
    convert(target, "back.pt", "--weights-only")
    assert weights(torch.load("back.pt")) == weights(tiny_model(1).state_dict())


def test_shards_and_a_single_file_replace_each_other_even_in_place(convert, refused, sharded):
    Path("config.json").touch()
    assert f"{INDEX} exists" in refused(INDEX, "model.safetensors")
    convert(INDEX, "model.safetensors", "--force")
    assert sorted(os.listdir()) == ["config.json", "model.safetensors", "old.pt"]
    assert "model.safetensors exists" in refused("old.pt", INDEX)
    files = convert("model.safetensors", INDEX, "--force")["files"]
    assert files == ["model-00001-of-00001.safetensors", INDEX]
    assert sorted(os.listdir()) == sorted(["config.json", "old.pt", *files])


@pytest.mark.parametrize("target", ["out.pt", "out.safetensors", "out"])
def test_a_failed_write_leaves_the_old_destination(convert, refused, monkeypatch, target):
    def full(fd):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    torch.save(tiny_model().state_dict(), "old.pt")
    convert("old.pt", target)
    monkeypatch.setattr(fs, "sync_file", full)
    assert "No space" in refused("old.pt", target, "--force", "--dtype=fp16")


@pytest.mark.skipif(sys.platform != "linux", reason="sets a limit on file size")
@pytest.mark.parametrize("target", ["out.pt", "out.safetensors", "out"])
def test_a_write_that_runs_out_of_room_says_so(capsys, target):
    import resource

    torch.save({"w": torch.ones(1 << 20)}, "old.pt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        code = main(["convert", "old.pt", target])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1
    assert "File too large" in capsys.readouterr().err
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["old.pt"]


@pytest.mark.parametrize("name", ["in.pt", "in.safetensors"])
def test_a_source_that_is_cut_short_is_explained(convert, refused, name):
    save_flat(tiny_model(), None, "run")
    convert("run", name)
    data = Path(name).read_bytes()
    for size in (1, 9, 70, len(data) // 2, len(data) - 30):
        Path(name).write_bytes(data[:size])
        assert name in refused(name, "out")


def test_a_damaged_checkpoint_is_not_exported(refused):
    flip(next(save_flat(tiny_model(), None, "run").path.glob("model-*")))
    assert "0.weight" in refused("run", "out.safetensors")


def test_ordinary_mistakes_are_explained(refused):
    save_flat(*tiny_run(), "run")
    torch.save([1], "list.pt")
    torch.save(OrderedDict(loss=1.0), "log.pt")
    Path("pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("empty.pt").touch()
    os.mkdir("folder.ckpt")
    for args, message in [
        (["absent.pt", "out"], "No such file"),
        (["empty.pt", "out"], "it is empty"),
        (["pointer.bin", "out"], "git lfs pull"),
        (["list.pt", "out"], "no weights among the keys: 0"),
        (["log.pt", "out"], "no weights among the keys: loss"),
        (["folder.ckpt", "out"], "not a run"),
        (["run", "out"], "already"),
        (["run", "out.onnx"], "ends in .safetensors"),
        (["run", "out.pt", "--shard-size=1GB"], "--shard-size needs"),
        (["run", "folder.ckpt", "--force"], "directory"),
    ]:
        assert message in refused(*args)


@pytest.mark.parametrize(
    "option", ["--step=-1", "--shard-size=big", "--shard-size=0", "--dtype=int8"]
)
def test_a_wrong_option_is_a_usage_error(option):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "a", "b", option])


# A real model


@pytest.fixture(scope="module")
def distilgpt2():
    return Path(pretrained("distilbert/distilgpt2"))


def language_model(folder):
    from transformers import GPT2LMHeadModel

    model, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert model.lm_head.weight is model.transformer.wte.weight
    return model


TOKENS = torch.tensor([[464, 2068, 7586, 21831, 18045, 625, 262, 16931]])


@torch.no_grad()
def logits(model):
    return logits_of(model, TOKENS)


@pytest.mark.long
def test_distilgpt2_gives_the_same_logits_after_a_round_trip(convert, distilgpt2):
    convert(distilgpt2 / "model.safetensors", "run")
    convert("run", "out/model.safetensors")
    shutil.copy(distilgpt2 / "config.json", "out")
    assert logits(language_model("out")) == logits(language_model(distilgpt2))
    shutil.rmtree("run")
    shutil.rmtree("out")


@pytest.mark.long
def test_a_fine_tune_of_distilgpt2_gives_the_same_logits_from_shards(convert, distilgpt2):
    torch.manual_seed(0)
    model = language_model(distilgpt2)
    before = logits(model)
    model.requires_grad_(False)
    opt = torch.optim.AdamW(model.transformer.h[-1].requires_grad_().parameters(), lr=1e-4)
    for _ in range(2):
        opt.zero_grad()
        model.train()(TOKENS, labels=TOKENS).loss.backward()
        opt.step()
    save_flat(model, opt, "run", step=2)
    assert len(convert("run", "out/model.safetensors", "--shard-size", "200MB")["files"]) == 3
    model.config.save_pretrained("out")
    assert logits(language_model("out")) == logits(model) != before
    shutil.rmtree("run")
    shutil.rmtree("out")


def test_the_optimizer_and_the_step_are_found_beside_a_nested_model(convert):
    model, opt = tiny_run(steps=2)
    state = {"model": model.state_dict(), "optimizer": opt.state_dict(), "step": 7}
    torch.save({"state": state}, "old.pt")
    convert("old.pt", "run", "--model-key", "state.model")
    assert load_flat(*(other := tiny_run(seed=1)), "run").step == 7
    assert state_of(*other) == state_of(model, opt)
    assert any("the optimizer" in note for note in convert("run", "new.safetensors")["notes"])


def test_a_torch_file_that_was_zipped_again_keeps_its_values(tmp_path):
    torch.save(weights := tiny_run()[0].state_dict(), tmp_path / "first.pt")
    with (
        zipfile.ZipFile(tmp_path / "first.pt") as stored,
        zipfile.ZipFile(tmp_path / "again.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    assert main(["convert", str(tmp_path / "again.pt"), str(tmp_path / "run")]) == 0
    assert frozen(dict(open_flat(tmp_path / "run"))) == frozen(dict(weights))
