"""What the tests that need the simulator's counters have in common."""

import pytest
import torch

from tests.simdev import simdev

simulated = pytest.mark.skipif(not simdev.kind, reason="needs simulated CUDA: tools/run simulate")


def settle():
    """Run all the work that is queued."""
    for index in range(simdev.DEVICES):
        torch.accelerator.synchronize(index)
