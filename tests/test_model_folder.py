"""safetensors=True, and convert --pretrained."""

import json
import os
import shutil

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn

from mmweights import CheckpointError, checkpoints, load_flat, open_flat, save_flat
from mmweights.cli.main import main
from mmweights.store import fs
from tests.format.released import counting, training
from tests.mirror.places import keys
from tests.ranks.launch import launch
from tests.ranks.runs import build
from tests.sources.models import MODELS, seeded
from tests.store.scenarios import adopt
from tests.support import ROOT, flip, frozen, logits_of, state_of, steps_in, tiny_run

TOKENS = torch.tensor([[1, 5, 9, 2]])


def logits(model):
    return logits_of(model, TOKENS)


def read(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: t for file in files for name, t in safetensors.torch.load_file(file).items()}


@pytest.mark.parametrize("options", [{}, {"blocking": False, "overlap": True}, {"io": "plain"}])
@pytest.mark.parametrize("name", ["tied", "Qwen3-MoE", "GPT-NeoX"])
def test_a_checkpoint_is_a_model_folder_and_resumes(run, name, options):
    model = seeded(0, MODELS[name])
    opt = torch.optim.AdamW(model.parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    opt.step()
    (saved := save_flat(model, opt, run, safetensors=True, **options)).wait()
    folder = shutil.copytree(saved.path, run / "copy")
    loaded, report = hf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert logits(loaded) == logits(model)
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    other = seeded(1, MODELS[name])
    load_flat(other, fresh := torch.optim.AdamW(other.parameters()), folder)
    assert state_of(other, fresh) == state_of(model, opt)
    assert main(["verify", str(folder)]) == 0


def test_tensors_of_any_dtype_and_layout_are_packed(run):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        model.register_buffer("odd", torch.randint(9, (3,), dtype=torch.uint8))
        model.register_buffer("turned", torch.randn(1100, 1001).double().T)
        model.register_buffer("halves", torch.randn(7).half()[::2])
        model.register_buffer("empty", torch.empty(0, 2))
        return model

    saved = save_flat(model := make(0), None, run, safetensors=True)
    assert frozen(read(saved.path)) == frozen(dict(model.state_dict()))
    index = json.loads((saved.path / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == model.state_dict().keys()
    assert {*index["weight_map"].values()} == {p.name for p in saved.path.glob("*.safetensors")}
    load_flat(other := make(1), None, run)
    assert state_of(other) == state_of(model)


def test_frozen_weights_are_shared_files_are_reused_and_retention_knows_its_own(run):
    model = seeded(0, MODELS["tied"])
    model.model.layers.requires_grad_(False)
    inodes = []
    for _ in range(4):
        model.lm_head.weight.data += 1
        path = save_flat(model, None, run, keep=1, safetensors=True).path
        inodes.append({file.stat().st_ino for file in path.glob("*.safetensors")})
    assert len(inodes[0] & inodes[1]) == 1
    assert inodes[3] == inodes[1]
    assert logits(hf.AutoModelForCausalLM.from_pretrained(path)) == logits(model)
    (path / "tokenizer.json").write_text("{}")
    (plain := save_flat(model, None, run, keep=1).path / "config.json").write_text("{}")
    save_flat(model, None, run, keep=1)
    assert (os.listdir(path), os.listdir(plain.parent)) == (["tokenizer.json"], ["config.json"])


def test_damage_is_found_in_the_values_and_the_header(run):
    for offset in (9, 9000):
        path = save_flat(MODELS["tied"](), None, run, safetensors=True).path
        flip(path / "model.safetensors", offset)
        assert main(["verify", str(path)]) == 3


def test_a_changed_config_is_named_and_is_no_damage(run, capsys):
    flip(save_flat(MODELS["tied"](), None, run, safetensors=True).path / "config.json", 1)
    assert main(["verify", str(run)]) == 0
    assert "config.json has been changed" in capsys.readouterr().out


@pytest.mark.parametrize("before, after", [(True, True), (True, False), (False, True)])
def test_a_step_that_is_saved_again_is_the_old_or_the_new_at_every_call(
    run, monkeypatch, before, after
):
    old, new = (tiny_run(seed)[0] for seed in (0, 1))
    path = save_flat(old, None, run, step=1, safetensors=before).path
    (path / "notes.txt").touch()
    adopt(new, path)
    copies = []

    def watched(real):
        def call(*args):
            copies.append(shutil.copytree(run, run.with_name(f"crash{len(copies)}")))
            real(*args)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "unlink", "remove_directory"):
            patch.setattr(fs, name, watched(getattr(fs, name)))
        save_flat(new, None, run, step=1, safetensors=after)
    seen = []
    for copy in (*copies, run):
        load_flat(model := tiny_run(2)[0], None, copy)
        seen.append([state_of(old), state_of(new)].index(state_of(model)))
        save_flat(model, None, copy, step=2)
        assert sorted(os.listdir(copy)) == ["step-00000001", "step-00000002"]
        assert (copy / "step-00000001" / "notes.txt").exists()
    assert (seen == sorted(seen), seen[0], seen[-1]) == (True, 0, 1)
    assert bool(read(path)) == after


@pytest.mark.parametrize("where", ["directory", "bucket"])
def test_a_mirror_takes_them_and_retires_them(run, tmp_path, request, where):
    mirror = request.getfixturevalue("bucket") if where == "bucket" else tmp_path / "mirror"
    for seed, step in enumerate([1, 2, 2, 2]):
        model = seeded(seed, MODELS["tied"])
        if seed > 1:
            adopt(model, run / "step-00000002")
        save_flat(model, None, run, step=step, keep=1, safetensors=True, mirror=mirror).wait()
        assert frozen(dict(open_flat(mirror))) == frozen(dict(model.state_dict()))
    assert sorted(keys(mirror)) == sorted(str(p.relative_to(run)) for p in run.glob("step-*/*"))
    if where == "bucket":
        assert main(["convert", mirror, str(tmp_path / "fetched")]) == 0
        folder = checkpoints(tmp_path / "fetched")[0].path
        assert logits(hf.AutoModelForCausalLM.from_pretrained(folder)) == logits(model)


def test_what_cannot_be_laid_out_is_refused_with_the_command(run):
    model = nn.Linear(4, 4)
    model.register_buffer("part", model.weight.detach()[1:])
    with pytest.raises(
        CheckpointError, match=r"weight, part overlap.*convert RUN FOLDER --pretrained"
    ):
        save_flat(model, None, run, safetensors=True)
    model.part = torch.eye(2).to_sparse()
    with pytest.raises(CheckpointError, match=r"part is not a dense.*convert RUN FILE\.pt"):
        save_flat(model, None, run, safetensors=True)
    assert steps_in(run) == []


def _on_two_ranks(rank, run):
    with pytest.raises(CheckpointError, match=r"shards of.*--pretrained"):
        save_flat(*build("fsdp"), run, safetensors=True)
    model, opt = build("ddp", steps=2)
    path = save_flat(model, opt, run, safetensors=True, group=dist.group.WORLD).path
    load_flat(*(other := build("ddp", seed=1)), run, group=dist.group.WORLD)
    assert state_of(*other) == state_of(model, opt)
    found, own = read(path), model.module.state_dict()
    return len(found), all(torch.equal(found[name], own[name]) for name in found)


def test_replicas_are_laid_out_and_shards_are_refused(run):
    assert launch(2, _on_two_ranks, run)[0] == (len(open_flat(run)) - 1, True)  # One is tied.


def test_convert_writes_a_whole_model_folder(run, tmp_path, capsys):
    save_flat(model := MODELS["Mixtral"](), None, run)
    command = ["convert", str(run), str(tmp_path / "out"), "--pretrained"]
    assert main([*command, "--shard-size=8KB"]) == 0
    assert logits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")) == logits(model)
    assert main(command) == 1
    assert "--force" in capsys.readouterr().err
    assert main([*command, "--force", "--dtype=bf16"]) == 0
    assert sorted(os.listdir(tmp_path / "out")) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


@pytest.mark.parametrize("resized", [False, True])
def test_a_peft_model_gives_an_adapter_folder_with_only_the_adapter(run, tmp_path, resized):
    MODELS["tied"]().save_pretrained(tmp_path / "base")

    def base():
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        resized and model.resize_token_embeddings(40, mean_resizing=False)
        return model

    config = peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["norm"])
    (model := peft.get_peft_model(base(), config)).save_pretrained(tmp_path / "theirs")
    save_flat(model, None, run)
    assert main(["convert", str(run), str(tmp_path / "out"), "--pretrained"]) == 0
    assert sorted(os.listdir(tmp_path / "out")) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    for folder in (tmp_path / "out", save_flat(model, None, run, safetensors=True).path):
        assert {*open_flat(folder / "adapter_model.safetensors")} == {*read(tmp_path / "theirs")}
        assert logits(peft.PeftModel.from_pretrained(base(), folder)) == logits(model)


def test_the_frozen_fixture_of_this_layout_loads():
    folder = ROOT / "tests" / "fixtures" / "v2" / "safetensors" / "step-00000007"
    model, opt, sched = training()
    assert load_flat(model, opt, folder, extra={"sched": sched}).step == 7
    assert torch.equal(model[1].weight, counting(4, 3))
    assert torch.equal(read(folder)["0.weight"], counting(4, 3))
    assert main(["verify", str(folder)]) == 0
