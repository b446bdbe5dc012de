"""A rank exits cleanly right after its last vote, however busy the machine is."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.ranks.launch import LOOPBACK
from tests.support import python

PROGRAM = """
import os, sys
import torch.distributed as dist
from mmweights.ranks.gloo import connect

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
group = connect(dist.group.WORLD)
cores = sorted(os.sched_getaffinity(0))
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, {cores[rank % len(cores)]})
    with open(f"/proc/self/task/{thread}/comm") as name:
        if "runloop" in name.read():  # Gloo's workers now run only while all others wait.
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
for _ in range(5):
    print(group.start_any([rank == 1])())
"""


@pytest.mark.skipif(not hasattr(os, "SCHED_IDLE"), reason="needs Linux's scheduler")
@pytest.mark.parametrize("attempt", range(3))
def test_a_late_gloo_thread_does_not_abort_the_exit(tmp_path, monkeypatch, attempt):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    store = f"file://{tmp_path}/store"
    with ThreadPoolExecutor() as pool:
        ranks = list(pool.map(lambda rank: python("-c", PROGRAM, rank, store), range(2)))
    assert [rank.stdout for rank in ranks] == ["[True]\n" * 5] * 2
