"""blocking=False"""

import errno
import gc
import os
import threading
import weakref

import numpy as np
import pytest
import torch

from mmweights import load_flat, save_flat
from mmweights.store import fs
from tests.support import python, state_of, steps_in, tiny_run, train


@pytest.fixture
def gate(monkeypatch):
    """Holds background saves at their first sync until it is set; `.error` then fails them."""
    opened, real = threading.Event(), fs.sync_file
    opened.error = None

    def sync_file(fd):
        if threading.current_thread() is not threading.main_thread():
            assert opened.wait(60)
            if opened.error:
                raise opened.error
        real(fd)

    monkeypatch.setattr(fs, "sync_file", sync_file)
    yield opened
    opened.set()


@pytest.mark.parametrize("io", ["mmap", "plain"])
def test_later_changes_do_not_leak_in(run, gate, io):
    model, opt = tiny_run(steps=1)
    extra = {"losses": [1.0], "array": np.zeros(3), "tensor": torch.zeros(3)}
    expected = state_of(model, opt)
    saved = save_flat(model, opt, run, extra=extra, blocking=False, io=io)
    train(model, opt)
    opt.param_groups[0]["lr"] = 5.0
    extra["losses"].append(2.0), extra["array"].fill(1), extra["tensor"].fill_(1)
    assert not saved.path.exists()
    gate.set()
    saved.wait()
    other = tiny_run(seed=1)
    back = load_flat(*other, run).extra
    assert state_of(*other) == expected
    assert (back["losses"], back["array"].sum(), back["tensor"].sum()) == ([1.0], 0, 0)


def test_it_holds_on_to_nothing_live(run, gate):
    model, _ = tiny_run()
    storage = weakref.ref(model[1].weight.untyped_storage())
    saved = save_flat(model, path=run, blocking=False)
    del model, _
    gc.collect()
    assert storage() is None
    gate.set()
    saved.wait()


def test_a_load_and_the_next_save_wait_for_it(run, gate):
    model, opt = tiny_run()
    save_flat(model, opt, run, blocking=False)
    threading.Timer(0.1, gate.set).start()
    assert load_flat(model, opt, run).step == 1
    saves = [save_flat(model, opt, run, blocking=False) for _ in range(3)]
    saves[-1].wait()
    assert steps_in(run) == [1, *(saved.step for saved in saves)] == [1, 2, 3, 4]


@pytest.mark.parametrize("heard_by", ["wait", "save", "load"])
def test_a_failure_is_raised_once_and_loses_nothing(run, gate, heard_by):
    model, opt = tiny_run()
    save_flat(model, opt, run, keep=1)
    gate.error = OSError(errno.EIO, "the disk failed")
    gate.set()
    saved = save_flat(model, opt, run, keep=1, blocking=False)
    with pytest.raises(OSError, match="the disk failed"):
        {"wait": lambda *_: saved.wait(), "save": save_flat, "load": load_flat}[heard_by](
            model, opt, run
        )
    # A save does its own work before it raises an earlier failure.
    kept = [1, 2] if heard_by == "save" else [1]
    assert sorted(os.listdir(run)) == [f"step-{step:08}" for step in kept]
    assert save_flat(model, opt, run).step == kept[-1] + 1


EXITING = """
import os, sys, threading, torch
from mmweights import save_flat
from mmweights.store import fs, windows
real = windows.run
def after_the_main_thread(*args, **options):
    if threading.current_thread() is not threading.main_thread():
        threading.main_thread().join()
        if sys.argv[1] == "fails":
            raise OSError(5, "the disk failed")
    real(*args, **options)
windows.run = after_the_main_thread
save_flat(torch.nn.Linear(2048, 2048), path="run", blocking=False)
os.chdir("/")
"""


@pytest.mark.once
def test_a_normal_exit_finishes_it(run, tmp_path):
    python("-c", EXITING, "works", cwd=tmp_path)
    assert load_flat(torch.nn.Linear(2048, 2048), path=run).step == 1


@pytest.mark.once
def test_a_failure_at_exit_fails_the_process(run, tmp_path):
    done = python("-c", EXITING, "fails", cwd=tmp_path, check=False)
    assert done.returncode == 1
    assert "the disk failed" in done.stderr
    assert os.listdir(run) == []
