"""A real fine-tune, killed in an overlapped save and resumed, is the run that never stopped."""

import signal

from tests.support import pretrained, python

SCRIPT = """
import os, signal, sys
import torch, xxhash
from transformers import GPT2LMHeadModel, get_cosine_schedule_with_warmup
from mmweights import load_flat, save_flat

folder, run, role = sys.argv[1:]
torch.manual_seed(os.getpid() if role == "resumed" else 0)
model = GPT2LMHeadModel.from_pretrained(folder).train()
assert model.config.resid_pdrop > 0
opt = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
sched = get_cosine_schedule_with_warmup(opt, 1, 6)
done = load_flat(model, opt, run, extra={"sched": sched}, missing_ok=True).step
for step in range(done + 1, 5):
    tokens = torch.randint(50257, (1, 8))
    model(tokens, labels=tokens).loss.backward()
    opt.step(), sched.step(), opt.zero_grad()
    if role == "killed":
        # Each save waits for the one before it, so step 2 is durable and step 3 is in flight.
        hold = (lambda *_: signal.pause()) if step == 3 else None
        options = {"blocking": False, "overlap": True, "keep": 1, "progress": hold}
        save_flat(model, opt, run, step=step, extra={"sched": sched}, **options)
    if role == "killed" and step == 3:
        os.kill(os.getpid(), signal.SIGKILL)
assert model.lm_head.weight is model.transformer.wte.weight
digest = xxhash.xxh3_128(repr(sched.state_dict()).encode())
for tensor in [*model.state_dict().values(), *(t for s in opt.state.values() for t in s.values())]:
    digest.update(tensor.numpy().tobytes())
print(done, digest.hexdigest(), sum(p.nbytes for p in model.parameters()))
"""


def test_distilgpt2_killed_and_resumed_ends_bit_identical(tmp_path):
    folder, run = pretrained("distilbert/distilgpt2"), tmp_path / "run"
    start, expected, size = python("-c", SCRIPT, folder, run, "whole").stdout.split()
    assert python("-c", SCRIPT, folder, run, "killed", check=False).returncode == -signal.SIGKILL
    resumed_at, digest, _ = python("-c", SCRIPT, folder, run, "resumed").stdout.split()
    assert (start, resumed_at, digest) == ("0", "2", expected)
    # parameters() counts the tied embedding once.
    assert sum(file.stat().st_size for file in run.glob("step-*/model-*.bin")) == int(size)
    for file in run.glob("*/*.bin"):
        file.unlink()
