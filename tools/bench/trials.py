"""What one process measures in one round. A trial yields (row, figure, value)."""

from __future__ import annotations

import errno
import mmap
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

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
            torch.cuda.empty_cache()  # Cached blocks would serve the next allocation unseen.
            torch.cuda.reset_peak_memory_stats()
            self.gpu, self.reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    def extra(self, row: str, action: str, state_added: int = 0) -> list[Sample]:
        above = {"memory": machine.peak() - self.host}
        if self.cuda:
            above["GPU memory"] = torch.cuda.max_memory_allocated() - self.gpu - state_added
            reserved = torch.cuda.max_memory_reserved() - self.reserved
            above["reserved GPU memory"] = reserved - state_added
        else:
            above["memory"] -= state_added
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
        elif step >= 4:
            yield job.name, "first reuse (s)", durable - start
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
            if figure.endswith("(s)"):
                value /= gib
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
    device = state.work.device
    batches, rows, length = (4, 8, 1024) if device == "cuda" else (1, 1, 32)
    for _ in range(steps):
        for _ in range(batches):
            tokens = torch.randint(512, (rows, length + 1), device=device)
            with torch.autocast(device, torch.bfloat16, enabled=state.work.kind == "medium"):
                logits = state.model(tokens[:, :-1]).flatten(0, 1)
                loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
            loss.backward()
        state.opt.step()
        state.opt.zero_grad()
        loss.item()  # As a loop that logs it does. This waits for the step, but for no side stream.


def timed(call: Callable[[], object]) -> float:
    start = now()
    call()
    return now() - start


def train_through_save(contender: Contender, state: State, step: int) -> tuple[float, float, int]:
    """Save, and train until that is durable. Returns the pause, the whole time and the steps."""
    with ThreadPoolExecutor(1) as pool:
        start = now()
        wait = contender.save(state, step)
        pause = time.perf_counter() - start
        durable, steps = pool.submit(wait), 0
        while not steps or not durable.done():
            train(state, 1)
            steps += 1
        durable.result()
        return pause, now() - start, steps


def time_lost(job: Job) -> Iterator[Sample]:
    contender, state = prepare(job)
    last = contender.steady_from + job.repeats
    for step in range(1, contender.steady_from):
        train_through_save(contender, state, step)
    for step in range(contender.steady_from, last):
        begin(job.work)
        # Measured anew for each save, as the pace drifts by more than a good save costs.
        usual = median(timed(lambda: train(state, 1)) for _ in range(5))
        pause, seconds, steps = train_through_save(contender, state, step)
        yield job.name, "time lost (s)", seconds - steps * usual
        yield job.name, "pause (s)", pause
        yield job.name, "durable, to the next whole step (s)", seconds
        yield job.name, "step with no save (s)", usual
    # The proof has a save of its own: a fingerprint idles the device and would upset a timed one.
    expected = state.fingerprint()
    train_through_save(contender, state, last)
    state.forget()
    contender.resume(state, last)
    check(state, expected)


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


def link_limits(source: torch.Tensor) -> Iterator[Sample]:
    """Copy bytes between pinned memory and the GPU, in one piece."""
    pinned = source.pin_memory()
    on_device = source.cuda()
    for _ in range(3):
        yield "limit: link to the host", "pause (s)", timed(lambda: pinned.copy_(on_device))
        yield "limit: link to the GPU", "warm resume (s)", timed(lambda: on_device.copy_(pinned))


def hardware_limits(job: Job) -> Iterator[Sample]:
    """Move the same number of bytes with no format at all, in 8 MiB windows on all cores."""
    total = size(State(job.work).tensors())
    total += -total % mmap.PAGESIZE  # A direct read takes whole pages, into aligned memory.
    source = torch.randint(256, (MIB,), dtype=torch.uint8).repeat(total // MIB + 1)[:total]
    target = torch.zeros(total + mmap.PAGESIZE, dtype=torch.uint8)
    here, there = source.numpy(), target[-target.data_ptr() % mmap.PAGESIZE :][:total].numpy()
    windows = [slice(offset, offset + 8 * MIB) for offset in range(0, total, 8 * MIB)]

    def copy_window(window: slice) -> None:
        there[window] = here[window]

    for _ in range(3):
        seconds = timed(lambda: machine.on_all_cores(copy_window, windows))
        yield "limit: memcpy", "pause (s)", seconds
        yield "limit: memcpy", "warm resume (s)", seconds
    if job.work.device == "cuda":
        yield from link_limits(source)

    with (job.directory / "raw").open("w+b") as file:
        fd = file.fileno()
        for figure in ["first save (s)"] + ["steady save (s)"] * job.repeats:
            source.add_(1)
            start = begin(job.work)
            machine.on_all_cores(lambda w: os.pwrite(fd, here[w].data, w.start), windows)
            os.fsync(fd)
            yield "limit: raw disk", figure, now() - start

    def read_cold(flags: int) -> float:
        machine.evict(job.directory)
        with open(os.open(job.directory / "raw", os.O_RDONLY | flags), "rb", buffering=0) as file:
            fd, start = file.fileno(), begin(job.work)
            machine.on_all_cores(lambda w: os.preadv(fd, [there[w].data], w.start), windows)
            return now() - start

    for _ in range(job.repeats):
        yield "limit: raw disk", "cold resume (s)", read_cold(0)
        try:
            yield "limit: direct read", "cold resume (s)", read_cold(os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:  # From a filesystem that has no direct I/O.
                raise
