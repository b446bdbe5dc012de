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


def on_another_accelerator(function, *args):
    """Call a function of a test module where the simulated device is "sim", and not CUDA.

    This takes a new interpreter, since a process gets its kind of device as it starts.
    """
    code = f"import {function.__module__} as tests; tests.{function.__name__}(*{args!r})"
    env = {**os.environ, "PYTHONPATH": str(ROOT), "SIMDEV_KIND": "sim"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
