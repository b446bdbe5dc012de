"""Parse the command line, run one command, and turn its outcome into output and an exit code.

A command is a module with `add_arguments(parser)`, `run(args, progress)`, which returns JSON data,
and `show(result)`. None imports torch until it has to look at values.
"""

import argparse
import io
import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mmweights import __version__
from mmweights.cli import convert, diff, inspect, ls, prune, verify
from mmweights.errors import CheckpointError, CheckpointWarning, printable
from mmweights.store.windows import Progress

COMMANDS = {
    "inspect": (inspect, "show what a checkpoint holds"),
    "ls": (ls, "list the checkpoints of a run"),
    "verify": (verify, "check every byte of a checkpoint or a run"),
    "diff": (diff, "compare the tensors of two checkpoints"),
    "prune": (prune, "delete old checkpoints or their optimizers, or roll a run back"),
    "convert": (convert, "convert between mmweights and other formats"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mmweights", description="Work with checkpoints.")
    parser.add_argument("--version", action="version", version=f"mmweights {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


@contextmanager
def _progress_bar() -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    def update(done: int, total: int) -> None:
        bar.total = total
        bar.update(done - bar.n)

    with tqdm(unit="B", unit_scale=True, unit_divisor=1024, delay=0.5, leave=False) as bar:
        yield update


def _say(kind: str, message: object, *_: object) -> None:
    """Print an error or a warning. For a warning, the other arguments say where it was given."""
    lines = map(printable, str(message).split("\n"))
    print(f"mmweights: {kind}: " + "\n".join(lines), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    module, _ = COMMANDS[args.command]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), _progress_bar() as progress:
            warnings.simplefilter("always", CheckpointWarning)
            warnings.showwarning = lambda *shown: _say("warning", *shown)
            result = module.run(args, progress)
        text = json.dumps(result, allow_nan=False) if args.json else module.show(result)
        print(text, flush=True)
    except BrokenPipeError:
        # Or the flush at exit would complain of the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CheckpointError, OSError) as error:
        _say("error", error)
        return 1
    except KeyboardInterrupt:
        return 130
    return int(result.get("exit_code", 0))
