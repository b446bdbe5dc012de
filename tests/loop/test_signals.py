"""Real jobs with loader workers, and real signals to all of their processes."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from mmweights import checkpoints
from tests.loop.job import main as train_job
from tests.mounts import wait_until
from tests.ranks.launch import LOOPBACK, launch
from tests.support import ROOT, python

JOB = Path(__file__).with_name("job.py")
STEPS = 40
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


@contextmanager
def started(folder, mirror, *more, launcher=(), pause=False):
    folder.mkdir(exist_ok=True)
    if pause:
        (folder / "pause").touch()
    env = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, JOB, folder, mirror, str(STEPS), *more]
    with open(folder / "log", "w") as log:
        job = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
    try:
        ready = [folder / f"ready{rank}" for rank in range(2 if launcher else 1)] * pause
        wait_until(
            lambda: job.poll() is not None or all(p.exists() and p.read_text() for p in ready)
        )
        assert job.poll() is None, (folder / "log").read_text()
        yield job, [int(path.read_text()) for path in ready]
    finally:
        (folder / "pause").unlink(missing_ok=True)
        try:
            job.wait(120)
        finally:
            job.kill()


def _train_as_a_rank(rank, folder, mirror, environment):
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE="2")
    train_job(folder, mirror, STEPS)


def finished(folder, mirror):
    """Run the job to its end on two forked ranks, and return the digests of their weights."""
    folder.mkdir()
    environment = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    launch(2, _train_as_a_rank, folder, mirror, environment)
    return [path.read_text() for path in sorted(folder.glob("end*"))]


def test_two_ranks_lose_their_disks_and_end_where_an_unbroken_run_does(tmp_path, bucket):
    folder = tmp_path / "first"
    with started(folder, bucket, launcher=TORCHRUN, pause=True) as (job, _):
        job.terminate()
        wait_until(lambda: (folder / "log").read_text().count("closing signal SIGTERM") == 2)
    assert checkpoints(bucket)[-1].step in (15, 16), (folder / "log").read_text()
    assert "DataLoader worker" not in (folder / "log").read_text()
    shutil.rmtree(folder)
    resumed = finished(tmp_path / "second", bucket)
    assert checkpoints(bucket)[-1].step == STEPS
    assert len(resumed) == 2
    assert resumed == finished(tmp_path / "unbroken", tmp_path / "mirror")


@pytest.mark.long
def test_a_signal_to_one_rank_stops_all(tmp_path):
    with started(tmp_path, tmp_path / "mirror", launcher=TORCHRUN, pause=True) as (_, ranks):
        os.kill(ranks[1], signal.SIGUSR1)
    assert checkpoints(tmp_path / "mirror")[-1].step in (15, 16)
    assert not list(tmp_path.glob("end*"))
    assert re.search(r"exitcode +: 138", (tmp_path / "log").read_text())


@pytest.mark.parametrize(
    "name, start_method", [("SIGINT", "fork"), ("SIGUSR2", "fork"), ("SIGTERM", "spawn")]
)
def test_a_signal_to_every_process_saves_and_gives_the_usual_status(tmp_path, name, start_method):
    number = getattr(signal, name)
    with started(tmp_path, tmp_path / "mirror", start_method, pause=True) as (job, _):
        os.killpg(job.pid, number)
        time.sleep(0.3)  # A worker that dies of it has time to.
    log = (tmp_path / "log").read_text()
    assert (job.returncode, checkpoints(tmp_path / "mirror")[-1].step) == (128 + number, 15), log
    assert "Traceback" not in log
    assert ("handler saw 15" in log) == (name == "SIGUSR2")


def test_the_first_ctrl_c_prints_one_line_before_the_step_ends(tmp_path):
    with started(tmp_path, tmp_path / "mirror", pause=True) as (job, _):
        os.killpg(job.pid, signal.SIGINT)
        wait_until(lambda: "after this step" in (tmp_path / "log").read_text())
        assert checkpoints(tmp_path / "disk0")[-1].step == 10
    assert (tmp_path / "log").read_text().count("mmweights:") == 1


def test_at_a_prompt_ctrl_c_ends_the_loop_and_not_the_interpreter(tmp_path):
    typed = """
import signal, torch, mmweights
with mmweights.Checkpointer(torch.nn.Linear(2, 2), None, "run") as run:
    signal.raise_signal(signal.SIGINT)
    run.after_step(7)

print("still here, with step", mmweights.checkpoints("run")[-1].step)
"""
    done = python("-i", input=typed, cwd=tmp_path)
    assert "KeyboardInterrupt" in done.stderr
    assert "still here, with step 7" in done.stdout


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    with started(tmp_path, tmp_path / "mirror", pause=True) as (job, _):
        wait_until(lambda: job.send_signal(signal.SIGINT) or job.poll() is not None)
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    assert (job.returncode, checkpoints(tmp_path / "disk0")[-1].step) == (-signal.SIGINT, 10)
