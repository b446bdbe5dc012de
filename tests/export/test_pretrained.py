"""The config of a model's folder goes along with its weights."""

import json

import pytest
import torch
import transformers
from torch import nn

from mmweights import CheckpointWarning, load_flat, save_flat
from mmweights.cli.main import main


@pytest.fixture
def folder(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2))
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "dtype": "float32"}')
    return tmp_path


def export(folder, *options):
    return main(["convert", str(folder), str(folder / "out"), "--pretrained", *options])


def test_the_config_names_the_dtype_of_a_cast(folder):
    assert export(folder, "--dtype=bf16") == 0
    config = json.loads((folder / "out" / "config.json").read_bytes())
    assert config == {"model_type": "gpt2", "dtype": "bfloat16"}


def test_a_part_of_the_model_goes_without_it(folder, capsys):
    assert export(folder, "--model-key=0") == 0
    assert [path.name for path in (folder / "out").iterdir()] == ["model.safetensors"]
    assert "no config" in capsys.readouterr().out


def test_it_does_not_make_a_plain_model_of_an_adapted_one(folder, capsys):
    torch.save({"layer.lora_A.weight": torch.ones(1)}, folder / "pytorch_model.bin")
    assert export(folder) == 1
    assert "PEFT model" in capsys.readouterr().err


def test_a_broken_config_stops_nothing_that_does_not_need_it(folder):
    (folder / "config.json").write_text("{")
    load_flat(nn.Sequential(nn.Linear(2, 2)), None, folder)
    assert main(["convert", str(folder), str(folder / "out.safetensors")]) == 0


def test_a_config_that_is_lost_to_a_change_in_transformers_is_named(run):
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=8)
    )
    del model.generation_config
    with pytest.warns(CheckpointWarning, match="config is not saved.*generation_config"):
        save_flat(model, None, run)
