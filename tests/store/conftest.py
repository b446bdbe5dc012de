import os

import pytest

from mmweights.state import rng
from mmweights.store import spare


@pytest.fixture(autouse=True)
def no_spare_from_another_test():
    yield
    spare.give_back()


@pytest.fixture
def quick(monkeypatch):
    """For tests that save thousands of times, and need neither real syncs nor generators."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(rng, "capture", dict)
