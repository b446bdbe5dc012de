"""Failures in the background, and signals, reach every rank at the same step."""

import errno
import signal
import threading
import time

import pytest
import torch.distributed as dist

from mmweights import Checkpointer, CheckpointWarning, save_flat
from mmweights.run import Run
from mmweights.run.failures import Failures
from tests.ranks.launch import launch
from tests.support import steps_in, tiny_run, train


def failing_once(is_armed):
    def progress(done, total):
        if is_armed and threading.current_thread() is not threading.main_thread():
            is_armed.clear()
            raise OSError(errno.EIO, "the disk failed")

    return progress


def _hear_late(rank, run, last_step):
    add = Failures.add
    if rank:
        Failures.add = lambda *args: (time.sleep(0.3), add(*args))
    model, opt = tiny_run()
    is_armed, raised = [], []
    try:
        with Checkpointer(model, opt, run, every=4, progress=failing_once(is_armed)) as saver:
            for step in range(1, last_step + 1):
                if step == 8:
                    is_armed.append(True)
                if step == 9 and not rank:
                    Run(run).join()
                try:
                    saver.after_step(step)
                except OSError:
                    raised.append(step)
            if last_step == 9:
                train(model, opt)
    except OSError:
        raised.append("leaving")
    return raised


def test_all_ranks_raise_a_failure_at_one_step_though_one_hears_of_it_late(run):
    first, second = launch(2, _hear_late, run, 12)
    assert first == second and first in ([9], [10])
    assert steps_in(run) == [4, 12]


def _leave_changed(rank, run):
    with pytest.warns(CheckpointWarning, match="not saved on leaving"):
        return _hear_late(rank, run, 9)


def test_ranks_that_leave_with_changed_weights_all_raise_it(run):
    first, second = launch(2, _leave_changed, run)
    assert first == second and len(first) == 1


def _lone(rank, run):
    model, opt = tiny_run(steps=1)
    if rank:
        progress = failing_once([True])
        save_flat(model, opt, run, step=1, blocking=False, overlap=True, progress=progress)
        Run(run).join()
    dist.barrier()
    if not rank:
        save_flat(model, opt, run, step=1)
        save_flat(model, opt, run, step=2)
    dist.barrier()
    if rank:
        with pytest.raises(OSError, match="the disk failed"):
            save_flat(model, opt, run, step=2)


def test_a_lone_rank_hears_of_its_failure_where_another_ranks_checkpoint_stands_for_it(run):
    launch(2, _lone, run)
    assert steps_in(run) == [1, 2]


def _signalled(rank, run):
    with pytest.raises(SystemExit), Checkpointer(*tiny_run(), run, every=1) as saver:
        for step in range(1, 9):
            if step == 4 and rank:
                signal.raise_signal(signal.SIGTERM)
            saver.after_step(step)


def test_a_signal_is_heard_although_every_step_saves(run):
    launch(2, _signalled, run)
    assert steps_in(run) == [1, 2, 3, 4]
