"""Kill real processes at random moments while they save, and check the run after each kill.

    python -m tools.soak --kills 1000

Writers are forked from this process, so that a kill does not cost an import of torch.
"""

from __future__ import annotations

import argparse
import itertools
import os
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any, NoReturn

import torch
from torch import nn

from mmweights import CheckpointWarning, load, load_flat, save, save_flat

# How each writer saves. All of them hard-link a frozen tensor, and reuse retired files.
STYLES: dict[str, dict[str, Any]] = {
    "keep=2": {"keep": 2},
    "keep=1": {"keep": 1},
    "background": {"keep": 1, "blocking": False},
    "overlap": {"keep": 1, "blocking": False, "overlap": True},
    "plain": {"keep": 1, "io": "plain"},
    "same step": {"keep": 1},
    "roll back": {"keep": 3, "overwrite": True},
    "save()": {},
}


class Trainee:
    """Every trained number is the count of saves so far, so that a mix of two saves shows."""

    def __init__(self, size: int) -> None:
        self.weight = nn.Parameter(torch.zeros(size))
        self.frozen = nn.Parameter(torch.arange(2048.0), requires_grad=False)
        self.model = nn.ParameterList([self.weight, self.frozen])
        self.opt = torch.optim.SGD([self.weight], lr=0.1, momentum=0.9)
        self.moment = self.opt.state[self.weight]["momentum_buffer"] = torch.zeros(size)

    def save(self, run: Path, style: str, count: int) -> None:
        self.weight.data.fill_(count)
        self.moment.fill_(count)
        if style == "save()":
            save([self.weight.data, self.moment], run / "tree")
            return
        step = {"same step": 1, "roll back": count % 3}.get(style, count)
        saved = save_flat(self.model, self.opt, run, step=step, **STYLES[style])
        self.opt.step()  # With no gradients, all that it does is wait for an overlapped copy.
        self.weight.data.fill_(-1)
        saved.wait()

    def load(self, path: Path) -> int:
        if path.name == "tree":
            weight, moment = load(path)
        else:
            self.frozen.data.zero_()
            load_flat(self.model, self.opt, path, rng=False)
            assert torch.equal(self.frozen, torch.arange(2048.0))
            weight, moment = self.weight.data, self.opt.state[self.weight]["momentum_buffer"]
            self.moment = moment
        count = int(weight[0])
        assert (weight == count).all() and (moment == count).all(), f"{path} mixes two saves"
        return count


def write_until_killed(trainee: Trainee, run: Path, style: str, first: int, pipe: int) -> NoReturn:
    """Send a byte when ready, and one for each save that has returned."""
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.write(pipe, b".")
        for count in itertools.count(first):
            trainee.save(run, style, count)
            os.write(pipe, b".")
    except KeyboardInterrupt:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def kill_once(trainee: Trainee, run: Path, style: str, done: int, chance: Random, how: int) -> int:
    """Start a writer and kill it. Return the number of the last save that it saw return."""
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        write_until_killed(trainee, run, style, done + 1, writing)
    os.close(writing)
    with open(reading, "rb") as pipe:
        pipe.read(1)
        # Half of the kills land in the first save, which clears up after the kill before.
        saves = chance.choice([0, 0, 1, 2])
        began = time.monotonic()
        done += len(pipe.read(saves))
        pace = (time.monotonic() - began) / saves if saves else 0.03
        time.sleep(chance.uniform(0, pace))
        code = kill_and_wait(pid, how)
        assert code in (0, -signal.SIGKILL), f"the writer failed by itself, with status {code}"
        return done + len(pipe.read())


def kill_and_wait(pid: int, how: int) -> int:
    """Send a child a signal until it ends, and return its exit code."""
    for waited in range(30_000):
        # Python drops a KeyboardInterrupt that lands in a finalizer, so press it again.
        if waited % 500 == 0:
            os.kill(pid, how)
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        time.sleep(0.002)
    raise AssertionError("the writer hangs")


def soak(root: Path, kills: int, seed: int = 0, size: int = 20_000) -> Counter[str]:
    """Raise AssertionError or CheckpointError if a kill costs anything. Return what was seen."""
    chance = Random(seed)
    trainee = Trainee(size)
    seen = Counter[str]()
    runs = {style: root / f"run-{n}" for n, style in enumerate(STYLES)}
    done = dict.fromkeys(STYLES, 3)
    for style, count in itertools.product(STYLES, (1, 2, 3)):
        trainee.save(runs[style], style, count)
    for style in itertools.islice(itertools.cycle(STYLES), kills):
        run = runs[style]
        how = chance.choice([signal.SIGKILL] * 3 + [signal.SIGINT])
        returned = kill_once(trainee, run, style, done[style], chance, how)
        counts = [trainee.load(path) for path in run.iterdir() if not path.name.startswith(".")]
        assert max(counts) in (returned, returned + 1), f"{style}: {returned} became {counts}"
        seen.update({how.name: 1, "saves": max(counts) - done[style]})
        seen["kills that left work half done"] += any(run.glob(".*new-*")) or any(run.glob(".old*"))
        done[style] = max(counts)
    for style, run in runs.items():
        trainee.save(run, style, done[style] + 1)
        lasting = (".spare", ".rollback-")
        hidden = [path.name for path in run.glob(".*") if not path.name.startswith(lasting)]
        assert not hidden, f"{style}: {hidden} was left behind"
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description="Kill processes while they save.")
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", help="a directory on the filesystem to try")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("error", CheckpointWarning)
    with tempfile.TemporaryDirectory(dir=args.directory) as root:
        seen = soak(Path(root), args.kills, args.seed)
    print("nothing lost:", ", ".join(f"{count} {what}" for what, count in sorted(seen.items())))


if __name__ == "__main__":
    main()
