import os

import pytest

from mmweights.state.handlers import generators
from mmweights.store.run import give_back_spares


@pytest.fixture(autouse=True)
def no_spare_from_another_test():
    yield
    give_back_spares()


@pytest.fixture
def quick(monkeypatch):
    """For tests that save thousands of times, and need neither real syncs nor generators."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(generators, "capture_globals", dict)
