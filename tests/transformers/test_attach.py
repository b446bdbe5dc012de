"""Hugging Face's Trainer, in one process."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as hf

from mmweights import CheckpointError, CheckpointWarning, checkpoints, load, load_flat, open_flat
from mmweights.cli.main import main
from mmweights.run import Run
from mmweights.store import fs
from mmweights.transformers import attach
from tests.support import flip, frozen
from tests.transformers.jobs import SignalAt, digest, model_of, trained, trainer_of


def folders(run):
    return sorted(int(path.name.split("-")[1]) for path in run.glob("checkpoint-*"))


@pytest.mark.parametrize("lora", [False, True])
def test_each_folder_is_a_model_as_soon_as_callbacks_hear_of_it(run, lora):
    class Reads(hf.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            with torch.random.fork_rng():
                if lora:
                    found = peft.PeftModel.from_pretrained(model_of("tied", False), folder)
                else:
                    found = hf.AutoModelForCausalLM.from_pretrained(folder)
            assert digest(found) == digest(model)
            assert hf.AutoTokenizer.from_pretrained(folder)("3 4").input_ids == [3, 4]
            assert (
                json.loads((folder / "trainer_state.json").read_text())["global_step"]
                == state.global_step
            )
            (folder / "mine.txt").touch()

    (trainer := trainer_of(run, lora=lora, callbacks=[Reads()], save_total_limit=2)).train()
    assert [c.step for c in checkpoints(run)] == [6, 8]
    assert len(list(run.glob("checkpoint-*/mine.txt"))) == 3
    assert main(["verify", str(run)]) == 0
    assert any("embed" in name for name in open_flat(run)) != lora
    assert main(["convert", str(run), str(out := run.parent / "out"), "--pretrained"]) == 0
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    assert frozen(dict(load(out / name))) == frozen(dict(load(run / "checkpoint-8" / name)))
    trainer.save_model()
    assert [path.name for path in run.glob("[._]*")] == []
    assert (run / ("adapter_model.safetensors" if lora else "model.safetensors")).exists()


@pytest.mark.parametrize("name", ["tied", "Qwen3-MoE"])
@pytest.mark.parametrize("ours", [False, True], ids=["stock", "ours"])
def test_it_resumes_from_a_path_to_either_kind_of_checkpoint(run, tmp_path, name, ours):
    expected = trained(run, name=name, ours=ours)
    assert trained(tmp_path / "new", str(run / "checkpoint-3"), name=name) == expected
    with nullcontext() if ours else pytest.warns(CheckpointWarning, match="Moved checkpoint-6"):
        assert trained(run, str(run / "checkpoint-3"), name=name, save_total_limit=1) == expected
    assert folders(run) == ([8] if ours else [3, 8])
    assert folders(run / "_replaced-1") == ([] if ours else [6, 8])
    assert main(["verify", str(run)]) == 0


def test_damaged_and_half_written_folders_are_passed_over(run):
    expected = trained(run, save_steps=2)
    flip(next(run.glob("checkpoint-8/optimizer-*")))
    os.truncate(run / "checkpoint-6" / "trainer_state.json", 50)
    (run / "checkpoint-7").mkdir()
    shutil.copy(run / "checkpoint-8" / "model.safetensors", run / "checkpoint-7")
    with pytest.warns(CheckpointWarning, match=r"used .*checkpoint-4|Moved checkpoint-7") as caught:
        assert trained(run, True, save_steps=2) == expected
    assert sum("checkpoint-4" in str(warning.message) for warning in caught) == 3
    flip(next(run.glob("checkpoint-2/optimizer-*")))
    with pytest.raises(CheckpointError, match="wrong checksum"):
        trained(run, str(run / "checkpoint-2"))
    with pytest.raises(ValueError, match="No valid checkpoint"):
        trained(run / "empty", True)


def test_training_goes_on_and_nothing_is_rotated_until_a_save_is_durable(run, monkeypatch):
    go_on, sync, seen = threading.Event(), fs.sync_file, []

    class Watches(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                Run(run).wait(mirror=False)
                go_on.clear()
            if state.global_step == 7:
                seen.append(folders(run))
                go_on.set()

    go_on.set()
    monkeypatch.setattr(fs, "sync_file", lambda fd: go_on.wait(60) and sync(fd))
    trained(run, callbacks=[Watches()], save_total_limit=1)
    assert (seen, folders(run)) == ([[3, 6]], [8])


@pytest.mark.parametrize("limit", [1, 2, 3])
@pytest.mark.parametrize("lora", [False, True])
def test_the_best_model_and_the_limit_are_as_the_stock_trainers(tmp_path, limit, lora):
    options = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "save_total_limit": limit,
    }
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "lora": lora}
    ends = [trained(tmp_path / str(ours), ours=ours, **options) for ours in (False, True)]
    assert ends[0] == ends[1]
    assert folders(tmp_path / "True") == folders(tmp_path / "False")
    assert folders(tmp_path / "True")[0] == 2


def test_a_callback_that_writes_over_a_checkpoint_is_heard_of_at_once(run):
    class Rewrites(hf.TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step == 2:
                flip(run / "checkpoint-2" / "model.safetensors", 3000)

    with pytest.warns(CheckpointWarning, match=r"wrote over .*checkpoint-2.*checksum") as seen:
        trained(run, callbacks=[Rewrites()], max_steps=2, save_steps=1)
    assert len([w for w in seen if w.category is CheckpointWarning]) == 1


@pytest.mark.parametrize("ours", [False, True], ids=["stock", "ours"])
def test_a_folder_with_only_the_model_is_not_resumed(run, ours):
    trained(run, save_only_model=True, max_steps=3, ours=ours)
    assert not list(run.glob("*/optimizer*"))
    with pytest.raises(CheckpointError, match="has no optimizer"):
        trained(run, True)


def test_a_new_run_in_an_old_folder_is_the_one_that_resumes(run, tmp_path):
    trained(run)
    with pytest.warns(CheckpointWarning, match="up to step 8"), pytest.raises(SystemExit):
        trained(run, learning_rate=0.02, callbacks=[SignalAt(2, signal.SIGTERM)])
    assert folders(run) == [2, 3, 6, 8]
    assert [load(run)["step"], load_flat(model_of("tied", False), None, run, step=6).step] == [2, 6]
    shutil.copytree(run, tmp_path / "pruned")
    assert main(["prune", str(tmp_path / "pruned"), "--keep=1"]) == 0
    assert folders(tmp_path / "pruned") == [2]
    assert trained(run, True, learning_rate=0.02) == trained(tmp_path / "new", learning_rate=0.02)


def test_sigterm_saves_and_the_job_resumes_from_the_mirror(run, tmp_path, bucket):
    options = {"eval_strategy": "steps", "eval_steps": 3, "save_total_limit": 2}
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "mirror": bucket}
    with pytest.raises(SystemExit, match="143"):
        trained(run, callbacks=[SignalAt(7, signal.SIGTERM)], **options)
    assert [c.step for c in checkpoints(bucket)] == folders(run) == [3, 7]
    shutil.rmtree(run)
    with pytest.raises(CheckpointError, match="already holds step 7"):
        trained(run, **options)
    assert trained(run, True, **options) == trained(tmp_path / "stock", ours=False, **options)
    assert [c.step for c in checkpoints(bucket)] == [3, 8]


def test_a_disk_that_is_behind_does_not_roll_the_mirror_back(run, tmp_path):
    options = {"mirror": tmp_path / "mirror", "save_steps": 1}
    trained(run, max_steps=3, **options)
    trained(run, str(run / "checkpoint-1"), max_steps=2, **options)
    assert [c.step for c in checkpoints(options["mirror"])] == [1, 2]
    shutil.rmtree(run / "checkpoint-2")
    with pytest.raises(CheckpointError, match=r"holds step 2, which .* lacks"):
        trained(run, str(run / "checkpoint-1"), **options)


def test_a_new_run_with_a_new_mirror_may_use_an_old_folder(run, tmp_path):
    trained(run, max_steps=2)
    with pytest.warns(CheckpointWarning, match="up to step 2"):
        trained(run, max_steps=1, mirror=tmp_path / "mirror")
    assert [c.step for c in checkpoints(tmp_path / "mirror")] == [1]


def test_a_subclass_that_saves_by_itself_still_gets_its_optimizer_saved(run):
    class Own(hf.Trainer):
        def _save_checkpoint(self, model, trial):
            hf.Trainer._save_checkpoint(self, model, trial)

    trained(run, kind=Own, max_steps=1)
    files = {"model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"}
    assert files <= set(os.listdir(run / "checkpoint-1"))


def test_a_subclass_keeps_its_overrides_and_its_files(run, tmp_path):
    class Own(hf.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            Path(output_dir, "head").mkdir()
            Path(output_dir, "head", "config.json").write_text("{}")
            Path(output_dir, "empty").touch()

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            (run / f"checkpoint-{self.state.global_step}" / "after.txt").touch()

    (trainer := trainer_of(run, kind=Own, save_total_limit=1, mirror=tmp_path / "mirror")).train()
    assert (type(trainer).__name__, isinstance(trainer, Own)) == ("Own", True)
    assert os.listdir(tmp_path / "mirror") == ["checkpoint-8"]
    assert [c.step for c in checkpoints(run)] == [8]
    assert (run / "checkpoint-3" / "after.txt").exists()
    assert {"after.txt", "empty", "head"} <= set(os.listdir(run / "checkpoint-8"))
    assert (tmp_path / "mirror" / "checkpoint-8" / "head" / "config.json").exists()


def test_a_folder_that_was_spared_for_its_upload_is_rotated_afterwards(run, tmp_path, gate):
    class Writes(hf.TrainerCallback):
        def on_save(self, args, state, control, **_):
            assert gate.reached.wait(60)
            if state.global_step == args.max_steps:
                Run(run).wait(mirror=False)
                assert folders(run) == [3, 8]
                gate.opened.set()

    trained(run, callbacks=[Writes()], save_total_limit=1, mirror=tmp_path / "mirror")
    assert os.listdir(run) == ["checkpoint-8"]


def test_a_push_to_the_hub_picks_up_the_model(run, monkeypatch):
    pushed = []

    def upload_folder(folder_path, **_):
        pushed.append({name for name in os.listdir(folder_path) if "checkpoint" not in name})
        (done := Future()).set_result(None)
        return done

    monkeypatch.setattr(hf.trainer, "hf_api", lambda: SimpleNamespace(upload_folder=upload_folder))
    for ours in (False, True):
        trainer = trainer_of(run / str(ours), ours=ours, save_total_limit=1)
        trainer.args.push_to_hub, trainer.push_in_progress = True, None
        trainer.train()
    assert len(pushed) == 6
    assert pushed[:3] == pushed[3:]


def test_what_is_not_supported_is_refused_at_attach(run, monkeypatch):
    for flag, reason in (("is_deepspeed_enabled", "DeepSpeed"), ("is_fsdp_enabled", "FSDP1")):
        setattr(trainer := trainer_of(run, ours=False), flag, True)
        with pytest.raises(CheckpointError, match=reason):
            attach(trainer)
    monkeypatch.setattr(hf.Trainer, "_save_checkpoint", lambda self, model, metrics: None)
    with pytest.raises(CheckpointError, match=r"no _save_checkpoint\(self, model, trial\)"):
        trainer_of(run)


def test_a_hub_token_reaches_no_checkpoint(run, tmp_path):
    secret = "hf_" + "s3cret" * 5
    trainer = trainer_of(run, mirror=tmp_path / "mirror", hub_token=secret, max_steps=3)
    trainer.train()
    assert trainer.args.hub_token == secret
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert sum(path.name == "training_args.bin" for path in written) >= 1
    assert any("mirror" in path.parts for path in written)
    assert [path for path in written if secret.encode() in path.read_bytes()] == []


def test_nan_weights_are_resumed_only_by_their_path(run):
    class Diverges(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 6:
                next(model.parameters()).data.fill_(torch.nan)

    with pytest.warns(CheckpointWarning, match="NaN or infinity"):
        trained(run, callbacks=[Diverges()], max_steps=6)
    with pytest.raises(CheckpointError, match="last finite step is 3"):
        trained(run, True)
    assert folders(run) == [3, 6]
    with pytest.warns(CheckpointWarning, match="NaN or infinity"):
        trained(run.parent / "other", str(run / "checkpoint-6"))


def test_a_run_with_a_scaler_goes_on_in_a_precision_that_needs_none(run):
    trainer = trainer_of(run, max_steps=3)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.train()
    assert "scaler" in load(run)["extra"]
    (trainer := trainer_of(run)).train(resume_from_checkpoint=True)
    assert trainer.state.global_step == 8
