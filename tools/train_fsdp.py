"""Train a small FSDP2 model, and resume it on any number of ranks. See docs/distributed.md."""

from __future__ import annotations

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from mmweights import load_flat, save_flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", default="checkpoints/fsdp", help="the run directory")
    parser.add_argument("--steps", type=int, default=20, help="the step to train up to")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    opt = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(1 + rank)

    done = load_flat(model, opt, args.path, missing_ok=True).step
    if done and rank == 0:
        print(f"resumed at step {done}")
    for step in range(done + 1, args.steps + 1):
        x = torch.randn(32, 16)
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        opt.zero_grad()
        torch.autograd.backward(loss)
        opt.step()
        if step % 10 == 0 or step == args.steps:
            saved = save_flat(model, opt, args.path, step=step)  # Every rank makes this call.
            if rank == 0:
                print(f"step {step}: loss {loss.item():.6f}, saved {saved.path}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
