import os
import subprocess

import pytest

from mmweights.state import generators
from mmweights.store.room import give_back_spares


@pytest.fixture(autouse=True)
def no_spare_from_another_test():
    yield
    give_back_spares()


@pytest.fixture
def quick(monkeypatch):
    """For tests that save thousands of times, and need neither real syncs nor generators."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(generators, "capture_globals", dict)


@pytest.fixture
def only_where_files_are_reused(tmp_path):
    kind = subprocess.check_output(["stat", "-fc%T", tmp_path], text=True).strip()
    if kind not in ("ext2/ext3", "xfs", "tmpfs"):
        pytest.skip(f"files are not reused on {kind}")
