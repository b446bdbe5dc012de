"""missing_ok starts afresh only where there is no run to go on with, whoever wrote it."""

import warnings

import pytest
import torch
from torch import nn

import mmweights
from mmweights import Checkpointer, CheckpointError, load_flat, save_flat


def lay_out(run, names):
    """A name that ends in + is a file with an optimizer in it, and one that ends in = is a tree."""
    model = nn.Linear(1, 1)
    whole = {"model": model.state_dict(), "opt": torch.optim.SGD(model.parameters()).state_dict()}
    for name in names.split():
        path = run / name.rstrip("+=")
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("="):
            mmweights.save(whole, path)
        else:
            torch.save(whole if name.endswith("+") else whole["model"], path)


@pytest.mark.parametrize(
    "names",
    [
        "checkpoint-100/model.safetensors checkpoint-100/optimizer.pt",
        "checkpoint_0/pytorch_model.bin",
        "step_500/__0_0.distcp",
        "1000/__0_0.distcp",
        "global_step20/mp_rank_00_model_states.pt",
        "iter_0000100/mp_rank_00/model_optim_rng.pt",
        "epoch=3-step=400.ckpt+",
        "epoch=3-step=400.ckpt=",
        "ckpt_100.pt+",
        "gpt_000100.pth.tar+",
        "model_100.pt model_200.pt",
        "epoch1.pth epoch2.pth",
        "checkpoint_10+",
        "checkpoint_10.pkl+",
        "model10.pth+ model20.pth+",
        "model_10k.pt+ model_20k.pt+",
    ],
)
def test_numbered_training_checkpoints_stop_a_start(run, names):
    lay_out(run, names)
    model = nn.Linear(1, 1)
    with pytest.raises(CheckpointError, match="cannot start afresh"):
        load_flat(model, None, run, missing_ok=True)
    with (
        pytest.raises(CheckpointError, match="cannot start afresh"),
        Checkpointer(model, None, run),
    ):
        pass


@pytest.mark.parametrize(
    "names",
    [
        "events.out.tfevents.1700000000 train_1.log logs_2026/out.txt",
        "epoch_1/sample.png epoch_2/sample.png",
        "pretrained.pt",
        "model_epoch_10.pt",
        "resnet18.pt resnet50.pt",
        "best/model.safetensors best/optimizer.pt",
        "model-00001-of-00002.safetensors model-00002-of-00002.safetensors",
        "train_0.bin train_1.bin",
    ],
)
def test_other_files_do_not(run, names):
    lay_out(run, names)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Starting at step 0")
        assert load_flat(nn.Linear(1, 1), None, run, missing_ok=True).step == 0


def test_logs_and_dumps_of_single_tensors_do_not(run):
    run.mkdir()
    for step in (100, 200):
        torch.save(torch.ones(3), run / f"samples_step{step}.pt")
        (run / f"step_{step}.log").write_text("param_groups")
    with pytest.warns(mmweights.CheckpointWarning, match="Starting at step 0"):
        assert load_flat(nn.Linear(1, 1), None, run, missing_ok=True).step == 0


def test_a_step_that_is_named_has_to_be_there(run, tmp_path):
    model = nn.Linear(1, 1)
    save_flat(model, None, run, step=1)
    for path, step in [
        (run / "step-00000002", None),
        (run / "checkpoint-2", None),
        (run, 2),
        (tmp_path / "empty", 2),
    ]:
        with pytest.raises(CheckpointError):
            load_flat(model, None, path, step=step, missing_ok=True)
