"""How long Hugging Face's Trainer pauses at each save, with attach and without."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

import machine
from mmweights.run import Run
from mmweights.transformers import attach

SAVES = 6


def turn(ours: bool, limit: int | None, layers: int, directory: Path) -> list[float]:
    """The time from the end of a step until its save has returned."""
    api: Any = transformers
    api.logging.set_verbosity_error()
    model = api.GPT2LMHeadModel(api.GPT2Config(n_layer=layers))
    pauses = []

    class Stopwatch(api.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            # As in a real run, the disk has finished with one save before the next begins.
            Run(Path(folder)).wait()
            os.sync()
            machine.prime(6 * sum(p.nbytes for p in model.parameters()))
            self.start = time.perf_counter()

        def on_save(self, *_: Any, **__: Any) -> None:
            pauses.append(time.perf_counter() - self.start)

    with tempfile.TemporaryDirectory(prefix="bench-", dir=directory) as folder:
        settings = {"max_steps": SAVES, "save_steps": 1, "save_total_limit": limit}
        args = api.TrainingArguments(
            folder, per_device_train_batch_size=1, disable_tqdm=True, **settings
        )
        data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * SAVES
        trainer = api.Trainer(model, args, train_dataset=data, callbacks=[Stopwatch()])
        trainer.remove_callback(api.PrinterCallback)
        if ours:
            attach(trainer)
        trainer.train()
    return pauses


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/run bench trainer", description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="of GPT-2")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--dir", type=Path, default=Path(), help="where to write")
    args = parser.parse_args()
    samples: dict[tuple[int | None, bool], list[float]] = defaultdict(list)
    for number in range(args.rounds):
        for limit in (None, 2):
            for ours in (True, False)[:: -1 if number % 2 else 1]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    samples[limit, ours] += process.submit(
                        turn, ours, limit, args.layers, args.dir
                    ).result()
    print("The pause in seconds: the median, and the range")
    for (limit, ours), values in samples.items():
        name = f"save_total_limit={limit}, {'attach' if ours else 'stock'}"
        print(f"{name:32}{median(values):6.2f}  {min(values):.2f} to {max(values):.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
