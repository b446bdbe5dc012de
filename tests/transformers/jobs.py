"""Trainers for the tests, the same in every process."""

import os
import signal

import peft
import torch
import transformers as hf
import xxhash

from mmweights.transformers import attach
from tests.sources.models import MODELS, seeded
from tests.support import bits

_generator = torch.Generator().manual_seed(0)
DATA = [
    {"input_ids": row, "labels": row} for row in torch.randint(30, (20, 8), generator=_generator)
]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(n): n for n in range(32)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="0")


def model_of(name, lora):
    torch.manual_seed(0)
    if name in MODELS:
        model = seeded(0, MODELS[name])
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.2
    else:
        model = hf.AutoModelForCausalLM.from_pretrained(name)
    config = peft.LoraConfig(r=2, lora_dropout=0.2, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config) if lora else model


class SignalAt(hf.TrainerCallback):
    def __init__(self, step, number=signal.SIGKILL, rank=None):
        self.step, self.number, self.rank = step, number, rank

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step and self.rank in (None, args.process_index):
            os.kill(os.getpid(), self.number)


def trainer_of(
    folder,
    name="tied",
    lora=False,
    kind=hf.Trainer,
    ours=True,
    mirror=None,
    resumes=False,
    callbacks=(),
    **options,
):
    data, arguments = DATA, hf.TrainingArguments
    if kind == "SFT":
        import datasets
        import trl

        kind, arguments = trl.SFTTrainer, trl.SFTConfig
        data = datasets.Dataset.from_list(
            [{"text": " ".join(map(str, row["labels"].tolist()))} for row in DATA]
        )
        options |= {"bf16": False}
    settings = {
        "max_steps": 8,
        "save_steps": 3,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    trainer = kind(
        model=model_of(name, lora),
        args=arguments(str(folder), **settings | options),
        train_dataset=data,
        eval_dataset=data if "eval_strategy" in options else None,
        processing_class=tokenizer(),
        callbacks=list(callbacks),
        **({"data_collator": hf.default_data_collator} if data is DATA else {}),
    )
    if ours:
        attach(trainer, mirror=mirror, resume=resumes)
    return trainer


def trained(folder, resume=None, **options):
    """A hash of the weights at the end."""
    (trainer := trainer_of(folder, **options)).train(resume_from_checkpoint=resume)
    return digest(trainer.model)


def digest(model):
    whole = (getattr(p, "full_tensor", p.detach)() for p in model.parameters())
    return [xxhash.xxh3_64_hexdigest(bits(p)) for p in whole]
