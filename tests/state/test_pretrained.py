"""Real models. These skip where the Hugging Face hub cannot be reached."""

import pytest
import torch

from mmweights import load_flat, save_flat
from mmweights.transfer.pieces import digest
from tests.support import pretrained

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.long


def assert_exact(run, build, step):
    def carry_on(model, opt, extra):
        losses = [step(model, opt, **extra) for _ in range(2)]
        moments = [tensor for own in opt.state.values() for tensor in own.values()]
        return losses, [digest(tensor) for tensor in (*model.state_dict().values(), *moments)]

    model, opt, extra = build(0)
    step(model, opt, **extra)
    save_flat(model, opt, run, extra=extra)
    expected = carry_on(model, opt, extra)
    model, opt, extra = build(1)
    load_flat(model, opt, run, extra=extra)
    assert carry_on(model, opt, extra) == expected


def learn(loss, opt, sched):
    opt.zero_grad()
    loss.backward()
    opt.step()
    sched.step()
    assert loss.isfinite()
    return loss.item()


def test_resnet_50_resumes_bit_for_bit_in_channels_last_under_autocast(run):
    folder = pretrained("microsoft/resnet-50")

    def build(seed):
        torch.manual_seed(seed)
        model = transformers.ResNetForImageClassification.from_pretrained(folder)
        model.train().to(memory_format=torch.channels_last)
        opt = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=True)
        return model, opt, {"sched": torch.optim.lr_scheduler.CosineAnnealingLR(opt, 5)}

    def step(model, opt, sched):
        images = torch.randn(2, 3, 32, 32).to(memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(images, labels=torch.randint(1000, (2,))).loss
        return learn(loss, opt, sched)

    assert_exact(run, build, step)


def test_a_lora_fine_tune_of_distilgpt2_resumes_bit_for_bit(run):
    peft, folder = pytest.importorskip("peft"), pretrained("distilbert/distilgpt2")

    def build(seed):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=4, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = peft.get_peft_model(transformers.GPT2LMHeadModel.from_pretrained(folder), config)
        opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
        return (
            model.train(),
            opt,
            {"sched": transformers.get_linear_schedule_with_warmup(opt, 0, 9)},
        )

    def step(model, opt, sched):
        tokens = torch.randint(50_000, (1, 8))
        return learn(model(tokens, labels=tokens).loss, opt, sched)

    assert_exact(run, build, step)
