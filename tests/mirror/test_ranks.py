"""Ranks with a mirror, on one disk and on disks of their own."""

import os
import shutil
import warnings
from contextlib import suppress

import pytest
import torch.distributed as dist

from mmweights import CheckpointError, checkpoints, load_flat, save_flat
from mmweights.cli.main import main
from tests.ranks.launch import launch
from tests.ranks.runs import build, whole
from tests.support import steps_in, train


def _save(rank, kind, disks, mirror, environment):
    os.environ.update(environment)
    model, opt = build(kind)
    for step in range(1, 6):
        train(model, opt)
        options = {"keep": 2, "blocking": step % 2 == 0, "group": dist.group.WORLD}
        saved = save_flat(model, opt, disks[rank], mirror=mirror, **options)
    saved.wait()
    return whole(model, opt)


def _load(rank, kind, disks, mirror, environment):
    os.environ.update(environment)
    model, opt = build(kind, seed=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*belongs to rank")
        assert load_flat(model, opt, disks[rank], mirror=mirror, group=dist.group.WORLD).step == 5
    return whole(model, opt)


@pytest.mark.parametrize("kind, names", [("fsdp", "aab"), ("ddp", "ab"), ("fsdp", "aa")])
def test_a_job_resumes_on_its_own_disks_and_on_new_ones(tmp_path, mirror, kind, names):
    disks = [tmp_path / name for name in names]
    environment = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    expected = launch(len(disks), _save, kind, disks, mirror, environment)[0]
    assert [checkpoint.step for checkpoint in checkpoints(mirror)] == [4, 5]
    assert [steps_in(disk) for disk in disks] == [[4, 5]] * len(disks)
    writers = {path.stem.split("-")[2][0] for path in disks[-1].glob("step-*/*.bin")}
    assert writers == {str(rank) for rank, disk in enumerate(disks) if disk == disks[-1]}
    assert main(["verify", str(mirror)]) == 0
    assert launch(len(disks), _load, kind, disks, mirror, environment)[0] == expected
    for disk in set(disks):
        shutil.rmtree(disk)
    new = [tmp_path / f"new{n}" for n in range(5 - len(disks))]
    assert launch(len(new), _load, kind, new, mirror, environment)[0] == expected


def _save_unsent(rank, disks, mirror):
    model, opt = build("fsdp")
    mirror.touch()  # It is out of order.
    for step in (4, 5):
        train(model, opt)
        with suppress(CheckpointError):
            save_flat(model, opt, disks[rank], step=step, metric=step, keep=1, mirror=mirror).wait()


def _save_one_more(rank, disks, mirror):
    model, opt = build("fsdp")
    save_flat(model, opt, disks[rank], step=6, keep=1, mirror=mirror).wait()


@pytest.mark.parametrize("order", ["ab", "ba", "bca"])
def test_ranks_send_what_an_earlier_job_left_on_their_disks(tmp_path, order):
    mirror = tmp_path / "mirror"
    launch(2, _save_unsent, [tmp_path / "a", tmp_path / "b"], mirror)
    mirror.unlink()
    launch(len(order), _save_one_more, [tmp_path / name for name in order], mirror)
    assert [checkpoint.step for checkpoint in checkpoints(mirror)] == [4, 6]
    assert main(["verify", str(mirror)]) == 0
