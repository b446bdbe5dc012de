"""Trainers that are killed with SIGKILL and resumed end where an unbroken stock one does."""

import functools
import os
import shutil
import signal

import pytest
import torch
import transformers as hf

from mmweights.cli.main import main
from mmweights.store.manifests import read_manifest
from tests.ranks.launch import launch
from tests.support import pretrained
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
