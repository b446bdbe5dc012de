"""mmweights prune"""

from __future__ import annotations

import argparse
from typing import Any

from mmweights.cli import common
from mmweights.errors import printable
from mmweights.store import retention, spare
from mmweights.store import run as runs
from mmweights.store.commit import Desk
from mmweights.store.windows import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=common.path, help="a run directory")
    add("--keep", type=common.at_least(1), required=True, metavar="N", help="newest to keep")
    add("--keep-best", type=common.at_least(0), default=1, metavar="N", help="best to keep too")
    add("--dry-run", action="store_true", help="say what would go, and delete nothing")


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    common.require_run(args.run)
    desk = None if args.dry_run else Desk(args.run)
    try:
        found = runs.scan(args.run)
        expired = retention.expired(found, args.keep, args.keep_best)
        if desk:
            desk.clear_leftovers(found)
            for checkpoint in expired:
                desk.retire(checkpoint.path)
            spare.remove(args.run / spare.NAME)
    finally:
        if desk:
            desk.lock.release()
    return {
        "dry_run": args.dry_run,
        "removed": [str(c.path) for c in expired],
        "kept": [str(c.path) for c in reversed(found) if c not in expired],
    }


def show(result: dict[str, Any]) -> str:
    verb = "would remove" if result["dry_run"] else "removed"
    lines = [f"{verb} {p}" for p in result["removed"]] + [f"kept {p}" for p in result["kept"]]
    return "\n".join(map(printable, lines))
