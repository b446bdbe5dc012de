"""Trainers that are killed with SIGKILL and resumed end where an unbroken stock one does."""

import functools
import os
import shutil
import signal

import peft
import pytest
import torch
import transformers as hf

from mmweights import load
from mmweights.cli.main import main
from mmweights.format.safetensors import ADAPTER_FILE
from mmweights.store.manifests import read_manifest
from mmweights.transformers import attach
from tests.ranks.launch import launch
from tests.support import frozen, pretrained
from tests.transformers.jobs import SignalAt, digest, trained


def _killed(rank, run, options):
    trained(run, callbacks=[SignalAt(options.get("max_steps", 8) - 1)], **options)


def _resumed_and_unbroken(rank, run, options):
    stock = options | {"ours": False, "save_strategy": "no"}
    return trained(run, True, **options), trained(run.with_name("stock"), **stock)


def _as_rank(rank, world, work, *args):
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    if world > 1:
        os.environ.update(
            {name: str(n) for name, n in names.items()},
            MASTER_ADDR="127.0.0.1",
            OMP_NUM_THREADS="1",
        )
    else:
        torch.distributed.destroy_process_group()
    return work(rank, *args)


def check(run, world=1, **options):
    launch(world, _as_rank, world, _killed, run, options, exits=[-signal.SIGKILL] * world)
    for resumed, unbroken in launch(world, _as_rank, world, _resumed_and_unbroken, run, options):
        assert resumed == unbroken
    shutil.rmtree(run)


@pytest.mark.long
@pytest.mark.parametrize("lora", [False, True])
def test_distilgpt2(run, lora):
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-4, "save_total_limit": 1}
    check(run, name=pretrained("distilbert/distilgpt2"), lora=lora, **options)


TEXTS = ["The cat sat on the mat all day.", "A dog ran in the park at noon."] * 4


def _tune(rank, base, run, killed_at=None):
    """Fine-tune with LoRA. A higher loss counts as better, so that the best is not the last."""
    torch.manual_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(TEXTS).input_ids]
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), config)
    settings = {"max_steps": 4, "save_steps": 1, "learning_rate": 3e-3, "use_cpu": True}
    judged = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    args = hf.TrainingArguments(str(run), greater_is_better=True, **settings, **judged)
    data = {"train_dataset": rows, "eval_dataset": rows[:2], "processing_class": tokenizer}
    collator = hf.default_data_collator
    trainer = hf.Trainer(model, args, collator, callbacks=[SignalAt(killed_at)], **data)
    attach(trainer, resume=True)
    trainer.train()
    return digest(model), trainer.state.best_global_step


def test_a_published_model_is_tuned_killed_resumed_exported_and_served(run, tmp_path):
    base = pretrained("distilbert/distilgpt2")
    launch(1, _as_rank, 1, _tune, base, run, 3, exits=[-signal.SIGKILL])
    (resumed,) = launch(1, _as_rank, 1, _tune, base, run)
    assert [resumed] == launch(1, _as_rank, 1, _tune, base, tmp_path / "unbroken")
    assert resumed[1] == 1
    out = tmp_path / "adapter"
    assert main(["convert", str(run), str(out), "--pretrained", "--step=best"]) == 0
    assert frozen(dict(load(out))) == frozen(dict(load(run / "checkpoint-1" / ADAPTER_FILE)))
    generate = hf.pipeline("text-generation", str(out), device="cpu")
    assert any("lora_B" in name and p.any() for name, p in generate.model.named_parameters())
    text = generate("The cat", max_new_tokens=3, do_sample=False)[0]["generated_text"]
    assert text.startswith("The cat ")


def test_a_mixture_of_experts(run):
    check(run, name="Mixtral")


def test_two_ddp_ranks(run):
    check(run, world=2)


def test_sft_trainer(run):
    check(run, kind="SFT", lora=True)


def _under_fsdp2(work, rank, run, options):
    """Accelerate turns FSDP on only for accelerators, so the test does that for the CPU."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState

    class Sharded(hf.Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            state = AcceleratorState()
            state.distributed_type, self.is_fsdp_enabled = DistributedType.FSDP, True
            state.fsdp_plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2,
                state_dict_type="SHARDED_STATE_DICT",
                auto_wrap_policy="transformer_based_wrap",
            )

    return work(rank, run, options | {"kind": Sharded})


def test_two_fsdp2_ranks(run, tmp_path):
    killed, resumed = (functools.partial(_under_fsdp2, w) for w in (_killed, _resumed_and_unbroken))
    launch(2, _as_rank, 2, killed, run, {}, exits=[-signal.SIGKILL] * 2)
    ends = launch(2, _as_rank, 2, resumed, run, {})
    assert [resumed for resumed, _ in ends] == [unbroken for _, unbroken in ends]
    assert len(read_manifest(run / "checkpoint-8" / "manifest.msgpack").tensors[0].shards) == 2
    assert main(["convert", str(run), str(tmp_path / "out"), "--pretrained"]) == 0
    assert digest(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")) == ends[0][0]
