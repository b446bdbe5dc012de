"""mmweights prune: delete the old checkpoints of a run, or roll it back."""

import argparse
from typing import Any

from mmweights.cli import common
from mmweights.errors import printable
from mmweights.run import Run
from mmweights.store.windows import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=common.path, help="a run's directory or URL")
    add_either = parser.add_mutually_exclusive_group(required=True).add_argument
    add_either("--keep", type=common.at_least(1), metavar="N", help="newest to keep")
    add_either("--after", type=common.at_least(0), metavar="STEP", help="drop only the later steps")
    best = "best to keep too (default: as many as the run's saves kept)"
    add("--keep-best", type=common.at_least(0), metavar="N", help=best)
    add("--keep-every", type=common.at_least(1), metavar="N", help="keep multiples of N too")
    add("--mirror", type=common.path, help="the run's mirror, to be pruned in the same way")
    add("--dry-run", action="store_true", help="say what would go, and delete nothing")


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    target = Run(args.run, None if args.mirror == args.run else args.mirror)
    if args.after is None:
        pruned = target.prune(args.keep, args.keep_best, args.keep_every, args.dry_run)
    else:
        pruned = target.roll_back(args.after, args.dry_run)
    return {
        "dry_run": args.dry_run,
        "removed": [str(checkpoint.location) for checkpoint in pruned.removed],
        "kept": [str(checkpoint.location) for checkpoint in pruned.kept],
        "reasons": {str(location): reason for location, reason in pruned.reasons.items()},
    }


def show(result: dict[str, Any]) -> str:
    verb = "would remove" if result["dry_run"] else "removed"
    lines = [f"{verb} {path}" for path in result["removed"]]
    for path in result["kept"]:
        reason = result["reasons"].get(path)
        lines.append(f"kept {path}: {reason}" if reason else f"kept {path}")
    return "\n".join(map(printable, lines))
