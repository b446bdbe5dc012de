"""mmweights ls"""

import argparse
import os
import time
from pathlib import Path
from typing import Any

from mmweights.cli import common
from mmweights.errors import size
from mmweights.mirror.remote import Mirror
from mmweights.store import fs, listing, retention, spare
from mmweights.store.windows import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=common.path, help="a run's directory or URL")


def _usage(directory: Path, counted: set[tuple[int, int]]) -> tuple[int, int]:
    """A directory's size, and the disk that it takes beyond the files counted before."""
    length = disk = 0
    for name in listing.own_files(directory):
        if found := fs.stat(directory / name):
            length += found.st_size
            if (found.st_dev, found.st_ino) not in counted:
                counted.add((found.st_dev, found.st_ino))
                disk += found.st_blocks * 512 if hasattr(found, "st_blocks") else found.st_size
    return length, disk


def _usage_of(checkpoint: listing.Checkpoint, counted: set[tuple[int, int]]) -> tuple[int, int]:
    if not checkpoint.mirror:
        return _usage(checkpoint.path, counted)
    held = Mirror.at(checkpoint.mirror).folders.get(checkpoint.path.name, {})
    length = sum(item.size for item in held.values())
    return length, length


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    found, counted = common.checkpoints(args.run), set[tuple[int, int]]()
    complete = [c for c in reversed(found) if common.is_complete(c)]
    valid = retention.not_rolled_back(found[::-1])
    newest = [c for c in valid if c in complete]
    best = [c for c in listing.best_first(valid) if c in complete]
    rows: list[dict[str, Any]] = []
    for checkpoint in found:
        header, (length, disk) = checkpoint.header, _usage_of(checkpoint, counted)
        rows.append(
            {
                "path": str(checkpoint.location),
                "step": common.step_of(checkpoint),
                "time": header and time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(header.time)),
                "metric": header and common.number(header.metric),
                "bytes": length,
                "disk_bytes": disk,
                "newest": checkpoint in newest[:1],
                "best": checkpoint in best[:1],
                "milestone": bool(header and header.milestone),
                "finite": header and header.finite,
                "damaged": checkpoint not in complete,
            }
        )
    spared = _usage(args.run / spare.NAME, counted)[1] if isinstance(args.run, Path) else 0
    total = sum(row["disk_bytes"] for row in rows) + spared
    return {"checkpoints": rows, "spare_bytes": spared, "disk_bytes": total}


def show(result: dict[str, Any]) -> str:
    rows: list[list[Any]] = [["step", "time", "metric", "size", "disk", ""]]
    for c in result["checkpoints"]:
        c = {**c, "not finite": c["finite"] is False}
        shown = ("newest", "best", "milestone", "not finite", "damaged")
        marks = ", ".join(mark for mark in shown if c[mark])
        name = os.path.basename(c["path"])
        marks = marks if listing.STEP_NAME.fullmatch(name) else f"{name}  {marks}"
        sizes = size(c["bytes"]), size(c["disk_bytes"])
        rows.append([c["step"], c["time"], c["metric"], *sizes, marks])
    spared = f", {size(result['spare_bytes'])} of it spare" if result["spare_bytes"] else ""
    return f"{common.table(rows)}\n{size(result['disk_bytes'])} on disk{spared}"
