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
from tests.support import steps_in, tiny_run, train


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
    mirrored = [checkpoint.step for checkpoint in checkpoints(mirror)]
    assert mirrored == steps_in(tmp_path / order[0]) and {4, 6} <= set(mirrored)
    assert main(["verify", str(mirror)]) == 0


def _save_each_alone(rank, run, mirror, first_ranks_last_step):
    """Rank 1 is ahead and cannot reach the mirror, so rank 0 finds its steps saved."""
    model, opt = tiny_run()
    if rank == 0:
        dist.barrier()
    for step in range(1, first_ranks_last_step + 1 if rank == 0 else 4):
        options = {"keep": 1, "keep_every": 2, "mirror": None if rank else mirror}
        saved = save_flat(model, opt, run, step=step, **options)
    if rank == 1:
        dist.barrier()
    saved.wait()
    return [checkpoint.step for checkpoint in checkpoints(mirror)]


@pytest.mark.parametrize("last_step", [2, 3])
def test_the_first_ranks_wait_vouches_for_what_another_rank_saved(run, tmp_path, last_step):
    seen, _ = launch(2, _save_each_alone, run, tmp_path / "mirror", last_step)
    assert 2 in seen and max(seen) >= last_step


def _save_together_and_alone(rank, run, mirror):
    model, opt = tiny_run()
    for step in range(1, 12, 2):
        options = {"overwrite": True, "group": dist.group.WORLD}
        saves = [save_flat(model, opt, run, step=step, mirror=mirror, **options)]
        if rank == 0:
            saves.append(save_flat(model, opt, run, step=step + 1, mirror=mirror))
        for saved in saves:
            saved.wait()


def test_a_group_and_one_of_its_ranks_may_both_save_to_a_mirror(run, tmp_path):
    launch(2, _save_together_and_alone, run, tmp_path / "mirror")
    assert [checkpoint.step for checkpoint in checkpoints(tmp_path / "mirror")] == [*range(1, 13)]
