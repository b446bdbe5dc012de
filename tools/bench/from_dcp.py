"""Convert and resume a folder that four ranks wrote with torch.distributed.checkpoint (DCP)."""

import argparse
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed.checkpoint
import xxhash
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import machine
import mmweights
import trials
from mmweights.convert import Conversion, convert
from scenarios import run_isolated
from trials import Job, Memory, Sample
from workloads import GPT2_MIB, MOMENTS, State, Workload, local

RANKS = 4
dcp: Any = torch.distributed.checkpoint
warnings.filterwarnings("ignore", "torch.distributed is disabled")


def tree_of(state: State) -> dict[str, Any]:
    """Return what `get_state_dict` would, with empty moments where the optimizer has none.

    That function makes them by a dummy step, which is slower.
    """
    assert state.opt
    parameters = dict(state.model.named_parameters())
    for parameter in parameters.values():
        if not state.opt.state[parameter]:
            moments = {key: torch.empty_like(parameter) for key in MOMENTS}
            state.opt.state[parameter] = {"step": torch.empty(()), **moments}
    optimizer = {
        "state": {name: state.opt.state[parameter] for name, parameter in parameters.items()},
        "param_groups": [{**state.opt.param_groups[0], "params": list(parameters)}],
    }
    return {"model": state.model.state_dict(), "optimizer": optimizer}


def write(folder: Path, job: Job) -> Iterator[Sample]:
    dcp.save(tree_of(State(job.work)), checkpoint_id=folder)
    yield from ()


def convert_with_mmweights(folder: Path, target: Path) -> None:
    convert(Conversion(folder, target))


def convert_with_torch(folder: Path, target: Path) -> None:
    """The file in between is not synced, and is read back by mapping it."""
    between = target.with_suffix(".pt")
    dcp_to_torch_save(folder, between)
    save_file(torch.load(between, mmap=True)["model"], target)
    machine.fsync(target, target.parent)


def resume_with_mmweights(folder: Path, state: State) -> None:
    mmweights.load_flat(state.model, state.opt, folder)


def resume_with_torch(folder: Path, state: State) -> None:
    dcp.load(tree_of(state), checkpoint_id=folder)


CONVERTERS = {"mmweights": convert_with_mmweights, "torch": convert_with_torch}
RESUMERS = {"mmweights": resume_with_mmweights, "torch": resume_with_torch}


def checksum(tensors: list[torch.Tensor]) -> int:
    """Return a number for some tensors' bytes, which a float holds exactly."""
    digest = xxhash.xxh32()
    for tensor in tensors:
        digest.update(local(tensor).numpy().data)
    return digest.intdigest()


def converting(root: Path, job: Job) -> Iterator[Sample]:
    CONVERTERS[job.name](root / "small", job.directory / "warm-up.safetensors")
    target = job.directory / "model.safetensors"
    machine.preload(root / "large")
    memory = Memory("cpu")
    start = trials.begin(job.work)
    CONVERTERS[job.name](root / "large", target)
    yield job.name, "convert (s)", trials.now() - start
    yield from memory.extra(job.name, "convert")
    yield job.name, "checksum", checksum([t for _, t in sorted(load_file(target).items())])


def resuming(root: Path, job: Job) -> Iterator[Sample]:
    RESUMERS[job.name](root / "small", State(replace(job.work, mib=1)))
    state = State(job.work)
    optimizer_bytes = trials.size(state.optimizer_tensors())
    state.forget()
    machine.preload(root / "large")
    memory = Memory("cpu")
    start = trials.begin(job.work)
    RESUMERS[job.name](root / "large", state)
    state.touch()
    yield job.name, "resume (s)", trials.now() - start
    yield from memory.extra(job.name, "resume", optimizer_bytes)
    yield job.name, "checksum", checksum(state.tensors())


def measure(
    trial: Callable[[Job], Iterator[Sample]], work: Workload, ranks: int, rounds: int, root: Path
) -> None:
    """Print the figures of both tools, once it is seen that they give the same bytes."""
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    checksums = set()
    for number in range(rounds):
        for name in list(CONVERTERS)[:: -1 if number % 2 else 1]:
            for row, figure, value in run_isolated(trial, Job(name, work, root, 1), ranks):
                if figure == "checksum":
                    checksums.add(value)
                else:
                    samples[figure, row].append(value)
    if len(checksums) != 1:
        raise trials.WrongLoadError("the two tools gave different results")
    for (figure, row), values in sorted(samples.items()):
        label = f"{figure}, {ranks} process{'es' * (ranks > 1)}, {row}"
        print(f"{label:48}{median(values):8.2f}  {min(values):.2f} to {max(values):.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/run bench from_dcp", description=__doc__)
    parser.add_argument("--size", type=float, default=GPT2_MIB, help="MiB of training state")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", type=Path, default=Path(), help="where to write")
    args = parser.parse_args()
    plain = Workload("gpt", args.size)
    sharded = Workload("sharded", args.size)
    print(machine.describe(args.dir.resolve()))
    print("The median and the range, with the folder in the page cache")
    with tempfile.TemporaryDirectory(prefix="bench-", dir=args.dir) as name:
        root = Path(name).resolve()
        for folder, work in (("small", replace(sharded, mib=1)), ("large", sharded)):
            run_isolated(partial(write, root / folder), Job("torch", work, root, 1), RANKS)
        measure(partial(converting, root), plain, 1, args.rounds, root)
        measure(partial(resuming, root), plain, 1, args.rounds, root)
        measure(partial(resuming, root), sharded, RANKS, args.rounds, root)
    return 0


if __name__ == "__main__":
    sys.exit(main())
