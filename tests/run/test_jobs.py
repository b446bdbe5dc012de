"""Who owns a background save, and what is kept of one that failed."""

import errno
import gc
import threading
import weakref

import pytest
import torch

from mmweights import CheckpointError, load, save_flat
from mmweights.lightning import FlatCheckpointIO
from mmweights.run import Run
from mmweights.store import fs
from tests.support import steps_in, tiny_run


@pytest.fixture
def break_disk(monkeypatch):
    """A function after which syncs in the background wait for the event it returns, and fail."""

    def install():
        released, real = threading.Event(), fs.sync_file

        def sync_file(fd):
            if threading.current_thread() is threading.main_thread():
                return real(fd)
            assert released.wait(60)
            raise OSError(errno.EIO, "the disk failed")

        monkeypatch.setattr(fs, "sync_file", sync_file)
        return released

    return install


@pytest.mark.parametrize("what", ["disk", "mirror"])
def test_a_failure_that_was_raised_keeps_no_model_alive(run, tmp_path, break_disk, what):
    if what == "disk":
        break_disk().set()
    (tmp_path / "file").touch()

    def trial():
        model = torch.nn.Linear(2, 2)
        options = {"blocking": False} if what == "disk" else {"mirror": tmp_path / "file"}
        with pytest.raises((OSError, CheckpointError)):
            save_flat(model, None, run, **options).wait()
        return weakref.ref(model)

    model = trial()
    for thread in threading.enumerate():
        if thread.name.startswith("mmweights-"):
            thread.join(60)
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("has_started", [False, True])
def test_ctrl_c_as_the_thread_starts_leaves_no_failure_behind(run, monkeypatch, has_started):
    model, opt = tiny_run(steps=1)
    start = threading.Thread.start

    def interrupted(thread):
        if thread.name != "mmweights-save":
            return start(thread)
        if has_started:
            start(thread)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        save_flat(model, opt, run, step=1, blocking=False)
    save_flat(model, opt, run, step=2)
    Run(run).wait()
    assert steps_in(run) in ([2], [1, 2] if has_started else [2])
    assert not list(run.glob(".*"))


def test_lightning_removes_nothing_whose_successor_fails_in_another_folder(tmp_path, break_disk):
    plugin = FlatCheckpointIO(blocking=False)
    old = tmp_path / "epoch=0-val" / "loss=0.5.ckpt"
    plugin.save_checkpoint({"epoch": 0}, old)
    plugin.teardown()
    released = break_disk()
    plugin.save_checkpoint({"epoch": 1}, tmp_path / "epoch=1-val" / "loss=0.4.ckpt")
    plugin.remove_checkpoint(old)
    released.set()
    with pytest.raises(OSError, match="the disk failed"):
        plugin.teardown()
    plugin.teardown()
    assert load(old) == {"epoch": 0}


def test_a_load_does_not_take_what_a_failed_save_was_to_replace(tmp_path, break_disk):
    plugin = FlatCheckpointIO(blocking=False)
    for name in ("last.ckpt", "other.ckpt"):
        plugin.save_checkpoint({"epoch": 0}, tmp_path / name)
    plugin.teardown()
    break_disk().set()
    plugin.save_checkpoint({"epoch": 1}, tmp_path / "last.ckpt")
    assert load(tmp_path / "other.ckpt") == {"epoch": 0}
    with pytest.raises(OSError, match="the disk failed"):
        load(tmp_path / "last.ckpt")
