"""Compare mmweights with other ways to checkpoint, and with the limits of this machine."""

from __future__ import annotations

import argparse
import json
import math
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

import machine
import report
import scenarios
from contenders import CONTENDERS
from scenarios import DEFAULTS, SCENARIOS

LEGEND = """\
Times are medians, and memory is the highest peak above the training state. A first save is
durable and goes into new files; a steady save is durable and also retires the oldest of two
checkpoints; a first reuse writes over the files of a first save. The pause is the part of a steady
save until training may go on, which with overlap is until the call returns. Time lost runs from the
call until the save is durable, less what the steps done meanwhile take with no save. Only mmweights
verifies checksums when it resumes."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/run bench",
        description=__doc__,
        epilog="scenarios:\n"
        + "\n".join(
            f"  {name:12}{s.title} (--size {s.mib:.0f} --rounds {s.rounds} --repeats {s.repeats})"
            for name, s in SCENARIOS.items()
        )
        + f"\n\ncontenders:\n  {' '.join(CONTENDERS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    defaults = "; ".join(f"{' '.join(names)} on {device}" for device, names in DEFAULTS.items())
    add("scenarios", nargs="*", metavar="SCENARIO", help=f"default: {defaults}")
    add("--size", type=float, dest="mib", help="about this many MiB of training state")
    add("--rounds", type=int, help="turns for each contender, each in a new process")
    add("--repeats", type=int, help="steady saves and resumes within a turn")
    add("--only", type=lambda names: tuple(names.split(",")), dest="contenders", help="as a,b,c")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dir", type=Path, default=Path("bench-scratch"), help="where to write; tidied afterwards")
    add("--json", type=Path, metavar="FILE", help="write every sample")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the figures")
    args = parser.parse_args()
    args.scenarios = args.scenarios or DEFAULTS[args.device]
    check_arguments(parser, args)
    return args


def check_arguments(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Refuse now whatever would otherwise fail after minutes of measuring."""
    for given, known in ((args.scenarios, SCENARIOS), (args.contenders or (), CONTENDERS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of: {', '.join(known)}")
    if any(n is not None and not 1 <= n < math.inf for n in (args.mib, args.rounds, args.repeats)):
        parser.error("--size, --rounds and --repeats must be at least 1")
    for file in (args.json, args.chart):
        if file and (file.is_dir() or not file.parent.is_dir()):
            parser.error(f"{file} must name a file in a directory that exists")
    if args.chart and (args.chart.suffix not in (".svg", ".png") or not find_spec("matplotlib")):
        parser.error("--chart needs matplotlib, and a name that ends in .svg or .png")
    if args.device == "cuda" and "fsdp" in args.scenarios:
        parser.error("the fsdp scenario runs on the CPU only")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"--device cuda: torch {torch.__version__} sees no GPU")
    if not Path("/proc/self/clear_refs").exists():
        parser.error("measuring peak memory needs Linux's /proc/self/clear_refs")


def main() -> int:
    args = parse()
    options = ("mib", "rounds", "repeats", "contenders")
    overrides = {key: value for key in options if (value := getattr(args, key))}
    chosen = {name: replace(SCENARIOS[name], **overrides) for name in args.scenarios}
    packages = {CONTENDERS[name].package for s in chosen.values() for name in s.contenders}
    setup = [machine.describe(args.dir.resolve())]
    if args.device == "cuda":
        setup.append(torch.cuda.get_device_name())
    setup += [f"{name} {version(name)}" for name in sorted(packages | {"torch"}) if find_spec(name)]
    print(f"{', '.join(setup)}\n\n{LEGEND}", flush=True)

    results = []
    with ExitStack() as stack:
        # Only what was made here is removed: --dir may hold other things.
        if not args.dir.exists():
            args.dir.mkdir(parents=True)
            stack.callback(args.dir.rmdir)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.dir))).resolve()
        for name, scenario in chosen.items():
            results.append(scenarios.run(name, scenario, args.device, scratch))
            print(f"\n{report.markdown(results[-1])}", flush=True)
    if args.json:
        document = {"setup": setup, "results": [asdict(result) for result in results]}
        args.json.write_text(json.dumps(document, indent=1) + "\n")
    if args.chart:
        report.chart(results, args.chart)
    return int(any(report.side(name) != "peer" for result in results for name in result.failures))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        sys.exit(f"error: {error}")
