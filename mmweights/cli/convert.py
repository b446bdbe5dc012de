"""mmweights convert. Torch is imported only when the command runs."""

import argparse
import re
from dataclasses import asdict, fields
from typing import Any

from mmweights import arguments
from mmweights.cli import common
from mmweights.errors import printable, size
from mmweights.store.windows import Progress

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_SIZE = re.compile(r"(?P<number>[0-9]{1,19}(\.[0-9]+)?) ?((?P<prefix>[KMGT])(?P<binary>I)?)?B?")
_POWERS = {None: 0, "K": 1, "M": 2, "G": 3, "T": 4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add an argument for each field of `Conversion`."""
    add = parser.add_argument
    location = common.checked(arguments.to_location)
    path = common.checked(arguments.to_path)
    keys: dict[str, Any] = {"metavar": "KEY", "action": "append", "default": []}
    add("source", metavar="SRC", type=location, help="anything that mmweights can read")
    add("target", metavar="DST", type=path, help="a .safetensors, .pt or .ckpt file, or a run")
    add("--model-key", dest="model_keys", **keys, help="where in SRC a model is, as a dotted path")
    add("--optimizer-key", dest="optimizer_keys", **keys, help="where in SRC an optimizer is")
    add("--step", type=common.step, help="of a run, the one to read; else the one to record")
    add("--weights-only", action="store_true", help="leave out the optimizer and the loop's state")
    add("--dtype", type=_full_dtype_name, choices=list(_DTYPES.values()), help="cast to it")
    add("--shard-size", metavar="SIZE", type=_size, help="split safetensors into files, as of 2GB")
    add("--pretrained", action="store_true", help="DST is a folder for transformers or PEFT")
    add("--force", action="store_true", help="replace DST; in a run, drop the later steps too")


def _full_dtype_name(text: str) -> str:
    return _DTYPES.get(text, text)


def _size(text: str) -> int:
    """Return the number of bytes that a text such as 500MB or 2GiB stands for."""
    if match := _SIZE.fullmatch(text.upper()):
        base = 1024 if match["binary"] else 1000
        count = int(float(match["number"]) * base ** _POWERS[match["prefix"]])
        if count > 0:
            return count
    raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GiB; found {text!r}")


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    """Convert, and return what was written as JSON data."""
    from mmweights.convert import Conversion, convert

    given = {field.name: getattr(args, field.name) for field in fields(Conversion)}
    return asdict(convert(Conversion(**given), progress))


def show(result: dict[str, Any]) -> str:
    """Return a line that says what was written, and one for each note."""
    facts = []
    if result["step"] is not None:
        facts.append(f"step {result['step']}")
    for singular, plural in (("weight", "weights"), ("optimizer", "optimizers")):
        if count := result[plural]:
            facts.append(f"{count:,} {singular if count == 1 else plural}")
    facts.append(size(result["bytes"]))
    lines = [f"Wrote {result['target']}: {', '.join(facts)}", *result["notes"]]
    return "\n".join(map(printable, lines))
