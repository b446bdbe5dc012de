"""Kill a trainer or an S3 server during uploads and prunes, and load the mirror after each kill.

    python tools/soak_mirror.py --kills 200

A bucket's client does not survive a fork, so this process makes none: its children do.
"""

import argparse
import itertools
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from random import Random
from typing import Any

import s3_server
import torch
from soak import Trainee

from mmweights import CheckpointWarning, checkpoints, load_flat, save_flat
from mmweights.cli.main import main as command

STYLES = ("keep=1", "keep=2", "same step", "prune")
FORK = multiprocessing.get_context("fork")


def write(trainee: Trainee, run: Path, url: str, style: str, mirrored: Any, ready: Any) -> None:
    """Save until killed. `mirrored` has the count of the last save whose wait() returned."""
    if style == "same step":  # Only a model that has loaded a step may replace it.
        load_flat(trainee.model, trainee.opt, run, mirror=url, missing_ok=True, rng=False)
        trainee.moment = trainee.opt.state[trainee.weight]["momentum_buffer"]
    for count in itertools.count(mirrored.value + 1):
        for tensor in (trainee.weight.data, trainee.moment):
            tensor.fill_(count)
        keep = {"keep=1": 1, "prune": None}.get(style, 2)
        step = 1 if style == "same step" else None
        saved = save_flat(trainee.model, trainee.opt, run, step=step, keep=keep, mirror=url)
        ready.set()
        saved.wait()
        mirrored.value = count
        if style == "prune" and count % 2:
            with redirect_stdout(None):
                command(["prune", str(run), "--keep=1", "--mirror", url])


def check(trainee: Trainee, run: Path, url: str, mirrored: Any) -> None:
    warnings.simplefilter("error", CheckpointWarning)
    if not mirrored.value and not checkpoints(url):
        return
    load_flat(trainee.model, trainee.opt, run, mirror=url, rng=False)
    count, moment = int(trainee.weight[0]), trainee.opt.state[trainee.weight]["momentum_buffer"]
    assert (trainee.weight == count).all() and (moment == count).all(), "two saves are mixed"
    assert count >= mirrored.value, f"save {mirrored.value} was lost"
    with redirect_stdout(None):
        assert command(["verify", url]) == 0, "a checkpoint is damaged"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not s3_server.program():
        parser.error(s3_server.MISSING)
    torch.set_num_threads(1)
    chance = Random(args.seed)
    killed = Counter[str]()
    small = Trainee(50_000)
    large = Trainee(2_500_000)  # Its files are uploaded in parts.
    mirrored = {style: FORK.Value("q", 0, lock=False) for style in STYLES}
    with tempfile.TemporaryDirectory() as folder, s3_server.Server(Path(folder)) as server:
        os.environ.update(server.environment)
        for number in range(args.kills):
            style = chance.choice(STYLES)
            url = f"s3://{s3_server.BUCKET}/{STYLES.index(style)}"
            trainee = large if style == "keep=1" else small
            run = Path(folder, "run")
            ready = FORK.Event()
            writer = FORK.Process(
                target=write, args=(trainee, run, url, style, mirrored[style], ready)
            )
            writer.start()
            assert ready.wait(120), "the trainer did not save"
            time.sleep(chance.uniform(0, 1))
            assert writer.is_alive(), "the trainer failed"
            is_server = number % 5 == 4
            if is_server:
                server.kill()
            writer.kill()
            writer.join()
            if is_server:
                server.start()
            killed["server" if is_server else "trainer"] += 1
            shutil.rmtree(run)
            checker = FORK.Process(target=check, args=(trainee, run, url, mirrored[style]))
            checker.start()
            checker.join()
            if checker.exitcode:
                sys.exit(f"kill {number} ({style}, server too: {is_server}) lost something")
    saves = sum(count.value for count in mirrored.values())
    print(f"{dict(killed)} kills among {saves} mirrored saves: nothing was lost, mixed or damaged")
    return 0


if __name__ == "__main__":
    sys.exit(main())
