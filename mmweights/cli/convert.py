"""mmweights convert. Torch is imported only when the command runs."""

from __future__ import annotations

import argparse
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmweights.errors import printable
from mmweights.format.records import MAX_STEP
from mmweights.store.windows import Progress

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SRC",
        type=_path,
        help="a run, a checkpoint, a file from torch.save, safetensors, an index or a model folder",
    )
    add(
        "target",
        metavar="DST",
        type=_path,
        help="a .safetensors, .pt, .pth, .bin or .ckpt file; any other name is a run directory",
    )
    add(
        "--model-key",
        metavar="KEY",
        action="append",
        default=[],
        help="where in SRC the weights are, as a dotted path; repeat for several models",
    )
    add(
        "--optimizer-key",
        metavar="KEY",
        action="append",
        default=[],
        help="where in SRC the optimizer is; repeat for several",
    )
    add(
        "--step",
        type=_step,
        help="from a run, the step to read, or 'best'; from anything else, the step to record",
    )
    add("--weights-only", action="store_true", help="leave out the optimizer and the loop's state")
    add(
        "--dtype",
        type=lambda name: _DTYPES.get(name, name),
        choices=list(_DTYPES.values()),
        help="cast the model's floating-point tensors",
    )
    add(
        "--shard-size",
        metavar="SIZE",
        type=_size,
        help="split safetensors into files of at most this size, such as 2GB, with an index",
    )
    add(
        "--force",
        action="store_true",
        help="replace DST; in a run, replace this step and drop the later ones",
    )


def _path(text: str) -> Path:
    if not text or "://" in text:
        raise argparse.ArgumentTypeError(f"expected a path on a mounted filesystem; found {text!r}")
    return Path(os.path.expanduser(text))


def _step(text: str) -> int | str:
    if text != "best" and not (text.isdecimal() and int(text) <= MAX_STEP):
        raise argparse.ArgumentTypeError(f"expected a step number or 'best'; found {text!r}")
    return text if text == "best" else int(text)


def _size(text: str) -> int:
    if match := re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]+)?) ?(?:([KMGT])(I)?)?B?", text.upper()):
        power = " KMGT".index(match[2] or " ")
        if size := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return size
    raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GiB; found {text!r}")


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    from mmweights.convert.job import Job, convert

    job = Job(
        source=args.source,
        target=args.target,
        model_keys=tuple(args.model_key),
        optimizer_keys=tuple(args.optimizer_key),
        step=args.step,
        weights_only=args.weights_only,
        dtype=args.dtype,
        shard_size=args.shard_size,
        force=args.force,
    )
    return asdict(convert(job, progress))


def show(result: dict[str, Any]) -> str:
    facts = [] if result["step"] is None else [f"step {result['step']}"]
    for key, noun in (("weights", "weight"), ("optimizers", "optimizer")):
        if count := result[key]:
            facts.append(f"{count:,} {noun}{'s' * (count != 1)}")
    facts.append(f"{result['bytes'] / 2**20:,.1f} MiB")
    lines = [f"Wrote {result['target']}: {', '.join(facts)}", *result["notes"]]
    return "\n".join(map(printable, lines))
