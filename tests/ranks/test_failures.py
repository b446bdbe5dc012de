"""One rank fails, dies or disagrees: all hear of it, and nothing is lost."""

import errno
import os
import signal
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from mmweights import CheckpointError, CheckpointWarning, load_flat, open_flat, save_flat
from mmweights.ranks import job, meeting
from mmweights.store import fs
from tests.ranks.launch import launch
from tests.ranks.runs import build, local, whole
from tests.support import flip, steps_in, train


def _fail(rank, run):
    model, opt = build("fsdp", steps=1)
    expected = local(model, opt)
    save_flat(model, opt, run, step=1)
    train(model, opt)
    full = OSError(errno.ENOSPC, "No space left on device")
    for culprit, call in [(1, "open_file"), (1, "sync_file"), (0, "sync_file"), (0, "rename")]:
        for blocking in (True, False):
            effect = full if rank == culprit else getattr(fs, call)
            with mock.patch.object(fs, call, side_effect=effect), pytest.raises(OSError) as error:
                save_flat(model, opt, run, step=2, keep=1, blocking=blocking).wait()
            assert error.value.errno == errno.ENOSPC
            assert (f"on rank {culprit}" in str(error.value)) == (rank != culprit)
            dist.barrier()
            assert os.listdir(run) == ["step-00000001"]

    with pytest.raises(CheckpointError, match=r"extra\.hook"):
        save_flat(model, opt, run, extra={"hook": (lambda: 0) if rank else 0})
    with pytest.raises(TypeError if rank else CheckpointError, match="metric must be"):
        save_flat(model, opt, run, metric="low" if rank else 1)
    with pytest.raises(ValueError if rank else CheckpointError, match="step must be"):
        load_flat(model, opt, run, step=-rank)
    with pytest.raises(CheckpointError, match=r"different .*step"):
        save_flat(model, opt, run, step=2 + rank)
    with pytest.raises(CheckpointError, match="overwrite=True"):
        save_flat(model, opt, run, step=0)

    def interrupt(done, total):
        if rank:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt if rank else CheckpointError):
        save_flat(model, opt, run, progress=interrupt)

    assert load_flat(model, opt, run).step == 1
    assert local(model, opt) == expected
    assert save_flat(model, opt, run).step == 2


def test_an_error_on_one_rank_is_raised_on_all(run):
    launch(2, _fail, run)


def _die(rank, run, victim, call):
    model, opt = build("fsdp", steps=1)
    save_flat(model, opt, run, step=1)
    expected = whole(model, opt)
    train(model, opt)
    dist.barrier()
    if rank == victim:
        setattr(fs, call, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(CheckpointError, match=f"lost contact with rank {victim}"):
        save_flat(model, opt, run, step=2, keep=1)
    return expected


def _recover(rank, run):
    model, opt = build("fsdp", seed=1)
    assert load_flat(model, opt, run).step == 1
    save_flat(model, opt, run)
    return whole(model, opt)


@pytest.mark.parametrize("victim, call", [(1, "sync_file"), (0, "rename")])
def test_a_killed_rank_leaves_the_previous_checkpoint(run, victim, call):
    exits = [-signal.SIGKILL if rank == victim else 0 for rank in range(3)]
    expected = launch(3, _die, run, victim, call, exits=exits)[2]
    assert steps_in(run) == [1]
    assert launch(3, _recover, run) == [expected] * 3
    assert sorted(os.listdir(run)) == ["step-00000001", "step-00000002"]


def _damage(rank, run):
    model, opt = build("fsdp", steps=1)
    expected = local(model, opt)
    save_flat(model, opt, run, step=1)
    train(model, opt)
    newest = save_flat(model, opt, run, step=2).path
    before = local(model, opt)
    if rank == 1:
        flip(next(newest.glob("model-*-1.bin")))  # A shard that only this rank reads.
    dist.barrier()
    with pytest.raises(CheckpointError) as error:
        load_flat(model, opt, run, step=2)
    assert ("on rank 1" in str(error.value)) == (rank == 0)
    assert local(model, opt) == before
    with pytest.warns(CheckpointWarning, match="Skipped a damaged checkpoint"):
        assert load_flat(model, opt, run).step == 1
    assert local(model, opt) == expected


def test_all_ranks_fall_back_when_one_finds_damage(run):
    launch(2, _damage, run)


def _misfit(rank, run):
    model, opt = build("ddp", steps=1)
    assert load_flat(model, opt, run, missing_ok=True, group=dist.group.WORLD).step == 0
    save_flat(model, opt, run, group=dist.group.WORLD)
    train(model, opt)
    if rank:
        del model.module.gate
    before = local(model, opt)
    with pytest.raises(CheckpointError, match=r"(?s)nothing was changed.*gate\.weight"):
        load_flat(model, path=run, group=dist.group.WORLD)
    assert local(model, opt) == before


def test_a_misfit_on_one_rank_changes_no_rank(run):
    launch(2, _misfit, run)


def _separate_disks(rank, root):
    model, opt = build("fsdp", steps=1)
    (root / str(rank)).mkdir()
    os.chdir(root / str(rank))
    with pytest.raises(CheckpointError, match="run is not shared"):
        save_flat(model, opt, "run")
    assert steps_in("run") == []
    save_flat(model, opt, root / "0" / "run")
    with pytest.raises(CheckpointError, match="not shared: rank 0 finds checkpoints"):
        load_flat(model, opt, "run", missing_ok=True)


def test_a_directory_that_is_not_shared_is_named(tmp_path):
    launch(2, _separate_disks, tmp_path)
    assert "embed.weight" in open_flat(tmp_path / "0" / "run")


def _absent_rank(rank, run, earlier, message):
    model, opt = build("fsdp")
    group = dist.new_group(timeout=timedelta(seconds=3))
    dist.barrier()
    if earlier:
        load_flat(model, opt, run, missing_ok=True, group=group)
    if rank == 0:
        with pytest.raises(CheckpointError, match=message):
            save_flat(model, opt, run, group=group)
    dist.barrier()


@pytest.mark.parametrize(
    "earlier, message", [(False, "all of them must make it"), (True, "lost contact with rank 1")]
)
def test_a_rank_that_never_calls_is_an_error_after_the_timeout(run, earlier, message):
    launch(2, _absent_rank, run, earlier, message)
    assert not run.exists()


def _slow_once(rank, run):
    model, opt = build("fsdp")
    group = dist.new_group(timeout=timedelta(seconds=2))
    dist.barrier()
    load_flat(model, opt, run, missing_ok=True, group=group)
    if rank != 2:
        with pytest.raises(CheckpointError, match="lost contact"):
            save_flat(model, opt, run, step=1, group=group)
    dist.barrier()
    save_flat(model, opt, run, step=2, group=group)


def test_ranks_meet_again_after_a_timeout(run):
    launch(3, _slow_once, run)
    assert steps_in(run) == [2]


def _restarted(rank, root):
    """As under torchrun: the store stays, and each node has its own count of restarts."""
    for attempt in (1, 2, 3):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * rank)
        job.job_cache().clear()
        model, opt = build("plain", seed=attempt)
        if attempt == 2 and rank:  # This attempt ends while one rank is waiting for the other.
            with pytest.raises(RuntimeError):
                meeting.meet(f"calls/{hash((0, 1))}", rank, 2, timedelta(0))
        elif attempt != 2:
            save_flat(model, opt, root / "together", group=dist.group.WORLD)
            save_flat(model, opt, root / "alone")
        dist.barrier()


def test_ranks_meet_again_after_a_restart(tmp_path):
    launch(2, _restarted, tmp_path)
    assert steps_in(tmp_path / "together") == steps_in(tmp_path / "alone") == [1, 2]
