"""One small model under each kind of parallelism."""

import re

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from mmweights.format import manifest
from mmweights.format.records import MANIFEST
from tests.support import frozen, train


class Net(nn.Module):
    """Has a tie, BatchNorm and dropout. 10 and 11 rows shard unevenly; 1 leaves empty shards."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 8), nn.BatchNorm1d(8)
        self.block = nn.Sequential(nn.Linear(8, 10), nn.Tanh(), nn.Linear(10, 8))
        self.gate, self.head = nn.Linear(8, 1), nn.Linear(8, 11)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.block(self.norm(self.embed(tokens)))
        return self.head(nn.functional.dropout(x * self.gate(x), 0.2, self.training))


def build(kind, seed=0, steps=0, optimizer=torch.optim.AdamW):
    """Afterwards each rank that has data of its own also has random numbers of its own."""
    torch.manual_seed(seed)
    model, stream = Net(), 0
    if kind != "plain":
        world, stream = dist.get_world_size(), dist.get_rank()
        shape = (2, world // 2) if kind in ("hsdp", "fsdp+tp") else (world,)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])
    if kind in ("tp", "fsdp+tp"):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model.block, mesh["inner"], plan)
        stream //= shape[-1]
    if kind in ("fsdp", "hsdp", "fsdp+tp"):
        for module in (model.block, model):
            fully_shard(module, mesh=mesh["outer"] if kind == "fsdp+tp" else mesh)
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    opt = optimizer(model.parameters(), lr=0.01)
    torch.manual_seed(1000 * seed + stream)
    train(model, opt, steps)
    return model, opt


def _with(change, value):
    if isinstance(value, dict):
        return {key: _with(change, item) for key, item in value.items()}
    return change(value) if isinstance(value, DTensor) else value


def local(model, opt):
    """The bits that this rank holds."""
    return [frozen(_with(DTensor.to_local, thing.state_dict())) for thing in (model, opt)]


def whole(model, opt):
    """The bits of the parameters and the optimizer, gathered by torch."""
    model.state_dict()  # Makes FSDP2 show its shards.
    parameters = dict(getattr(model, "module", model).named_parameters())
    return [frozen(_with(DTensor.full_tensor, state)) for state in (parameters, opt.state_dict())]


def manifest_of(checkpoint):
    return manifest.decode((checkpoint / MANIFEST).read_bytes(), str(checkpoint))


def bytes_by_rank(checkpoint):
    written = {}
    for file in manifest_of(checkpoint).files:
        rank = int(re.match("[0-9]+", file.name.split("-")[2])[0])
        written[rank] = written.get(rank, 0) + sum(extent.size for extent in file.extents)
    return written
