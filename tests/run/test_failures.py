"""A failure in the background is raised once, to the run's own caller, and saving goes on."""

import errno
import gc
import signal
import threading
import tracemalloc
from contextlib import suppress
from itertools import pairwise

import pytest
import torch

from mmweights import (
    Checkpointer,
    CheckpointError,
    CheckpointWarning,
    checkpoints,
    load_flat,
    open_flat,
    save_flat,
)
from mmweights.run import Run
from tests.support import steps_in, tiny_run


def failing_in_the_background(times=1):
    """A `progress` function that fails so many background saves."""
    left = [OSError(errno.EIO, "the disk failed") for _ in range(times)]

    def progress(done, total):
        if left and threading.current_thread() is not threading.main_thread():
            raise left.pop()

    return progress


def failed_save(model, opt, run, **options):
    progress = failing_in_the_background()
    saved = save_flat(model, opt, run, blocking=False, overlap=True, progress=progress, **options)
    Run(run).join()
    return saved


def test_wait_raises_every_time_and_no_other_call_does_after_it(run):
    model, opt = tiny_run(steps=1)
    saved = failed_save(model, opt, run)
    for _ in range(2):
        with pytest.raises(OSError, match="the disk failed"):
            saved.wait()
        save_flat(model, opt, run)
    assert steps_in(run) == [1, 2]


def test_calls_on_other_runs_and_listings_leave_it_to_the_runs_own_caller(run, tmp_path):
    model, opt = tiny_run(steps=1)
    failed_save(model, opt, run)
    for other in (tmp_path / "other", run / "best"):
        save_flat(model, opt, other)
        load_flat(model, opt, other)
    assert checkpoints(run / "step-00000001") == []
    with pytest.raises(OSError, match="the disk failed"):
        open_flat(run / "step-00000001")


def test_a_bad_argument_does_not_swallow_it(run):
    model, opt = tiny_run(steps=1)
    failed_save(model, opt, run)
    with pytest.raises(ValueError, match="keep"):
        save_flat(model, opt, run, keep=0)
    with pytest.raises(OSError, match="the disk failed"):
        save_flat(model, opt, run, step=5)
    assert steps_in(run) == [5]


def test_a_checkpointer_raises_it_once_and_loses_only_that_step(run):
    raised = []
    with Checkpointer(*tiny_run(), run, every=1, progress=failing_in_the_background()) as saver:
        for step in range(1, 5):
            try:
                saver.after_step(step)
            except OSError:
                raised.append(step)
    assert raised in ([1], [2])
    assert steps_in(run) == [2, 3, 4]


def test_a_checkpointer_saves_a_failed_last_step_again_and_then_raises(run):
    released = threading.Event()
    fail = failing_in_the_background()

    def progress(done, total):
        assert released.wait(60)
        fail(done, total)

    saver = Checkpointer(*tiny_run(), run, every=1, progress=progress)
    with pytest.raises(OSError, match="the disk failed"), saver:
        saver.after_step(1)
        released.set()
    assert steps_in(run) == [1]
    Run(run).wait()


def test_a_failure_costs_a_stop_neither_its_save_nor_its_status(run):
    model, opt = tiny_run(steps=1)
    with (
        pytest.raises(SystemExit) as stopped,
        pytest.warns(CheckpointWarning, match="an earlier save .* the disk failed"),
        Checkpointer(model, opt, run, every=100) as saver,
    ):
        failed_save(model, opt, run, step=1)
        with pytest.raises(CheckpointError, match="no mmweights checkpoint"):
            open_flat(run)  # Within the block, a failure is the Checkpointer's to raise.
        signal.raise_signal(signal.SIGTERM)
        saver.after_step(2)
    assert (stopped.value.code, steps_in(run)) == (128 + signal.SIGTERM, [2])


def test_wait_raises_for_as_long_as_the_mirror_lacks_the_checkpoint(run, tmp_path):
    mirror = tmp_path / "mirror"
    mirror.touch()
    model, opt = tiny_run()
    first = save_flat(model, opt, run, mirror=mirror)
    for _ in range(2):
        with pytest.raises(CheckpointError, match="not a directory"):
            first.wait()
    mirror.unlink()
    first.wait()
    assert steps_in(mirror) == [1]
    save_flat(model, opt, run, mirror=mirror).wait()
    first.wait()
    assert steps_in(mirror) == [1, 2]


def test_a_failed_upload_does_not_stop_a_load(run, tmp_path):
    (tmp_path / "mirror").touch()
    saved = save_flat(*tiny_run(), run, mirror=tmp_path / "mirror")
    saved._ticket._queue.join()
    assert load_flat(*tiny_run(), run).step == 1
    with pytest.raises(CheckpointError, match="not a directory"):
        Run(run).wait()


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_long_loop_keeps_nothing_for_checkpoints_that_are_gone(run, tmp_path, is_broken):
    model = torch.nn.Linear(2, 2)
    if is_broken:
        (tmp_path / "mirror").touch()

    def memory_after(saves):
        for _ in range(saves):
            with suppress(CheckpointError):
                save_flat(model, None, run, keep=1, mirror=tmp_path / "mirror").wait()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        sizes = [memory_after(40) for _ in range(4)]
    finally:
        tracemalloc.stop()
    # The least of three, since Python's own tables grow by leaps.
    assert min(after - before for before, after in pairwise(sizes)) < 40 * 400
