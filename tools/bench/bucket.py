"""Upload to an S3 server on the loopback interface, and resume from it. Also time after_step."""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import obstore.store
import s3_server
import torch

import machine
from contenders import flatten
from machine import MIB
from mmweights import Checkpointer, load_flat, save_flat
from trials import Memory, begin, check, size
from workloads import GPT2_MIB, MOMENTS, State, Workload

Figures = Iterator[tuple[str, float]]
PART, THREADS = 8 << 20, 8


def measured(action: str, state: State, call: Callable[[], object], new: int = 0) -> Figures:
    begin(state.work)
    memory, start = Memory("cpu"), time.perf_counter()
    call()
    yield f"{action} (s)", time.perf_counter() - start
    yield from ((name, value) for _, name, value in memory.extra("", action, new))


def resumed(state: State, load: Callable[[], object]) -> Figures:
    expected, new = state.fingerprint(), size(state.optimizer_tensors())

    def call() -> None:
        load()
        state.touch()

    state.forget()
    yield from measured("resume", state, call, new)
    check(state, expected)


def ours(state: State, url: str, run: Path) -> Figures:
    begin(state.work)
    memory, began = Memory("cpu"), time.perf_counter()
    saved = save_flat(state.model, state.opt, run, mirror=url)
    local = time.perf_counter()
    saved.wait()
    yield "upload (s)", time.perf_counter() - local
    yield "save and upload (s)", time.perf_counter() - began
    yield from ((name, value) for _, name, value in memory.extra("", "upload"))
    shutil.rmtree(run)
    yield from resumed(state, lambda: load_flat(state.model, state.opt, run, mirror=url))


def dcp(state: State, url: str, run: Path) -> Figures:
    import torch.distributed.checkpoint
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

    api: Any = torch.distributed.checkpoint
    warnings.simplefilter("ignore")
    torch.serialization.set_crc32_options(False)
    writer = FsspecWriter(url, thread_count=THREADS, sync_files=False)

    def load(ahead: int) -> None:
        if state.opt:
            for parameter in state.trainable:
                moments = {key: torch.empty_like(parameter) for key in MOMENTS}
                state.opt.state[parameter] = {"step": torch.empty(()), **moments}
        api.load(flatten(state), storage_reader=FsspecReader(url, default_block_size=ahead))

    yield from measured("upload", state, lambda: api.save(flatten(state), storage_writer=writer))
    tries = [list(resumed(state, partial(load, mib * MIB))) for mib in (1, 8)]
    yield from min(tries)  # With the read-ahead that suits it best.


def raw(state: State, url: str, run: Path) -> Figures:
    """The same bytes as one file, and back into new memory."""
    store, file = obstore.store.from_url(url, client_options={"allow_http": True}), run / "raw"
    run.mkdir()
    with open(file, "wb") as out:
        out.writelines(tensor.numpy().data for tensor in state.tensors())
    machine.fsync(file)
    yield from measured("upload", state, lambda: store.put("raw", file, chunk_size=PART))
    target = np.empty(file.stat().st_size, np.uint8)

    def get(start: int) -> None:
        data = store.get_range("raw", start=start, end=min(start + PART, len(target)))
        target[start : start + PART] = np.frombuffer(memoryview(data), np.uint8)

    with ThreadPoolExecutor(THREADS) as pool:
        parts = range(0, len(target), PART)
        yield from measured("resume", state, lambda: list(pool.map(get, parts)), len(target))


CONTENDERS = {"mmweights": ours, "dcp through s3fs": dcp, "raw transfer": raw}


def turn(name: str, mib: float, folder: Path) -> list[tuple[str, float]]:
    for work in (Workload("small", 0.01), Workload("gpt", mib)):  # The first is a warm-up.
        url = f"s3://{s3_server.BUCKET}/{os.getpid()}-{work.mib}"
        figures = list(CONTENDERS[name](State(work), url, folder / "run"))
        shutil.rmtree(folder / "run", ignore_errors=True)
    return figures


def after_step(folder: Path, steps: int = 100_000) -> float:
    with Checkpointer(torch.nn.Linear(1, 1), None, folder / "loop") as run:
        start = time.perf_counter()
        for step in range(1, steps + 1):
            run.after_step(step)
        return (time.perf_counter() - start) / steps


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/run bench bucket", description=__doc__)
    parser.add_argument("--size", type=float, default=GPT2_MIB, help="MiB of training state")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path, default=Path(), help="where to write")
    args = parser.parse_args()
    if not s3_server.program():
        parser.error(s3_server.MISSING)
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    for number in range(args.rounds):
        with (
            tempfile.TemporaryDirectory(prefix="bench-", dir=args.dir) as folder,
            s3_server.Server(Path(folder).resolve()) as server,
        ):
            os.environ.update(server.environment)
            order = list(CONTENDERS)
            if number % 2:
                order.reverse()
            for name in order:
                os.sync()
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    figures = process.submit(turn, name, args.size, Path(folder)).result()
                for figure, value in figures:
                    samples[name, figure].append(value)
            samples["mmweights", "after_step (microseconds)"].append(after_step(Path(folder)) * 1e6)
    print(f"{args.size:,.0f} MiB; the median, and the range of {args.rounds} rounds")
    for (name, figure), values in samples.items():
        print(f"{name:18}{figure:28}{median(values):8.2f}  {min(values):.2f} to {max(values):.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
