"""Safetensors, and the folders that transformers and PEFT write."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf

from mmweights import CheckpointError, load, load_flat, open_flat, save_flat
from mmweights.cli.main import main
from tests.sources.models import MODELS, seeded
from tests.support import frozen, state_of, tiny_model


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
@pytest.mark.parametrize("name", MODELS)
def test_a_folder_loads_into_the_model_that_wrote_it(tmp_path, name, shard_size):
    (model := seeded(0, MODELS[name])).save_pretrained(tmp_path / "hf", max_shard_size=shard_size)
    assert main(["convert", str(tmp_path / "hf"), str(tmp_path / "run")]) == 0
    torch.save(model.state_dict(), tmp_path / "plain.pt")
    for source in ("hf", "run", "plain.pt"):
        other = seeded(1, MODELS[name])
        addresses = [p.data_ptr() for p in other.parameters()]
        loaded = load_flat(other, None, tmp_path / source)
        assert (loaded.missing, loaded.unexpected) == ([], [])
        assert state_of(other) == state_of(model)
        assert [p.data_ptr() for p in other.parameters()] == addresses


def test_experts_load_into_another_dtype_and_onto_the_meta_device(tmp_path):
    (model := MODELS["Mixtral"]()).save_pretrained(tmp_path)
    with torch.device("meta"):
        empty = MODELS["Mixtral"]()
    with pytest.warns(UserWarning, match="inv_freq"):
        load_flat(empty, None, tmp_path, assign=True)
    assert state_of(empty) == state_of(model)
    load_flat(half := MODELS["Mixtral"]().bfloat16(), None, tmp_path)
    assert state_of(half) == state_of(model.bfloat16())


def test_strict_false_is_not_advised_where_it_would_leave_layers_random(tmp_path):
    weights = {name.replace("1.", "first."): t for name, t in tiny_model().state_dict().items()}
    torch.save(weights, tmp_path / "old.pt")
    with pytest.raises(CheckpointError, match="rename") as caught:
        load_flat(tiny_model(), None, tmp_path / "old.pt")
    assert "strict" not in str(caught.value).rpartition("old.pt")[2]


ADAPTERS = {
    "LoRA": lambda: peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["norm"]),
    "DoRA": lambda: peft.LoraConfig(r=2, init_lora_weights=False, use_dora=True),
    "prompts": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapters_folder_loads_and_leaves_the_base_model(tmp_path, kind):
    def build(seed):
        model = peft.get_peft_model(seeded(0, MODELS["tied"]), ADAPTERS[kind]())
        torch.manual_seed(seed)
        for parameter in model.parameters():
            parameter.data += torch.rand_like(parameter) * parameter.requires_grad
        return model

    (model := build(0)).save_pretrained(tmp_path)
    loaded = load_flat(other := build(1), None, tmp_path)
    assert (loaded.missing, loaded.unexpected) == ([], [])
    assert state_of(other) == state_of(model)


def test_an_adapters_folder_may_hold_its_embeddings_twice(tmp_path):
    def build(seed):
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens"])
        model = peft.get_peft_model(seeded(0, MODELS["Mixtral"]), config)
        for parameter in model.parameters():
            parameter.data += seed * parameter.requires_grad
        return model

    (model := build(0)).save_pretrained(tmp_path, save_embedding_layers=True)
    load_flat(other := build(1), None, tmp_path)
    assert state_of(other) == state_of(model)


def test_finished_prompts_load_only_where_no_encoder_would_work_on_them_again(tmp_path):
    def build(seed, **more):
        config = peft.PromptEncoderConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8, **more
        )
        base = seeded(0, MODELS["tied"])
        return seeded(seed, lambda: peft.get_peft_model(base, config))

    (model := build(0)).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="inference_mode=True"):
        load_flat(build(1), None, tmp_path)
    load_flat(other := build(1, inference_mode=True), None, tmp_path)
    assert torch.equal(other.get_prompt(1), model.get_prompt(1))


def test_buffers_that_older_versions_saved_are_passed_over(tmp_path):
    def make():
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2))

    (model := seeded(0, make)).save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    weights["transformer.h.0.attn.bias"] = torch.ones(4, 4)
    safetensors.torch.save_file(weights, tmp_path / "old.safetensors")
    load_flat(other := seeded(1, make), None, tmp_path / "old.safetensors")
    assert state_of(other) == state_of(model)  # With c_attn.bias, which the pattern matches too.


def test_with_missing_ok_a_directory_is_a_run_and_ours_always_is(tmp_path):
    safetensors.torch.save_model(tiny_model(1), tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="model.safetensors"):
        assert load_flat(tiny_model(), None, tmp_path, missing_ok=True).path is None
    checkpoint = save_flat(tiny_model(2), None, tmp_path).path
    safetensors.torch.save_model(tiny_model(1), checkpoint / "model.safetensors")
    for path in (tmp_path, checkpoint):
        assert frozen(dict(open_flat(path))) == frozen(dict(tiny_model(2).state_dict()))
    (checkpoint / "manifest.msgpack").unlink()
    with pytest.raises(CheckpointError, match="missing"):
        open_flat(checkpoint)


def test_an_index_may_have_any_name_that_ends_in_json(tmp_path):
    safetensors.torch.save_file({"a": torch.ones(2)}, tmp_path / "one")
    (tmp_path / "list.json").write_text(json.dumps({"weight_map": {"a": "one"}}))
    assert load(tmp_path / "list.json")["a"].tolist() == [1, 1]


def test_free_text_is_not_a_tie_and_our_own_ties_need_no_usual_name(tmp_path):
    labels = {"description": "weight", "best layer.weight": "weight", "modelspec.title": "weight"}
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / "free", labels)
    assert list(open_flat(tmp_path / "free")) == ["weight"]
    torch.save(dict.fromkeys(("a", "b"), torch.ones(1)), tmp_path / "tied")
    assert main(["convert", str(tmp_path / "tied"), str(tmp_path / "x.safetensors")]) == 0
    assert list(open_flat(tmp_path / "x.safetensors")) == ["a", "b"]


def test_every_dtype_reads_as_the_safetensors_package_reads_it(tmp_path):
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32"
    names += " float64 complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    raw = torch.ones(3, 8, dtype=torch.uint8)
    tensors = {name: raw.clone().view(getattr(torch, name)) for name in names.split()}
    safetensors.torch.save_file(tensors | {"empty": torch.ones(0, 2)}, tmp_path / "all")
    expected = safetensors.torch.load_file(tmp_path / "all")
    assert frozen(dict(open_flat(tmp_path / "all"))) == frozen(expected)


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
        {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]},
        {"dtype": "F32", "shape": [-2, -1], "data_offsets": [0, 8]},
        {"dtype": "X", "shape": [2], "data_offsets": [0, 8]},
        {"dtype": "F32"},
        [],
    ],
)
def test_a_wrong_header_is_refused(tmp_path, entry):
    header = json.dumps({"a": entry}).encode()
    (tmp_path / "bad").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(CheckpointError, match="damaged or cut short"):
        open_flat(tmp_path / "bad")
