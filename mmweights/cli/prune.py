"""mmweights prune"""

import argparse
from pathlib import Path
from typing import Any

from mmweights.cli import common
from mmweights.errors import CheckpointError, NoCheckpointError, printable, warn
from mmweights.mirror.remote import Mirror
from mmweights.store import commit, listing, retention
from mmweights.store.listing import Checkpoint
from mmweights.store.retention import Policy
from mmweights.store.run import Run
from mmweights.store.url import Location, Url
from mmweights.store.windows import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, choose = (
        parser.add_argument,
        parser.add_mutually_exclusive_group(required=True).add_argument,
    )
    add("run", type=common.path, help="a run's directory or URL")
    choose("--keep", type=common.at_least(1), metavar="N", help="newest to keep")
    choose("--after", type=common.at_least(0), metavar="STEP", help="drop only the later steps")
    best = "best to keep too (default: as many as the run's saves kept)"
    add("--keep-best", type=common.at_least(0), metavar="N", help=best)
    add("--keep-every", type=common.at_least(1), metavar="N", help="keep multiples of N too")
    add("--mirror", type=common.path, help="the run's mirror, to be pruned in the same way")
    add("--dry-run", action="store_true", help="say what would go, and delete nothing")


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    # The mirror first: if that fails, the run is as it was.
    places = {where: _scan(where, where != args.run) for where in (args.mirror, args.run) if where}
    if not (found := [c for own in places.values() for c in own]):
        raise NoCheckpointError(f"there is no mmweights checkpoint in {args.run}")
    for where, own in places.items():
        if any(where in (c.location, c.manifest) for c in own):
            raise CheckpointError(f"{where} is one checkpoint; pass the run directory")
    if args.after is not None and all(c.step > args.after for c in found):
        first = min(c.step for c in found)
        raise CheckpointError(
            f"--after {args.after} would leave nothing: the first step is {first}"
        )
    if args.after is not None and not any(_is_intact(c) for c in found if c.step <= args.after):
        raise CheckpointError(
            f"--after {args.after} would leave nothing intact: every checkpoint up to that step "
            "is damaged"
        )
    if args.mirror and not places[args.mirror]:  # A slip would leave the real one as it is.
        warn(f"There is no mmweights checkpoint in the mirror {args.mirror}.")
    keep_best = _recorded_keep_best(found) if args.keep_best is None else args.keep_best
    policy = Policy(args.keep, keep_best, args.keep_every)
    reasons = {
        str(checkpoint.location): reason
        for own in places.values()
        for checkpoint, reason in _reasons(own, policy).items()
        if reason
    }
    removed = [
        c.location for where, own in places.items() for c in _prune(where, own, policy, args)
    ]
    left = (c.location for where in places for c in reversed(_scan(where, where != args.run)))
    return {
        "dry_run": args.dry_run,
        "removed": list(map(str, removed)),
        "kept": [str(location) for location in left if location not in removed],
        "reasons": reasons,
    }


def _recorded_keep_best(found: list[Checkpoint]) -> int:
    """Return the most that any save asked for. Older checkpoints do not say, and count as 1."""
    asked = (c.header.keep_best for c in found if c.header)
    return max((1 if count is None else count for count in asked), default=1)


def _is_intact(checkpoint: Checkpoint) -> bool:
    if checkpoint.mirror:
        return common.is_complete(checkpoint)
    return Run.at(checkpoint.path.parent).verified.is_intact(checkpoint)


def _reasons(found: list[Checkpoint], policy: Policy) -> dict[Checkpoint, str]:
    return retention.reasons_to_keep(found, policy, _is_intact) if policy.keep else {}


def _scan(where: Location, is_mirror: bool) -> list[Checkpoint]:
    return Mirror.at(where).scan() if is_mirror or isinstance(where, Url) else listing.locate(where)


def _prune(
    where: Location, found: list[Checkpoint], policy: Policy, args: argparse.Namespace
) -> list[Checkpoint]:
    if not found:
        return []
    if isinstance(where, Path) and not found[0].mirror:
        if args.after is None:
            return commit.prune(where, policy, args.dry_run)
        return (
            retention.after(found, args.after)
            if args.dry_run
            else commit.roll_back(where, args.after)
        )
    mirror, undone = Mirror.at(where), retention.rolled_back(found)
    if args.after is None:
        going = undone + retention.expired(
            [c for c in found if c not in undone], policy, common.is_complete
        )
    else:
        going = retention.after(found, args.after)
    if not args.dry_run:
        for checkpoint in going:
            mirror.retire(checkpoint)
        mirror.clear_leftovers(before=found[0].step)
    return going


def show(result: dict[str, Any]) -> str:
    verb = "would remove" if result["dry_run"] else "removed"
    lines = [f"{verb} {p}" for p in result["removed"]]
    for path in result["kept"]:
        reason = result["reasons"].get(path)
        lines.append(f"kept {path}: {reason}" if reason else f"kept {path}")
    return "\n".join(map(printable, lines))
