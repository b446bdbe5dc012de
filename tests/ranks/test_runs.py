"""Retention, reuse, sharing, background saves and the memory bound, across ranks."""

import os
import re
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from mmweights import load_flat, open_flat, save_flat
from mmweights.store import fs
from tests.ranks.launch import launch
from tests.ranks.runs import build, local
from tests.support import frozen, steps_in, train

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs leases and /proc")


def _retain(rank, run):
    model, opt = build("fsdp")
    states = {}
    for step, metric in enumerate([3, 1, 4, 5, 6], 1):
        train(model, opt)
        states[step] = local(model, opt)
        assert save_flat(model, opt, run, keep=2, metric=metric).step == step
    save_flat(model, opt, run, step=5, keep=2)
    assert steps_in(run) == [2, 4, 5]
    for wanted, step in [("best", 2), (4, 4), (None, 5)]:
        assert load_flat(model, opt, run, step=wanted).step == step
        assert local(model, opt) == states[step]


def test_the_newest_and_the_best_stay(run):
    launch(2, _retain, run)


def _reuse(rank, run):
    model, opt = build("fsdp", steps=1)
    (first,) = save_flat(model, opt, run, keep=1).path.glob(f"optimizer-*-{rank}.bin")
    pinned = os.open(first, os.O_PATH)  # A new file cannot get its inode number by chance.
    if not fs.writes_in_place(readable := os.open(first, os.O_RDONLY)):
        return None
    os.close(readable)
    for _ in range(2):
        train(model, opt)
        (third,) = save_flat(model, opt, run, keep=1).path.glob(f"optimizer-*-{rank}.bin")
    expected, (model, opt) = local(model, opt), build("fsdp", seed=1)
    load_flat(model, opt, run)
    assert local(model, opt) == expected
    return os.path.samestat(os.fstat(pinned), third.stat())


@linux_only
def test_each_rank_writes_over_its_own_retired_files(run):
    if None in (reused := launch(2, _reuse, run)):
        pytest.skip("this filesystem does not write in place")
    assert reused == [True, True]
    assert os.listdir(run) == ["step-00000003"]


def _frozen_base(rank, root):
    for sharded in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 2))
        model[:2].requires_grad_(False)
        if sharded:
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        opt = torch.optim.AdamW(model[2].parameters())
        options = {"path": root / str(sharded), "group": dist.group.WORLD}
        saves = []
        for _ in range(3):
            model(torch.randn(64)).sum().backward()
            opt.step()
            saves.append(save_flat(model, opt, **options))
        files = [path.stat() for path in saves[-1].path.glob("model-*")]
        assert [s.st_nlink for s in files if s.st_size >= 64 * 64 * 4] == [3, 3]
        expected = local(model, opt)
        with torch.no_grad():
            model[0].weight.zero_()
        load_flat(model, opt, **options)
        assert local(model, opt) == expected


def test_frozen_weights_are_linked_by_every_rank(tmp_path):
    launch(2, _frozen_base, tmp_path)


def _held_sync():
    """Patch fsync so that a background save stays in flight until the event is set."""
    go, sync = threading.Event(), fs.sync_file
    return go, mock.patch.object(fs, "sync_file", lambda fd: (go.wait(60), sync(fd)))


def _in_background(rank, run):
    model, opt = build("fsdp", steps=1)
    expected, (go, held) = local(model, opt), _held_sync()
    with held:
        saved = save_flat(model, opt, run, blocking=False)
        if rank == 0:  # Its thread now waits on the wire while training's collectives run.
            go.set()
        train(model, opt, 3)
        assert steps_in(run) == []
        dist.barrier()
        go.set()
        saved.wait()
    load_flat(model, opt, run)
    assert local(model, opt) == expected
    for _ in range(8):
        train(model, opt)
        save_flat(model, opt, run, blocking=False)
    expected = local(model, opt)
    assert load_flat(model, opt, run).step == 9
    assert local(model, opt) == expected


def test_training_goes_on_during_a_background_save(run):
    launch(2, _in_background, run)


def _leave_at_once(rank, run):
    model, opt = build("fsdp", steps=1)
    weight = frozen(model.embed.weight.full_tensor())
    go, held = _held_sync()
    held.start()
    save_flat(model, opt, run, blocking=False)
    dist.destroy_process_group()
    threading.Timer(0.2 * rank, go.set).start()
    return weight


def test_a_background_save_outlives_the_process_group(run):
    expected, _ = launch(2, _leave_at_once, run)
    assert frozen(open_flat(run)["embed.weight"]) == expected


def _peak_mib(action):
    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def _memory(rank, run):
    def sharded(dim):
        model = nn.Linear(8192, 6144, bias=False, device="meta")  # 96 MiB for each rank.
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model, mesh=mesh, shard_placement_fn=lambda _: Shard(dim))
        model.to_empty(device="cpu").weight.detach().fill_(dim + 1)
        return model

    rows, columns = sharded(0), sharded(1)
    peaks = [
        _peak_mib(lambda: save_flat(rows, path=run, keep=1)),
        _peak_mib(lambda: save_flat(rows, path=run, keep=1, blocking=False).wait()),
        _peak_mib(lambda: load_flat(rows, path=run)),
        _peak_mib(lambda: load_flat(columns, path=run)),
    ]
    assert columns.weight.to_local().max() == 1
    return peaks


@linux_only
def test_no_rank_needs_more_than_64_mib(run):
    peaks = launch(2, _memory, run)
    print("MiB at the peak of a save, a background save, a load and a reshard:", peaks)
    assert max(map(max, peaks)) <= 64
