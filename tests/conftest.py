import gc
import os
from datetime import timedelta
from uuid import uuid4

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings

from mmweights.state import generators
from mmweights.store.room import give_back_spares
from tools import s3_server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# With no keys, a bucket's client would ask a cloud's metadata address for some.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(s3_server.environment(port=9))


def pytest_collection_finish():
    # Or each full collection walks all the objects of every library that any test imports.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_spare_from_another_test():
    yield
    give_back_spares()


@pytest.fixture
def quick(monkeypatch):
    """For tests that save thousands of times, and need neither real syncs nor generators."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(generators, "capture_globals", dict)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if not s3_server.program():
        pytest.skip(s3_server.MISSING)
    with s3_server.Server(tmp_path_factory.mktemp("seaweedfs")) as started:
        yield started


@pytest.fixture
def bucket(server, monkeypatch):
    """The URL of an empty folder in a bucket."""
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3_server.BUCKET}/{uuid4().hex}/job"


@pytest.fixture
def run(tmp_path):
    """A run directory that does not exist yet."""
    return tmp_path / "run"


@pytest.fixture
def group():
    """A job of one rank."""
    timeout = timedelta(seconds=77)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    yield dist.group.WORLD
    dist.destroy_process_group()
