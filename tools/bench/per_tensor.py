"""What a repeated overlapped save costs the training thread for each tensor. It needs no GPU.

The yardstick is merely asking torch for the model's and the optimizer's state_dict.
"""

import argparse
import sys
import tempfile
import time
from statistics import median
from typing import Any

import torch
import transformers

import mmweights

WARM_UP, SAVES = 3, 15


def measure(layers: int) -> tuple[int, list[float], list[float]]:
    """Return the number of tensors, and the thread's seconds in each save and each yardstick."""
    api: Any = transformers
    api.logging.set_verbosity_error()
    sizes = {"n_layer": layers, "n_embd": 16, "n_head": 2, "vocab_size": 64, "n_positions": 8}
    model = api.GPT2LMHeadModel(api.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    opt = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.zeros(1, 4, dtype=torch.long)
    calls, yardsticks = [], []
    with tempfile.TemporaryDirectory() as run:
        for _ in range(WARM_UP + SAVES):
            model(tokens, labels=tokens).loss.backward()
            opt.step()
            opt.zero_grad()
            start = time.thread_time()
            states = model.state_dict(), opt.state_dict()
            yardsticks.append(time.thread_time() - start)
            del states
            start = time.thread_time()
            saved = mmweights.save_flat(model, opt, run, keep=3, blocking=False, overlap=True)
            calls.append(time.thread_time() - start)
            saved.wait()
    return 4 * len(opt.state), calls[WARM_UP:], yardsticks[WARM_UP:]


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/run bench per_tensor", description=__doc__)
    parser.add_argument("most", type=float, nargs="?", help="fail above this many yardsticks")
    parser.add_argument("--layers", type=int, default=96)
    args = parser.parse_args()
    tensors, calls, yardsticks = measure(args.layers)
    each = sorted(seconds / tensors * 1e6 for seconds in calls)
    ratio = median(calls) / median(yardsticks)
    print(
        f"{tensors} tensors: the call takes {median(each):.0f} microseconds for each "
        f"({each[0]:.0f} to {each[-1]:.0f}), {ratio:.1f}x the two state_dict calls"
    )
    return int(args.most is not None and ratio > args.most)


if __name__ == "__main__":
    sys.exit(main())
