"""mmweights ls: list the checkpoints of a run."""

import argparse
import os
from typing import Any

from mmweights.cli import common
from mmweights.errors import size
from mmweights.run import Run
from mmweights.store.checkpoint import STEP_NAME, best_first, better_step_in_mirror, not_rolled_back
from mmweights.store.windows import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=common.path, help="a run's directory or URL")


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    source = Run(args.run)
    checkpoints = common.require_checkpoints(source)
    complete = set(filter(source.is_complete, checkpoints))
    loadable = not_rolled_back(checkpoints)
    newest = next((c for c in loadable if c in complete), None)
    best = next((c for c in best_first(loadable) if c in complete), None)
    better_step = better_step_in_mirror(loadable)
    oldest_first = checkpoints[::-1]
    usage = source.usage(oldest_first)
    rows = []
    for checkpoint, own_size in zip(oldest_first, usage.sizes):
        header = checkpoint.header
        rows.append(
            {
                "path": str(checkpoint.location),
                "step": common.step_of(source, checkpoint),
                "time": header and common.timestamp(header.time),
                "metric": header and common.number(header.metric),
                "bytes": own_size.total,
                "disk_bytes": own_size.on_disk,
                "newest": checkpoint is newest,
                "best": checkpoint is best and better_step is None,
                "milestone": bool(header and header.milestone),
                "thinned": checkpoint.is_thinned,
                "finite": header and header.finite,
                "damaged": checkpoint not in complete,
            }
        )
    total = sum(own_size.on_disk for own_size in usage.sizes) + usage.spare
    return {
        "checkpoints": rows,
        "best_in_mirror": better_step,
        "spare_bytes": usage.spare,
        "disk_bytes": total,
    }


def show(result: dict[str, Any]) -> str:
    rows: list[list[Any]] = [["step", "time", "metric", "size", "disk", ""]]
    for entry in result["checkpoints"]:
        sizes = size(entry["bytes"]), size(entry["disk_bytes"])
        rows.append([entry["step"], entry["time"], entry["metric"], *sizes, _remarks(entry)])
    summary = f"{size(result['disk_bytes'])} on disk"
    if result["spare_bytes"]:
        summary += f", {size(result['spare_bytes'])} of it spare"
    if result["best_in_mirror"] is not None:
        summary += f"\nThe best is step {result['best_in_mirror']}, which is only in the mirror."
    return f"{common.table(rows)}\n{summary}"


def _remarks(entry: dict[str, Any]) -> str:
    """Return a checkpoint's last column: its name if that is not a step's, and its marks."""
    marks = [mark for mark in ("newest", "best", "milestone") if entry[mark]]
    if entry["thinned"]:
        marks.append("optimizer dropped")
    if entry["finite"] is False:
        marks.append("not finite")
    if entry["damaged"]:
        marks.append("damaged")
    name = os.path.basename(entry["path"])
    return ", ".join(marks) if STEP_NAME.fullmatch(name) else f"{name}  {', '.join(marks)}"
