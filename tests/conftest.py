import gc
import os
import re
from datetime import timedelta
from uuid import uuid4

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings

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
os.environ.update(s3_server.environment(port=9))


# These take long, and most repeat on a larger scale or in another mode what other tests do.
LONG = re.compile(
    r"test_pretrained\.py|test_distilgpt2\[False|test_distilgpt2_gives|fine_tune_of_distilgpt2"
    r"|test_two_fsdp2_ranks|test_a_mixture_of_experts|test_the_torchrun_commands|tools/test_bench"
    r"|test_every_flip_and_cut_is_refused_or_harmless\[plain|test_a_thousand_saves|up_to_1024_ranks"
    r"|test_a_failed_call_loses_nothing.*\[(plain|retire|background|overwrite|prune|first)"
    r"|test_on\[FUSE|test_as_another_user|as_the_stock_trainers\[(True|False-3)|TestRun::"
    r"|test_distilgpt2\[True|test_2_ranks_to_3_to_1|test_six_ranks|test_a_256_mib_transposed"
    r"|test_on\[tmpfs|usual_status\[SIG(TERM-spawn|INT)|test_a_signal_to_one_rank"
    r"|own_disks_and_on_new_ones\[(directory|bucket-fsdp-aa\])|written_once\[(hsdp|fsdp\+tp)"
    r"|test_ctrl_c_and_a_rerun|either_kind_of_checkpoint\[ours-Qwen|test_a_normal_exit_waits.*directory"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if LONG.search(item.nodeid):
            item.add_marker(pytest.mark.long)


def pytest_collection_finish():
    # Or each full collection walks all the objects of every library that any test imports.
    gc.collect()
    gc.freeze()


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
