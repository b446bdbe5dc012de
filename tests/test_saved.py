"""The figures that a save gives a tracker. They are checked against waits of known length."""

import time

import pytest

from mmweights import Checkpointer, save_flat
from mmweights.store import fs
from mmweights.transfer import copies
from tests.support import tiny_run, train

DELAY = 0.2


def slowed(monkeypatch, module, name):
    real = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: (time.sleep(DELAY), real(*args))[1])


@pytest.mark.parametrize("timing", [{}, {"blocking": False}, {"blocking": False, "overlap": True}])
def test_the_figures_are_final_after_wait(run, timing):
    began = time.perf_counter()
    saved = save_flat(*tiny_run(steps=1), run, **timing)
    assert saved.bytes > 0
    saved.wait()
    figures = saved.bytes, saved.pause, saved.seconds
    assert saved.bytes == sum(path.stat().st_size for path in saved.path.glob("*.bin"))
    assert 0 < saved.pause <= saved.seconds <= time.perf_counter() - began
    assert (saved.bytes, saved.pause, saved.seconds) == figures


def test_a_sync_in_the_background_is_no_pause(run, monkeypatch):
    model, opt = tiny_run(steps=1)
    slowed(monkeypatch, fs, "sync_file")
    began = time.perf_counter()
    saved = save_flat(model, opt, run, blocking=False)
    call = time.perf_counter() - began
    saved.wait()
    assert saved.pause <= call
    assert saved.seconds >= DELAY


def test_a_step_that_waits_for_an_overlapped_copy_adds_to_the_pause(run, monkeypatch):
    model, opt = tiny_run(steps=1)
    slowed(monkeypatch, copies, "write")
    saved = save_flat(model, opt, run, blocking=False, overlap=True)
    of_the_call = saved.pause
    opt.step()
    saved.wait()
    assert saved.pause > of_the_call


def test_after_step_returns_the_save_that_it_made(run):
    model, opt = tiny_run()
    results = []
    with Checkpointer(model, opt, run, every=2) as loop:
        for step in (1, 2, 3, 4):
            train(model, opt)
            results.append(loop.after_step(step))
    assert [saved and saved.step for saved in results] == [None, 2, None, 4]
