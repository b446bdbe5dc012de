"""A job for the tests to signal: job.py FOLDER MIRROR STEPS [START_METHOD]."""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from mmweights import Checkpointer, checkpoints


def main(folder, mirror, steps, start_method="fork"):
    rank, world = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(96, 8))
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.Linear(32, 8))
    if world > 1:
        if not dist.is_initialized():  # A test that forks the ranks has done it.
            dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(rank)
    opt = torch.optim.AdamW(model.parameters())
    sampler = DistributedSampler(data, world, rank)
    loader = StatefulDataLoader(
        data, 4, sampler=sampler, num_workers=2, multiprocessing_context=start_method
    )

    def earlier_handler(*_):
        print(f"handler saw {checkpoints(mirror)[-1].step}", flush=True)

    signal.signal(signal.SIGUSR2, earlier_handler)
    disk, extra = Path(folder, f"disk{rank}"), {"loader": loader, "epoch": 0}
    with Checkpointer(model, opt, disk, extra=extra, every=10, mirror=mirror) as run:
        step = run.step
        while step < int(steps):
            sampler.set_epoch(run.extra["epoch"])
            for (batch,) in loader:
                (model(batch) - batch).square().mean().backward()
                opt.step(), opt.zero_grad()
                if step == 14 and Path(folder, "pause").exists():
                    Path(folder, f"ready{rank}").write_text(str(os.getpid()))
                    while Path(folder, "pause").exists():
                        time.sleep(0.01)
                run.after_step(step := step + 1)
                if step == int(steps):
                    break
            else:
                run.extra["epoch"] += 1
    values = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    Path(folder, f"end{rank}").write_text(hashlib.sha256(values).hexdigest())
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
