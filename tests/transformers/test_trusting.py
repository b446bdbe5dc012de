"""What a Trainer's run is worth afterwards: its best step, its side files, and its export."""

import json
import os
import shutil
import signal
from concurrent.futures import Future
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as hf

from mmweights import CheckpointError, CheckpointWarning, checkpoints, load_flat, open_flat
from mmweights.cli.main import main
from mmweights.transformers import attach
from tests.support import flip, logits_of
from tests.transformers.jobs import DATA, SignalAt, digest, model_of, trained, trainer_of

# A higher loss counts as better, so the first evaluation is the best.
JUDGED = {
    "eval_strategy": "steps",
    "eval_steps": 3,
    "metric_for_best_model": "loss",
    "greater_is_better": True,
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("stock"), ours=False, save_strategy="no")


def stopped_at(step, run, **options):
    with pytest.raises(SystemExit, match="143"):
        trained(run, callbacks=[SignalAt(step, signal.SIGTERM)], **options)


def test_the_trainers_metric_is_the_runs(run):
    trainer = trainer_of(run, **JUDGED)
    trainer.train()
    losses = {row["step"]: row.get("eval_loss") for row in trainer.state.log_history[:2]}
    assert {c.step: c.metric for c in checkpoints(run)[:2]} == losses
    assert load_flat(model_of("tied", False), None, run, step="best").step == 3
    assert main(["prune", str(run), "--keep=1", "--keep-best=1"]) == 0
    assert [c.step for c in checkpoints(run)] == [3, 8]


@pytest.mark.parametrize(("strategy", "step"), [("steps", 3), ("epoch", 5)])
def test_sigterm_loses_no_evaluation(run, tmp_path, strategy, step):
    def evaluations(folder, **options):
        trainer = trainer_of(folder, **options)
        trainer.train()
        return [(row["step"], row["eval_loss"]) for row in trainer.state.log_history[:-1]]

    options = JUDGED | {"eval_strategy": strategy, "save_strategy": "best"}
    stopped_at(step, run, **options)
    expected = evaluations(tmp_path / "stock", ours=False, **options)
    assert evaluations(run, resumes=True, **options) == expected
    assert expected[0][0] == step


def test_one_script_starts_resumes_and_leaves_a_finished_run_alone(run, unbroken):
    stopped_at(4, run, resumes=True)
    assert trained(run, resumes=True) == unbroken
    assert trained(run, resumes=True) == unbroken
    assert checkpoints(run)[-1].step == 8


def test_lora_resumes_with_the_rows_of_its_new_tokens(run, tmp_path):
    model_of("tied", False).save_pretrained(tmp_path / "base")

    def train(seed, folder, steps):
        base = hf.AutoModelForCausalLM.from_pretrained(str(tmp_path / "base"))
        torch.manual_seed(seed)
        base.resize_token_embeddings(40, mean_resizing=False)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        args = hf.TrainingArguments(
            str(folder), max_steps=steps, lr_scheduler_type="constant", use_cpu=True
        )
        trainer = hf.Trainer(model, args, train_dataset=DATA)
        attach(trainer, resume=True)
        trainer.train()
        return digest(model)

    train(1, run, 2)
    assert train(2, run, 4) == train(1, tmp_path / "unbroken", 4)


def _recoded(encoding):
    def change(file):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")

    return change


CHANGES = {
    "CRLF": ("*.json", _recoded("utf-8")),
    "a byte order mark": ("trainer_state.json", _recoded("utf-8-sig")),
    "UTF-16": ("trainer_state.json", _recoded("utf-16")),
    "an edited config": ("config.json", lambda file: file.write_text(file.read_text() + "\n")),
    "no pickle": ("training_args.bin", lambda file: file.unlink()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_side_file_does_not_condemn_the_tensors(run, unbroken, change, capsys):
    stopped_at(4, run)
    pattern, apply = CHANGES[change]
    for file in (run / "checkpoint-4").glob(pattern):
        apply(file)
    assert main(["verify", str(run)]) == 0
    assert "has been changed or deleted" in capsys.readouterr().out
    shutil.rmtree(run / "checkpoint-3")
    assert trained(run, True) == unbroken


def test_a_deleted_trainer_state_is_made_anew(run, unbroken):
    stopped_at(4, run)
    (run / "checkpoint-4" / "trainer_state.json").unlink()
    with pytest.warns(CheckpointWarning, match="history and the callbacks' states start afresh"):
        assert trained(run, True) == unbroken
    assert [c.step for c in checkpoints(run)] == [3, 4, 6, 8]


def test_a_mistake_in_an_edited_trainer_state_is_named_and_costs_no_step(run):
    stopped_at(4, run)
    file = run / "checkpoint-4" / "trainer_state.json"
    file.write_text(file.read_text().replace('"global_step": 4,', '"global_step": 4'))
    with pytest.raises(CheckpointError, match=r"trainer_state\.json has been edited"):
        trained(run, True)
    assert [c.step for c in checkpoints(run)] == [3, 4]


def test_a_load_takes_the_newest_folder_of_either_kind(run):
    trained(run, max_steps=3, ours=False)
    trained(run, True, max_steps=6)
    assert load_flat(model_of("tied", False), None, run).step == 6
    newest = trainer_of(run, ours=False, max_steps=9, save_steps=9, ignore_data_skip=True)
    newest.train()
    assert torch.equal(open_flat(run)["model.norm.weight"], newest.model.model.norm.weight)
    assert load_flat(model_of("tied", False), None, run, step=3).step == 3


def test_a_new_run_moves_stock_folders_aside_and_deletes_none(run):
    trained(run, ours=False)
    before = {path.relative_to(run): path.read_bytes() for path in run.glob("*/*")}
    with pytest.warns(CheckpointWarning) as caught:
        trained(run, max_steps=3, save_total_limit=1)
    assert "Moved checkpoint-3, checkpoint-6" in str(caught[-1].message)
    assert {name: (run / "_replaced-1" / name).read_bytes() for name in before} == before
    assert load_flat(model_of("tied", False), None, run).step == 3
    assert not (run / "checkpoint-3" / "optimizer.pt").exists()


def test_the_end_of_a_run_with_a_limit_of_one_deletes_no_stock_folder(run):
    options = JUDGED | {"greater_is_better": False, "load_best_model_at_end": True}
    trained(run, ours=False, max_steps=3, **options)
    trained(run, True, max_steps=9, save_total_limit=1, **options)
    assert sorted(path.name for path in run.glob("check*")) == ["checkpoint-3", "checkpoint-9"]


@pytest.mark.parametrize("stops_early", [False, True])
def test_a_run_that_has_ended_stays_so_even_if_it_is_moved(run, tmp_path, stops_early):
    def train_in(folder):
        callbacks = [hf.EarlyStoppingCallback(1)] if stops_early else []
        options = JUDGED | {"load_best_model_at_end": True, "save_total_limit": 1}
        trainer = trainer_of(folder, resumes=True, max_steps=9, callbacks=callbacks, **options)
        forward_passes = []
        trainer.model.register_forward_hook(lambda *_: forward_passes.append(1))
        trainer.train()
        return trainer.state.global_step, digest(trainer.model), bool(forward_passes)

    step, best, _ = train_in(run)
    assert step == (6 if stops_early else 9)
    assert train_in(run.rename(tmp_path / "moved")) == (step, best, False)


@pytest.mark.parametrize("options", [{"lora": True}, {"save_only_model": True}])
def test_a_stock_run_that_is_written_over_ours_takes_its_place(run, options):
    lora = options.get("lora", False)
    trained(run, max_steps=3, lora=lora)
    expected = trained(run, max_steps=3, ours=False, learning_rate=0.1, **options)
    model = model_of("tied", lora)
    load_flat(model, None, run)
    assert digest(model) == expected
    assert main(["verify", str(run)]) == 0


@pytest.mark.parametrize("harm", ["flipped", "cut short", "no weights"])
def test_a_damaged_stock_folder_is_passed_over(run, unbroken, harm):
    trained(run, ours=False)
    shutil.rmtree(run / "checkpoint-8")
    file = run / "checkpoint-6" / "optimizer.pt"
    if harm == "flipped":
        moment = torch.load(file)["state"][0]["exp_avg"]
        flip(file, file.read_bytes().index(moment.numpy().tobytes()))
    elif harm == "cut short":
        os.truncate(file, 5000)
    else:
        file.with_name("model.safetensors").unlink()
    with pytest.warns(CheckpointWarning, match=r"used .*checkpoint-3|Moved checkpoint-6"):
        assert trained(run, True) == unbroken


def test_a_stock_folder_that_was_never_finished_does_not_keep_a_job_from_starting(run, unbroken):
    trained(run, ours=False, max_steps=3)
    (run / "checkpoint-3" / "trainer_state.json").unlink()
    with pytest.warns(CheckpointWarning, match=r"up to step 3|Moved checkpoint-3"):
        assert trained(run, resumes=True) == unbroken


def test_a_checkpoint_on_the_hub_replaces_the_one_before(run, monkeypatch):
    uploads = []

    def upload_folder(path_in_repo=None, delete_patterns=None, **_):
        uploads.append((path_in_repo, delete_patterns))
        done = Future()
        done.set_result(None)
        return done

    monkeypatch.setattr(hf.trainer, "hf_api", lambda: SimpleNamespace(upload_folder=upload_folder))
    trainer = trainer_of(run, hub_strategy="checkpoint", max_steps=6)
    trainer.args.push_to_hub, trainer.push_in_progress = True, None
    trainer.train()
    assert uploads == [(None, None), ("last-checkpoint", "*")] * 2


def test_an_export_is_ready_to_serve(run, tmp_path):
    trainer = trainer_of(run, max_steps=3)
    trainer.model.generation_config.max_new_tokens = 2
    trainer.train()
    out = tmp_path / "out"
    assert main(["convert", str(run), str(out), "--pretrained", "--dtype=bf16"]) == 0
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert json.loads((out / "generation_config.json").read_text())["max_new_tokens"] == 2
    generate = hf.pipeline("text-generation", str(out), device="cpu")
    assert generate.model.dtype is torch.bfloat16
    assert generate("3 4")[0]["generated_text"].startswith("3 4")


ADAPTERS = {
    "LoRA": lambda: peft.LoraConfig(r=2, task_type="CAUSAL_LM", modules_to_save=["norm"]),
    "IA3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "a prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("kind", [*ADAPTERS, "add_adapter"])
def test_each_kind_of_adapter_is_exported_and_read_back(run, tmp_path, kind):
    def adapted():
        base = model_of("tied", False)
        if kind in ADAPTERS:
            return peft.get_peft_model(base, ADAPTERS[kind]())
        base.add_adapter(peft.LoraConfig(r=2))
        return base

    model = adapted()
    args = hf.TrainingArguments(str(run), max_steps=2, learning_rate=0.1, use_cpu=True)
    trainer = hf.Trainer(model, args, train_dataset=DATA)
    attach(trainer)
    trainer.train()
    assert main(["convert", str(run), str(tmp_path / "out"), "--pretrained"]) == 0
    tokens = DATA[0]["input_ids"][None]
    by_peft = peft.PeftModel.from_pretrained(model_of("tied", False), tmp_path / "out")
    by_us = adapted()
    assert logits_of(by_us, tokens) != logits_of(model, tokens)
    load_flat(by_us, None, tmp_path / "out")
    assert logits_of(by_peft, tokens) == logits_of(by_us, tokens) == logits_of(model, tokens)
