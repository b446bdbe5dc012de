"""mmweights prune: delete old checkpoints or their optimizers, or roll a run back."""

import argparse
from typing import Any

from mmweights.cli import common
from mmweights.errors import printable, size
from mmweights.run import Run
from mmweights.store.request import Policy
from mmweights.store.windows import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    step = common.at_least(0)
    count: dict[str, Any] = {"type": common.at_least(1), "metavar": "N"}
    add("run", type=common.path, help="a run's directory or URL")
    add_either = parser.add_mutually_exclusive_group().add_argument
    add_either("--keep", **count, help="newest to keep")
    add_either("--after", type=step, metavar="STEP", help="drop only the later steps")
    named = "drop only these steps, even milestones"
    add_either("--step", type=step, metavar="N", nargs="+", action="extend", help=named)
    best = "best to keep too (default: as many as the run's saves kept)"
    add("--keep-best", type=common.at_least(0), metavar="N", help=best)
    add("--keep-every", **count, help="keep multiples of N too")
    add("--keep-optimizer", **count, help="newest that keep their optimizer's state")
    add("--mirror", type=common.path, help="the run's mirror, to be pruned in the same way")
    add("--dry-run", action="store_true", help="say what would go, and delete nothing")
    parser.set_defaults(refuse=parser.error)


def _check_arguments(args: argparse.Namespace) -> None:
    names_steps = args.step or args.after is not None
    if not (args.keep or args.keep_optimizer or names_steps):
        args.refuse("one of --keep, --keep-optimizer, --step and --after is required")
    if args.keep_optimizer and names_steps:
        args.refuse("--keep-optimizer is not allowed with --step or --after")
    if (args.keep_best is not None or args.keep_every) and not args.keep and args.after is None:
        args.refuse("--keep-best and --keep-every need --keep")


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    _check_arguments(args)
    target = Run(args.run, None if args.mirror == args.run else args.mirror)
    if args.after is not None:
        pruned = target.roll_back(args.after, args.dry_run)
    elif args.step:
        pruned = target.drop_steps(set(args.step), args.dry_run)
    else:
        policy = Policy(args.keep, keep_every=args.keep_every, keep_optimizer=args.keep_optimizer)
        pruned = target.prune(policy, args.keep_best, args.dry_run)
    return {
        "dry_run": args.dry_run,
        "removed": [str(checkpoint.location) for checkpoint in pruned.removed],
        "thinned": [str(checkpoint.location) for checkpoint in pruned.thinned],
        "kept": [str(checkpoint.location) for checkpoint in pruned.kept],
        "reasons": {str(location): reason for location, reason in pruned.reasons.items()},
        "freed_bytes": pruned.freed.get(target.path, 0),
        "freed_mirror_bytes": pruned.freed.get(target.mirror, 0) if target.mirror else None,
    }


def show(result: dict[str, Any]) -> str:
    remove, free = ("would remove", "would free") if result["dry_run"] else ("removed", "freed")
    lines = [f"{remove} {path}" for path in result["removed"]]
    lines += [f"{remove} the optimizer of {path}" for path in result["thinned"]]
    for path in result["kept"]:
        reason = result["reasons"].get(path)
        lines.append(f"kept {path}: {reason}" if reason else f"kept {path}")
    total = f"{free} {_bytes(result['freed_bytes'])}"
    if result["freed_mirror_bytes"] is not None:
        total += f", and {_bytes(result['freed_mirror_bytes'])} in the mirror"
    return "\n".join(map(printable, [*lines, total]))


def _bytes(count: int) -> str:
    return f"{size(count)} ({count:,} bytes)" if count >= 1024 else size(count)
