"""The scenarios, and the rounds of fresh processes that run one."""

from __future__ import annotations

import gc
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

import machine
import trials
from contenders import CONTENDERS
from trials import Job, Sample, Trial
from workloads import GPT2_MIB, MEDIUM_MIB, Workload

EVERY = tuple(name for name in CONTENDERS if name != "mmweights.save")
BLOCKING = tuple(name for name in EVERY if CONTENDERS[name].readers)
DEFAULTS = {"cpu": ["gpt2"], "cuda": ["lost", "medium", "small-6k"]}


@dataclass(frozen=True)
class Scenario:
    title: str
    kind: str
    mib: float
    contenders: tuple[str, ...]
    trial: Trial = trials.save_and_resume
    limit: Trial | None = None
    rounds: int = 1
    repeats: int = 1
    ranks: int = 1
    fractions: tuple[float, ...] = (1,)


SCENARIOS = {
    "gpt2": Scenario(
        "GPT-2 with AdamW", "gpt", GPT2_MIB, EVERY, limit=trials.hardware_limits, rounds=2
    ),
    "medium": Scenario(
        "GPT-2 medium with AdamW",
        "medium",
        MEDIUM_MIB,
        ("mmweights-background", "mmweights-overlap", *BLOCKING),
        limit=trials.hardware_limits,
        repeats=3,
    ),
    "lost": Scenario(
        "Training time lost to one save of GPT-2 medium",
        "medium",
        MEDIUM_MIB,
        EVERY,
        trials.time_lost,
        repeats=5,
    ),
    "transposed": Scenario("One transposed tensor", "transposed", 1024, BLOCKING),
    "lora": Scenario(
        "LoRA on a frozen GPT-2", "lora", GPT2_MIB / 3, BLOCKING, trials.new_bytes, repeats=3
    ),
    "small": Scenario(
        "Tensors of 1 KiB",
        "small",
        50_000 / 1024,
        ("mmweights", "mmweights.save", "torch.save"),
    ),
    "small-6k": Scenario(
        "Fewer tensors of 1 KiB",
        "small",
        6000 / 1024,
        ("mmweights", "mmweights.save", "torch.save"),
        repeats=3,
    ),
    "loop": Scenario(
        "Training with a save every 10 steps",
        "gpt",
        GPT2_MIB / 4,
        EVERY,
        trials.training_loop,
        trials.training_limit,
        repeats=2,
    ),
    "scale": Scenario(
        "Cost per byte as the state grows",
        "gpt",
        7 * 1024,
        ("mmweights",),
        trials.per_byte,
        fractions=(0.1, 0.2, 0.5, 1),
    ),
    "fsdp": Scenario(
        "FSDP2 on 2 ranks", "sharded", GPT2_MIB, ("mmweights", "dcp"), ranks=2, rounds=2
    ),
}


@dataclass
class Result:
    scenario: str
    title: str
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by row and figure
    failures: dict[str, str] = field(default_factory=dict)


def run_rank(trial: Trial, job: Job, rank: int, ranks: int) -> list[Sample]:
    gc.freeze()  # Or each collection walks all of torch's objects, and copies the forked pages.
    if ranks == 1:
        return list(trial(job))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, machine.cores() // ranks))
    torch.manual_seed(rank)
    store, patience = (job.directory / "ranks").as_uri(), timedelta(minutes=5)
    dist.init_process_group("gloo", store, patience, world_size=ranks, rank=rank)
    try:
        return list(trial(job))
    finally:
        dist.destroy_process_group()


def run_isolated(trial: Trial, job: Job, ranks: int) -> list[Sample]:
    """Run a trial in new processes and a new directory. The worst rank's figure counts."""
    # A fork server saves importing torch each time, but CUDA does not survive a fork.
    multiprocessing.set_forkserver_preload(
        ["torch", "torch._dynamo", "torch.distributed.checkpoint"]
    )
    context = multiprocessing.get_context("forkserver" if job.work.device == "cpu" else "spawn")
    with ExitStack() as stack:
        # The next trial must not pay for the deletion of this one's files.
        stack.callback(machine.fsync, job.directory)
        directory = stack.enter_context(tempfile.TemporaryDirectory(dir=job.directory))
        job = replace(job, directory=Path(directory))
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(ranks)]
        running = {
            pool.submit(run_rank, trial, job, i, ranks): pool for i, pool in enumerate(pools)
        }
        by_rank = []
        for future in as_completed(running):
            # Only the exit of a failed rank closes its sockets and releases the others.
            running[future].shutdown()
            by_rank.append(future.result())
        return [max(samples) for samples in zip(*by_rank)]


def run(name: str, scenario: Scenario, device: str, directory: Path) -> Result:
    result = Result(name, f"{scenario.title}, {scenario.mib:,.0f} MiB on {device}")
    entrants = {}
    for contender in scenario.contenders:
        package = CONTENDERS[contender].package
        if find_spec(package):
            entrants[contender] = scenario.trial
        else:
            result.failures[contender] = f"{package} is not installed"
    if scenario.limit:
        entrants["limit"] = scenario.limit

    for round_ in range(scenario.rounds):
        # Taking turns, in alternate directions, spreads a slow spell of the disk over everyone.
        order = list(entrants)
        if round_ % 2:
            order.reverse()
        for entrant in order:
            print(f"{name}: round {round_ + 1} of {scenario.rounds}: {entrant}", file=sys.stderr)
            for fraction in scenario.fractions:
                work = Workload(scenario.kind, scenario.mib * fraction, device)
                job = Job(entrant, work, directory, scenario.repeats)
                try:
                    samples = run_isolated(entrants[entrant], job, scenario.ranks)
                except Exception as error:  # Also a process that crashed or ran out of memory.
                    reason = " ".join(str(error).split())[:300]
                    result.failures[entrant] = f"{type(error).__name__}: {reason}"
                    del entrants[entrant]
                    break
                for row, figure, value in samples:
                    result.samples.setdefault(row, {}).setdefault(figure, []).append(value)
    return result
