"""What the tests that need the simulator's counters have in common."""

import os
import subprocess
import sys

import pytest
import torch

from tests.simdev import simdev
from tests.support import ROOT

simulated = pytest.mark.skipif(not simdev.kind, reason="needs simulated CUDA: tools/run simulate")


def settle():
    """Run all the work that is queued."""
    for index in range(simdev.DEVICES):
        torch.accelerator.synchronize(index)


def in_a_new_process(function, *args, kind="cuda"):
    """Call a function of a test module where this kind of device is installed."""
    code = f"import {function.__module__} as tests; tests.{function.__name__}(*{args!r})"
    env = {**os.environ, "PYTHONPATH": str(ROOT), "SIMDEV_KIND": kind}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
