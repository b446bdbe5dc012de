"""A real fine-tune, killed in an overlapped save and resumed, is the run that never stopped."""

import signal

import pytest
import torch

from tests.support import pretrained, python

SCRIPT = """
import os, signal, sys
from pathlib import Path
import torch, xxhash
from transformers import AutoTokenizer, GPT2LMHeadModel, get_cosine_schedule_with_warmup
from mmweights import load_flat, save_flat

folder, run, device, role = sys.argv[1:]
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
text = AutoTokenizer.from_pretrained(folder)(Path("tools/demo.txt").read_text()).input_ids
torch.manual_seed(os.getpid() if role == "resumed" else 0)
model = GPT2LMHeadModel.from_pretrained(folder, attn_implementation="eager").to(device).train()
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
    digest.update(tensor.cpu().numpy().tobytes())
print(done, digest.hexdigest(), sum(p.nbytes for p in model.parameters()))
"""


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_distilgpt2_killed_and_resumed_ends_bit_identical(tmp_path, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    folder, run = pretrained("distilbert/distilgpt2"), tmp_path / "run"
    start, expected, size = python("-c", SCRIPT, folder, run, device, "whole").stdout.split()
    assert (
        python("-c", SCRIPT, folder, run, device, "killed", check=False).returncode
        == -signal.SIGKILL
    )
    resumed_at, digest, _ = python("-c", SCRIPT, folder, run, device, "resumed").stdout.split()
    assert (start, resumed_at, digest) == ("0", "2", expected)
    # parameters() counts the tied embedding once.
    assert sum(file.stat().st_size for file in run.glob("step-*/model-*.bin")) == int(size)
    for file in run.glob("*/*.bin"):
        file.unlink()
