"""How often saves and loads wait for a device, and how much they move."""

import os
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmweights import CheckpointError, checkpoints, load_flat, open_flat, save_flat
from mmweights.run.jobs import Job
from mmweights.tensors import loader
from mmweights.transfer import clones, devices, pieces, ring
from tests.forks import call_in_fork
from tests.ranks.launch import launch
from tests.simdev import count, simdev
from tests.simdev.marks import on_another_accelerator, settle, simulated
from tests.support import flip, frozen, state_of

pytestmark = simulated

MIB = 1 << 20
OVERLAP = {"blocking": False, "overlap": True}


def test_gpt2_small_with_adamw_stays_within_its_counts(tmp_path):
    counts = dict(count.count_all(tmp_path))
    assert max(counted.host_waits for counted in counts.values()) <= 110
    call = counts["overlapped save, before the call returns"]
    assert call.wait_calls == 0
    assert call.kernels + call.copies <= 200
    changed = 24 * (3 * 8 * 768 * 4 + 4)
    for kind in ("blocking", "overlapped"):
        counted = counts[f"frozen base, {kind}"]
        assert changed <= counted.bytes_to_host + counted.bytes_to_device <= 1.1 * changed + MIB


@contextmanager
def background_held():
    """Keep the background from starting, so that all that is counted is the caller's."""
    released, do = threading.Event(), Job.run
    with mock.patch.object(Job, "run", lambda *args: (released.wait(60), do(*args))):
        try:
            yield
        finally:
            released.set()


def busy_run():
    """Return a model and an optimizer with gradients, whose last step is still queued."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 2)).cuda()
    model[0].requires_grad_(False)
    opt = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.1).cuda(), fused=True)
    model(torch.randn(4, 64, device="cuda")).sum().backward()
    opt.step()
    return model, opt


def save_with_no_wait(run, **options):
    model, opt = busy_run()
    other, fresh = busy_run()
    for step in (1, 2):
        loss = torch.empty((), device="cuda").fill_(step / 4)
        for changed in (model, other):
            changed[1].running_mean.add_(1)
        with background_held(), simdev.counting() as counted:
            saved = save_flat(model, opt, run, step=step, metric=loss, **options, **OVERLAP)
            assert simdev.counters[0].queued
            model[1].running_mean.mul_(2)  # As the next forward pass would.
            loss.zero_()
        saved.wait()
        assert counted.wait_calls == 0
        assert frozen(dict(open_flat(run))) == frozen(dict(other.state_dict()))
        assert checkpoints(run)[-1].metric == step / 4
        other[1].running_mean.mul_(2)
    load_flat(other, fresh, run, **options)
    assert state_of(fresh) == state_of(opt)


def test_an_overlapped_call_does_not_wait_for_a_busy_device(run):
    save_with_no_wait(run)


def _save_as_a_replica(rank, run, together):
    if together:
        save_with_no_wait(run, group=dist.group.WORLD)
    elif rank == 0:
        save_with_no_wait(run)


@pytest.mark.parametrize("together", [True, False], ids=["as a group", "rank 0 alone"])
def test_nor_does_it_among_replicas(run, together):
    launch(2, _save_as_a_replica, run, together)


def _save_other_weights(rank, run, together):
    model = nn.ParameterList([torch.arange(100_000.0).cuda()])
    if rank:
        model[0].data[[7, 70_000]] = model[0].data[[70_000, 7]]
    options = {"group": dist.group.WORLD} if together else {}
    if rank and not together:
        dist.barrier()
    try:
        save_flat(model, None, run, step=1, **options, **OVERLAP).wait()
    except CheckpointError as error:
        return "different parameters" in str(error)
    finally:
        if not rank and not together:
            dist.barrier()


@pytest.mark.parametrize(("together", "refused"), [(True, [True, True]), (False, [None, True])])
def test_ranks_whose_weights_differ_by_a_swap_are_not_replicas(run, together, refused):
    assert launch(2, _save_other_weights, run, together) == refused


@pytest.mark.parametrize("priority", [0, -1])
def test_it_follows_another_stream_while_its_own_is_busy(run, priority):
    model, opt = busy_run()
    side = torch.cuda.Stream(priority=priority)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model[1].running_mean.fill_(7), model[2].weight.data.fill_(7)
    model[2].bias.data.fill_(7)
    with background_held(), simdev.counting() as counted:
        saved = save_flat(model, opt, run, **OVERLAP)
    saved.wait()
    assert counted.wait_calls == 0
    assert all(
        open_flat(run)[name].eq(7).all() for name in ("1.running_mean", "2.weight", "2.bias")
    )


def test_later_work_on_another_stream_does_not_reach_it(run):
    model, opt = busy_run()
    side, loss = torch.cuda.Stream(), torch.empty((), device="cuda").fill_(0.5)
    model[1].running_mean.fill_(7)
    with background_held():
        saved = save_flat(model, opt, run, metric=loss, **OVERLAP)
        with torch.cuda.stream(side):
            model[1].running_mean.data.zero_(), loss.zero_()
        side.synchronize()
    saved.wait()
    assert open_flat(run)["1.running_mean"].eq(7).all()
    assert checkpoints(run)[0].metric == 0.5


def fork_after_a_save(folder):
    save_flat(nn.Linear(8, 8).cuda(), None, folder)
    slots = len(ring._free_pinned_slots)
    if (child := os.fork()) == 0:
        os._exit(len(ring._free_pinned_slots))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == slots > 0


def test_a_forked_child_frees_no_pinned_slot(run):
    """On a GPU that would abort it, and a DataLoader's workers are such children."""
    call_in_fork(fork_after_a_save, str(run))


def test_streams_that_come_from_no_pool_are_waited_for_if_its_own_is_idle(run, monkeypatch):
    monkeypatch.setattr(devices, "_POOL_SIZE", 4)  # So that the simulator's never seem to repeat.
    monkeypatch.setattr(devices, "_all_streams", devices._all_streams.__wrapped__)
    model, opt = busy_run()
    settle()
    with torch.cuda.stream(torch.cuda.Stream()):
        model[2].weight.data.fill_(7)
    save_flat(model, opt, run, **OVERLAP).wait()
    assert open_flat(run)["2.weight"].eq(7).all()


def test_buffers_too_large_to_clone_are_copied_during_the_call(run, monkeypatch):
    monkeypatch.setattr(clones, "LIMIT", 100)
    model, opt = busy_run()
    expected = frozen(dict(model.state_dict()))
    with background_held():
        saved = save_flat(model, opt, run, **OVERLAP)
        model[1].running_mean.add_(1)
        settle()
    saved.wait()
    assert frozen(dict(open_flat(run))) == expected


def flip_a_bit(weight):
    weight.view(torch.int32)[700, 3] ^= 1


def swap_two_values(weight):
    weight[5, [0, 1]] = weight[5, [1, 0]]


def swap_two_rows(weight):
    weight[[1, 900]] = weight[[900, 1]]


@pytest.mark.parametrize("options", [{}, {"blocking": False}, OVERLAP], ids=str)
@pytest.mark.parametrize("change", [flip_a_bit, swap_two_values, swap_two_rows, torch.Tensor.neg_])
def test_a_frozen_weight_stays_on_the_device_until_it_changes(run, options, change):
    model = nn.ParameterList([torch.randn(1000, 600)]).cuda().requires_grad_(False)
    save_flat(model, None, run, **options).wait()
    with simdev.counting() as counted:
        save_flat(model, None, run, **options).wait()
    assert counted.bytes_to_host + counted.bytes_to_device < 10_000
    change(model[0].data)
    save_flat(model, None, run, **options).wait()
    assert torch.equal(open_flat(run)["0"], model[0].cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_load_into_another_layout_waits_once_for_each_window_too(run, dtype):
    saved = nn.ParameterList(torch.randn(700, 500) for _ in range(48))  # Four windows.
    model = nn.ParameterList(torch.zeros(500, 700, dtype=dtype).T for _ in range(48)).cuda()
    save_flat(saved, None, run)
    with simdev.counting() as counted:
        load_flat(model, None, run)
    assert counted.host_waits <= 6
    assert all(torch.equal(live.cpu(), old.to(dtype)) for live, old in zip(model, saved))


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("role", ["model", "optimizer"])
def test_damage_changes_nothing_on_the_device(run, monkeypatch, role, ahead):
    if ahead:
        monkeypatch.setattr(loader, "_WORTH_CHECKING_AHEAD", 1)
    model, opt = busy_run()
    flip(max(save_flat(model, opt, run).path.glob(f"{role}-*"), key=lambda f: f.stat().st_size))
    opt.step()
    fresh, before = torch.optim.AdamW(model.parameters()), state_of(model, opt)
    for optimizer in (opt, fresh):
        with pytest.raises(CheckpointError, match="wrong checksum"):
            load_flat(model, optimizer, run)
    assert (state_of(model, opt), len(fresh.state)) == (before, 0)


def copy_on_one_thread(folder):
    model, threads = nn.Linear(4096, 4096, device="sim").requires_grad_(False), set()

    def noting(copy):
        return lambda *args: (threads.add(threading.get_ident()), copy(*args))

    pieces.copy_in, pieces.copy_out = noting(pieces.copy_in), noting(pieces.copy_out)
    for call in (save_flat, save_flat, load_flat):
        call(model, None, folder)
    assert threads == {threading.get_ident()}


def test_an_accelerator_that_is_not_cuda_is_used_from_one_thread(run):
    on_another_accelerator(copy_on_one_thread, str(run))
