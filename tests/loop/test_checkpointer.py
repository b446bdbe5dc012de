"""When a Checkpointer saves, and what it keeps."""

import functools
import signal
import threading
from collections import deque
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from mmweights import Checkpointer, CheckpointWarning, checkpoints, load_flat, save_flat
from mmweights.loop import checkpointer, schedule
from mmweights.transfer import copies
from tests.support import python, state_of, steps_in, tiny_run, train


def loop(run, last, seed=0, **options):
    model, opt = tiny_run(seed)
    with Checkpointer(model, opt, run, keep=None, keep_best=0, **options) as saver:
        for step in range(saver.step + 1, last + 1):
            train(model, opt)
            saver.after_step(step, metric=1 / step)
    return state_of(model, opt)


def test_it_saves_when_due_and_at_the_end_and_resumes_exactly(run, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    loop(run, 7, every=3)
    assert [(c.step, c.metric) for c in checkpoints(run)] == [(3, 1 / 3), (6, 1 / 6), (7, 1 / 7)]
    assert loop(run, 9, seed=1, every=3) == loop(tmp_path / "unbroken", 9)
    assert (steps_in(run), steps_in(tmp_path / "unbroken")) == ([3, 6, 7, 9], [9])
    before = checkpoints(run)
    loop(run, 9)
    assert checkpoints(run) == before
    assert signal.getsignal(signal.SIGTERM) is handler


def test_an_exception_saves_nothing_new(run):
    with pytest.raises(KeyError), Checkpointer(*tiny_run(), run, every=2) as saver:
        for step in (1, 2, 3):
            saver.after_step(step)
        raise KeyError
    assert [c.step for c in checkpoints(run)] == [2]


@pytest.mark.parametrize(
    "every, pause, expected",
    [
        (timedelta(seconds=25), 0, [3, 6, 9, 12, 15, 18]),
        ("auto", 0.125, [6, 12, 18]),
        ("auto", 1, [6, 16, 18]),
    ],
)
def test_saving_by_time(run, monkeypatch, every, pause, expected):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    @functools.wraps(save_flat)
    def slow_save(*args, **options):
        clock.now += pause
        return save_flat(*args, **options)

    monkeypatch.setattr(schedule, "time", clock)
    monkeypatch.setattr(checkpointer, "save_flat", slow_save)
    with Checkpointer(*tiny_run(), run, every=every, keep=None) as saver:
        for step in range(1, 19):
            clock.now += 10
            saver.after_step(step)
    assert steps_in(run) == expected


def test_weights_that_change_under_the_copy_are_saved_again_without_overlap(run, monkeypatch):
    changed, write, calls = threading.Event(), copies.write, []

    def late(writer, hash_now, progress, overlapped):
        if overlapped and any(True for _ in writer.sources()):
            calls.append(changed.wait(60))
        write(writer, hash_now, progress, overlapped)

    monkeypatch.setattr(copies, "write", late)
    model, opt = tiny_run(steps=1)
    with Checkpointer(model, opt, run, every=2) as saver:
        saver.after_step(2)
        model[1].bias.data += 1
        changed.set()
        with pytest.warns(CheckpointWarning, match=r"without overlap.*1\.bias"):
            saver.after_step(3)
        saver.after_step(4)
    assert (steps_in(run), calls) == ([3, 4], [True])
    with Checkpointer(model, opt, run, every=timedelta(0), overlap=False) as saver:
        for step in range(5, 10):
            saver.after_step(step)
    assert steps_in(run) == [3, 4, 7, 8, 9]  # Step 3 stays, as it stands in for a chosen step.


@dataclass
class Progress:
    best: float


def test_plain_values_are_saved_as_they_change_and_restored_where_they_are(run):
    def build():
        model, opt = tiny_run()
        sched = torch.optim.lr_scheduler.StepLR(opt, 1)
        extra = {"sched": sched, "epoch": 0, "losses": [], "seen": 0, "progress": Progress(9)}
        return extra, Checkpointer(model, opt, run, extra=extra)

    extra, saver = build()
    with saver:
        saver.extra["epoch"] += 1
        extra["seen"], extra["progress"].best = 5, 0.5
        extra["losses"].append(0.5)
        assert saver.save(1, metric=0.5).path.exists()
    extra, saver = build()
    losses = extra["losses"]
    with saver:
        assert saver.extra == {"epoch": 1, "losses": [0.5], "seen": 5, "progress": Progress(0.5)}
        assert (saver.step, losses, extra["seen"]) == (1, [0.5], 5)


def test_sets_and_deques_are_restored_where_they_are(run):
    for step in (1, 2, 3):
        seen, window = set(), deque(maxlen=2)
        with Checkpointer(*tiny_run(), run, extra={"seen": seen, "window": window}) as saver:
            seen.add(step), window.append(step)
            saver.after_step(step)
    assert (seen, list(window)) == ({1, 2, 3}, [2, 3])


def test_a_last_checkpoint_that_never_reached_the_mirror_is_sent(run, tmp_path):
    loop(run, 3)
    loop(run, 3, mirror=tmp_path / "mirror")
    assert load_flat(*tiny_run(), tmp_path / "mirror").step == 3


def test_a_mirror_does_not_follow_a_chdir(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Checkpointer(*tiny_run(), run, mirror="mirror") as saver:
        monkeypatch.chdir(saver.save(1).path.parent)
        saver.after_step(2)
    assert steps_in(tmp_path / "mirror") == [1, 2]


def test_mistakes_are_found_before_training(run):
    for options in ({"every": 0}, {"every": "often"}, {"keep": 0}, {"kept": 1}, {"step": 1}):
        with pytest.raises((TypeError, ValueError)):
            Checkpointer(*tiny_run(), run, **options)
    with pytest.raises(RuntimeError, match="with block"):
        Checkpointer(*tiny_run(), run).after_step(1)


def test_workers_that_outlive_the_block_do_not_hang_the_exit(run):
    script = """
import sys, torch
from mmweights import Checkpointer
loader = torch.utils.data.DataLoader(range(99), num_workers=1, persistent_workers=True)
with Checkpointer(torch.nn.Linear(1, 1), None, sys.argv[1]) as run:
    next(batches := iter(loader))
"""
    assert python("-c", script, run, timeout=60).stderr == ""
