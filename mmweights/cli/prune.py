"""mmweights prune"""

import argparse
from typing import Any

from mmweights.cli import common
from mmweights.errors import CheckpointError, printable
from mmweights.store import commit, listing
from mmweights.store.windows import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=common.path, help="a run directory")
    add("--keep", type=common.at_least(1), required=True, metavar="N", help="newest to keep")
    add("--keep-best", type=common.at_least(0), default=1, metavar="N", help="best to keep too")
    add("--dry-run", action="store_true", help="say what would go, and delete nothing")


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    if any(args.run in (c.path, c.manifest) for c in common.checkpoints(args.run)):
        raise CheckpointError(f"{args.run} is one checkpoint; pass the run directory")
    removed = [c.path for c in commit.prune(args.run, args.keep, args.keep_best, args.dry_run)]
    return {
        "dry_run": args.dry_run,
        "removed": list(map(str, removed)),
        "kept": [str(c.path) for c in reversed(listing.scan(args.run)) if c.path not in removed],
    }


def show(result: dict[str, Any]) -> str:
    verb = "would remove" if result["dry_run"] else "removed"
    lines = [f"{verb} {p}" for p in result["removed"]] + [f"kept {p}" for p in result["kept"]]
    return "\n".join(map(printable, lines))
