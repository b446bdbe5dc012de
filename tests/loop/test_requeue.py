"""A job that is told to stop is run again, also when something else goes wrong."""

import os
import re
import signal
import subprocess

import pytest

from mmweights import Checkpointer, CheckpointWarning
from tests.support import ROOT, steps_in, tiny_run


@pytest.fixture
def requeued():
    """The signals that an earlier handler, such as submitit's, has been called for."""
    calls = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: calls.append(number))
    yield calls
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("when", ["in the loop", "after the last step"])
def test_a_mirror_that_fails_changes_neither_handler_nor_status(run, tmp_path, requeued, when):
    with (
        pytest.warns(CheckpointWarning, match="mirror is behind"),
        pytest.raises(SystemExit) as stopped,
        Checkpointer(*tiny_run(), run, mirror=tmp_path / "mirror") as saver,
    ):
        (tmp_path / "mirror").touch()
        if when == "in the loop":
            signal.raise_signal(signal.SIGUSR1)
        saver.after_step(1)
        signal.raise_signal(signal.SIGUSR1)
    assert (stopped.value.code, requeued, steps_in(run)) == (138, [signal.SIGUSR1], [1])


def test_an_error_in_the_loop_does_not_swallow_a_signal(run, requeued):
    with pytest.raises(ZeroDivisionError), Checkpointer(*tiny_run(), run):
        signal.raise_signal(signal.SIGUSR1)
        raise ZeroDivisionError
    assert requeued == [signal.SIGUSR1]


@pytest.mark.parametrize(
    ("status", "preempt_time", "is_requeued"),
    [
        (0, "None", False),
        (1, "None", False),
        (138, "None", True),
        (143, "None", False),
        (143, "2026-01-01T10:00:00", True),
    ],
)
def test_the_slurm_recipe_requeues_a_stopped_job_and_keeps_its_status(
    tmp_path, status, preempt_time, is_requeued
):
    page = (ROOT / "docs" / "interruption.md").read_text()
    recipe = re.search(r"#!/bin/bash\n[^`]*", page)[0]
    commands = f"""
        srun() {{ return {status}; }}
        scontrol() {{ if [ $1 = show ]; then echo PreemptTime={preempt_time}; else echo $@; fi }}
    """
    env = {**os.environ, "SLURM_JOB_ID": "42"}
    done = subprocess.run(["bash", "-c", commands + recipe], env=env, capture_output=True)
    assert (done.returncode, done.stdout == b"requeue 42\n") == (status, is_requeued)
