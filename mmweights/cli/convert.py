"""mmweights convert. Torch is imported only when the command runs."""

import argparse
import re
from dataclasses import fields
from typing import Any

from mmweights import arguments
from mmweights.cli import common
from mmweights.errors import printable
from mmweights.store.windows import Progress

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, path = parser.add_argument, common.checked(arguments.to_path)
    add(
        "source",
        metavar="SRC",
        type=common.checked(arguments.to_location),
        help="anything that mmweights can read",
    )
    add("target", metavar="DST", type=path, help="a .safetensors, .pt or .ckpt file, or a run")
    keys: dict[str, Any] = {"metavar": "KEY", "action": "append", "default": []}
    add("--model-key", dest="model_keys", **keys, help="where in SRC a model is, as a dotted path")
    add("--optimizer-key", dest="optimizer_keys", **keys, help="where in SRC an optimizer is")
    add("--step", type=common.step, help="of a run, the one to read; else the one to record")
    add("--weights-only", action="store_true", help="leave out the optimizer and the loop's state")
    add("--dtype", type=lambda n: _DTYPES.get(n, n), choices=[*_DTYPES.values()], help="cast to it")
    add("--shard-size", metavar="SIZE", type=_size, help="split safetensors into files, as of 2GB")
    add("--pretrained", action="store_true", help="DST is a folder for transformers or PEFT")
    add("--force", action="store_true", help="replace DST; in a run, drop the later steps too")


def _size(text: str) -> int:
    if match := re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]+)?) ?(?:([KMGT])(I)?)?B?", text.upper()):
        power = " KMGT".index(match[2] or " ")
        if size := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return size
    raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GiB; found {text!r}")


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    from mmweights.convert import Conversion, convert

    return convert(Conversion(**{f.name: vars(args)[f.name] for f in fields(Conversion)}), progress)


def show(result: dict[str, Any]) -> str:
    facts = [] if result["step"] is None else [f"step {result['step']}"]
    for key, noun in (("weights", "weight"), ("optimizers", "optimizer")):
        if count := result[key]:
            facts.append(f"{count:,} {noun}{'s' * (count != 1)}")
    facts.append(f"{result['bytes'] / 2**20:,.1f} MiB")
    lines = [f"Wrote {result['target']}: {', '.join(facts)}", *result["notes"]]
    return "\n".join(map(printable, lines))
