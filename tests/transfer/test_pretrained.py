"""A real fine-tune, killed in an overlapped save and resumed, is the run that never stopped."""

import os
import signal

import pytest
import torch
import xxhash
from transformers import AutoTokenizer, GPT2LMHeadModel, get_cosine_schedule_with_warmup

from mmweights import load_flat, save_flat
from tests.forks import call_in_fork
from tests.support import ROOT, pretrained


def digest_of(model, opt, sched):
    digest = xxhash.xxh3_128(repr(sched.state_dict()).encode())
    moments = [tensor for state in opt.state.values() for tensor in state.values()]
    for tensor in [*model.state_dict().values(), *moments]:
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def save_and_die_in_step_3(model, opt, run, step, extra):
    """Each save waits for the one before it, so step 2 is durable and step 3 is in flight."""
    hold = (lambda *_: signal.pause()) if step == 3 else None
    options = {"blocking": False, "overlap": True, "keep": 1, "progress": hold}
    save_flat(model, opt, run, step=step, extra=extra, **options)
    if step == 3:
        os.kill(os.getpid(), signal.SIGKILL)


def fine_tune(folder, run, device, role):
    """Train to step 4. Return the step resumed from, a digest, and the bytes of the parameters."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer((ROOT / "tools" / "demo.txt").read_text()).input_ids
    torch.manual_seed(os.getpid() if role == "resumed" else 0)
    # By default, transformers would download code from the hub for a model on a GPU.
    model = GPT2LMHeadModel.from_pretrained(folder, attn_implementation="eager", use_kernels=False)
    model.to(device).train()
    assert model.config.resid_pdrop > 0
    opt = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    sched = get_cosine_schedule_with_warmup(opt, 1, 6)
    done = load_flat(model, opt, run, extra={"sched": sched}, missing_ok=True).step
    for step in range(done + 1, 5):
        start = int(torch.randint(len(text) - 32, ()))
        tokens = torch.tensor([text[start : start + 32]], device=device)
        loss = model(tokens, labels=tokens).loss
        assert loss < 7  # It knows English. On random tokens the loss is over 10.
        loss.backward()
        opt.step()
        sched.step()
        opt.zero_grad()
        if role == "killed":
            save_and_die_in_step_3(model, opt, run, step, {"sched": sched})
    assert model.lm_head.weight is model.transformer.wte.weight
    return done, digest_of(model, opt, sched), sum(p.nbytes for p in model.parameters())


@pytest.mark.long
def test_distilgpt2_killed_and_resumed_ends_bit_identical(run, device):
    folder = pretrained("distilbert/distilgpt2")
    start, expected, size = call_in_fork(fine_tune, folder, run, device, "whole").result
    killed = call_in_fork(fine_tune, folder, run, device, "killed", check=False)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed_at, digest, _ = call_in_fork(fine_tune, folder, run, device, "resumed").result
    assert (start, resumed_at, digest) == (0, 2, expected)
    # parameters() counts the tied embedding once.
    assert sum(file.stat().st_size for file in run.glob("step-*/model-*.bin")) == size
    for file in run.glob("*/*.bin"):
        file.unlink()
