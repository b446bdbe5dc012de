"""Where the library takes a rank's shard to be, against the values that the rank really holds."""

from math import prod
from random import Random

import pytest
import torch
from torch import nn

from mmweights import CheckpointError, load_flat, open_flat, save_flat
from mmweights.ranks import shards
from mmweights.transfer import views
from tests.ranks.launch import launch


def numbered(*shape):
    return torch.arange(float(prod(shape))).view(shape)


def assert_placed(tensor):
    local, start = shards.local_part(tensor)
    if local.numel():
        assert torch.equal(local, views.narrow(numbered(*tensor.shape), start, local.shape))


def _geometry(rank, run):
    from torch.distributed import tensor as dt
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    names, chance = ("dp", "tp"), Random(0)
    meshes = [dt.init_device_mesh("cpu", shape, mesh_dim_names=names) for shape in ((3, 2), (2, 3))]
    for _ in range(150):
        whole = numbered(*(chance.randint(1, 14) for _ in range(3)))
        placed = [chance.choice([dt.Replicate(), *map(dt.Shard, range(3))]) for _ in names]
        assert_placed(
            dt.distribute_tensor(whole, chance.choice(meshes), placed, src_data_rank=None)
        )

    def layer(rows, mesh, style):
        model = nn.Linear(6, rows, bias=False)
        model.weight.data = numbered(rows, 6)
        model = parallelize_module(model, mesh["tp"], style(), src_data_rank=None)
        return fully_shard(model, mesh=mesh["dp"])

    cases = [(rows, mesh) for rows in (*range(5, 21), 50_257) for mesh in meshes]
    model = nn.ModuleList(
        layer(*case, style) for case in cases for style in (ColwiseParallel, RowwiseParallel)
    )
    save_flat(model, None, run)
    for parameter in model.parameters():
        assert_placed(parameter)
        parameter.detach().to_local().zero_()
    load_flat(model, None, run)
    for parameter in model.parameters():
        assert_placed(parameter)

    # Uneven in a way of its own: the last rank of each row of the mesh holds the most.
    local = torch.zeros(1 + 11 * (rank % 2), 6)
    odd = dt.DTensor.from_local(local, meshes[0]["tp"], [dt.Shard(0)], shape=(13, 6), stride=(6, 1))
    (holder := nn.Module()).register_buffer("weight", odd)
    with pytest.raises(CheckpointError, match="should hold"):
        save_flat(holder, None, run)
    with pytest.raises(CheckpointError, match="should hold"):
        load_flat(holder, None, run, rename={"32.": ""}, strict=False)
    assert not local.any()


def test_six_ranks_with_sizes_that_do_not_divide(run):
    launch(6, _geometry, run)
    assert all(torch.equal(saved, numbered(*saved.shape)) for saved in open_flat(run).values())
