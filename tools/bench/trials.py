"""What one process measures in one round. A trial yields (row, figure, value)."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

import machine
from contenders import CONTENDERS, Contender
from machine import MIB
from workloads import State, Workload

Sample = tuple[str, str, float]


@dataclass(frozen=True)
class Job:
    name: str
    work: Workload
    directory: Path
    repeats: int


Trial = Callable[[Job], Iterator[Sample]]


class WrongLoadError(Exception):
    """A load returned something other than what was saved."""


def now() -> float:
    """The time, once the device and every rank have caught up."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if dist.is_initialized():
        dist.barrier()
    return time.perf_counter()


def begin(work: Workload) -> float:
    # Room for the files in the page cache, and for a copy of the state.
    machine.prime(int(2 * work.mib * MIB))
    return now()


def size(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class Memory:
    """Peak memory above the present level, on the host and on the GPU if one is in use."""

    def __init__(self, device: str) -> None:
        self.cuda = device == "cuda"
        self.host = machine.resident()
        if self.cuda:
            torch.cuda.reset_peak_memory_stats()
            self.gpu = torch.cuda.memory_allocated()

    def extra(self, row: str, action: str, state_added: int = 0) -> list[Sample]:
        above = {"memory": machine.peak() - self.host}
        if self.cuda:
            above["GPU memory"] = torch.cuda.max_memory_allocated() - self.gpu
        above["GPU memory" if self.cuda else "memory"] -= state_added
        return [(row, f"{action} {kind} (MiB)", max(0, n) / MIB) for kind, n in above.items()]


def check(state: State, expected: str) -> None:
    if state.fingerprint() != expected:
        raise WrongLoadError("the loaded state differs from the saved one")


def prepare(job: Job, keep: int | None = 2) -> tuple[Contender, State]:
    """Pay for imports and other first-call costs on a tiny state, then build the real one."""
    contender = CONTENDERS[job.name](job.directory / "warm-up")
    state = State(replace(job.work, mib=min(job.work.mib, 1)))
    contender.save(state, 1)()
    now()
    for reader in contender.readers:
        state.forget()
        contender.resume(state, 1, reader)
    return CONTENDERS[job.name](job.directory / "run", keep), State(job.work)


def save_and_resume(job: Job) -> Iterator[Sample]:
    contender, state = prepare(job)
    last = contender.steady_from + job.repeats - 1
    # One level for all the saves, so that a buffer kept from an earlier one still counts.
    memory = Memory(job.work.device)
    for step in range(1, last + 1):
        state.change()
        start = begin(job.work)
        wait = contender.save(state, step)
        # Not now(): its barrier could cross a background save's own collectives.
        returned = time.perf_counter()
        wait()
        durable = now()
        if step <= 2:
            yield job.name, "first save (s)", durable - start
        elif step >= contender.steady_from:
            yield job.name, "steady save (s)", durable - start
            yield job.name, "pause (s)", returned - start
        yield from memory.extra(job.name, "save")

    expected, optimizer_bytes = state.fingerprint(), size(state.optimizer_tensors())
    if not contender.readers:
        state.forget()
        contender.resume(state, last)
        check(state, expected)
    for reader in contender.readers * job.repeats:
        row = f"{job.name}, {reader}" if reader else job.name
        for cache, arrange in (("warm", machine.preload), ("cold", machine.evict)):
            state.forget()
            # First, because it collects garbage, and pages that are still mapped stay cached.
            memory = Memory(job.work.device)
            now()
            arrange(contender.path(last))
            start = begin(job.work)
            contender.resume(state, last, reader)
            state.touch()
            yield row, f"{cache} resume (s)", now() - start
            yield from memory.extra(row, "resume", optimizer_bytes)
            check(state, expected)


def per_byte(job: Job) -> Iterator[Sample]:
    gib = job.work.mib / 1024
    for _, figure, value in save_and_resume(job):
        if figure != "pause (s)":
            value /= gib if figure.endswith("(s)") else 1
            yield f"{job.name}, {gib:.2g} GiB", figure.replace("(s)", "(s/GiB)"), value


def new_bytes(job: Job) -> Iterator[Sample]:
    # Nothing is deleted, so an inode that was seen before is a file shared by hard link.
    contender, state = prepare(job, keep=None)
    trained, last = size(state.trained_tensors()), job.repeats + 1
    seen: dict[int, int] = {}
    for step in range(1, last + 1):
        state.change()
        start = begin(job.work)
        contender.save(state, step)()
        seconds, before = now() - start, sum(seen.values())
        seen.update((s.st_ino, s.st_size) for s in map(os.stat, machine.files(contender.run)))
        added = sum(seen.values()) - before
        if step == 1:
            yield job.name, "first checkpoint (MiB)", added / MIB
        else:
            yield job.name, "further checkpoint (MiB)", added / MIB
            yield job.name, "further checkpoint / trainable state", added / trained
            yield job.name, "further save (s)", seconds
    expected = state.fingerprint()
    state.forget()
    contender.resume(state, last)
    check(state, expected)


def train(state: State, steps: int) -> None:
    assert state.opt
    for _ in range(steps):
        tokens = torch.randint(512, (1, 33), device=state.work.device)
        logits = state.model(tokens[:, :-1])
        torch.nn.functional.cross_entropy(logits[0], tokens[0, 1:]).backward()
        state.opt.step()
        state.opt.zero_grad()


def training_loop(job: Job) -> Iterator[Sample]:
    contender, state = prepare(job)
    for step in range(1, contender.steady_from):
        train(state, 1)
        contender.save(state, step)()
    for step in range(contender.steady_from, contender.steady_from + job.repeats):
        expected = state.fingerprint()
        start = begin(job.work)
        wait = contender.save(state, step)
        train(state, 10)
        wait()
        yield job.name, "training (steps/s)", 10 / (now() - start)
    state.forget()
    contender.resume(state, step)
    check(state, expected)


def training_limit(job: Job) -> Iterator[Sample]:
    state = State(job.work)
    train(state, 2)
    for _ in range(job.repeats):
        start = begin(job.work)
        train(state, 10)
        yield "limit: no saving", "training (steps/s)", 10 / (now() - start)


def hardware_limits(job: Job) -> Iterator[Sample]:
    """Move the same number of bytes with no format at all, in 8 MiB windows on all cores."""
    total, cuda = size(State(job.work).tensors()), job.work.device == "cuda"
    source = torch.randint(256, (MIB,), dtype=torch.uint8).repeat(total // MIB + 1)[:total]
    target = torch.zeros(total, dtype=torch.uint8, pin_memory=cuda)
    here, there, on_device = source.numpy(), target.numpy(), source.to(job.work.device)
    windows = [slice(offset, offset + 8 * MIB) for offset in range(0, total, 8 * MIB)]

    for _ in range(3):
        start = now()
        if cuda:
            target.copy_(on_device)
        else:
            machine.on_all_cores(lambda w: there.__setitem__(w, here[w]), windows)
        seconds = now() - start
        yield from (("limit: memcpy", f, seconds) for f in ("pause (s)", "warm resume (s)"))

    with (job.directory / "raw").open("w+b") as file:
        fd = file.fileno()
        for figure in ["first save (s)"] + ["steady save (s)"] * job.repeats:
            source.add_(1)
            start = begin(job.work)
            machine.on_all_cores(lambda w: os.pwrite(fd, here[w].data, w.start), windows)
            os.fsync(fd)
            yield "limit: raw disk", figure, now() - start
        for _ in range(job.repeats):
            machine.evict(job.directory)
            start = begin(job.work)
            machine.on_all_cores(lambda w: os.preadv(fd, [there[w].data], w.start), windows)
            yield "limit: raw disk", "cold resume (s)", now() - start
