"""mmweights verify"""

import argparse
from typing import Any

from mmweights.cli import common
from mmweights.errors import DamageError, UnreadableError, printable
from mmweights.mirror import fetch
from mmweights.store import listing
from mmweights.store.windows import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=common.path, help="a run, a checkpoint or a manifest")


def _check(checkpoint: listing.Checkpoint, progress: Progress | None) -> dict[str, Any]:
    problems: list[str] = []
    tensors: list[str] = []
    try:
        with fetch.open_checkpoint(checkpoint) as reader:
            for index, file in enumerate(reader.manifest.files):
                try:
                    if bad := reader.find_damage([index], progress):
                        problems.append(str(reader.damage(bad)))
                except (DamageError, OSError) as error:
                    problems.append(str(error))
                    bad = {(index, extent.offset) for extent in file.extents}
                tensors += reader.names(bad) if bad else []
    except (UnreadableError, OSError) as error:
        problems.append(str(error))
    return {
        "path": str(checkpoint.location),
        "step": common.step_of(checkpoint),
        "intact": not problems,
        "finite": checkpoint.header and checkpoint.header.finite,
        "problems": problems,
        "damaged_tensors": list(dict.fromkeys(tensors)),
    }


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    results = []
    for checkpoint in common.checkpoints(args.path):
        result = _check(checkpoint, progress)
        # One that the trainer retired or replaced meanwhile is gone, not damaged.
        if result["intact"] or any(map(checkpoint.is_same, common.locate(args.path))):
            results.append(result)
    return {"checkpoints": results, "exit_code": 0 if all(r["intact"] for r in results) else 3}


def show(result: dict[str, Any]) -> str:
    lines = []
    for checkpoint in result["checkpoints"]:
        lines.append(f"{checkpoint['path']}: {'intact' if checkpoint['intact'] else 'DAMAGED'}")
        lines[-1] += ", but its parameters are not finite" * (checkpoint["finite"] is False)
        lines += [f"  {problem}" for problem in checkpoint["problems"]]
        lines += [f"    {name}" for name in checkpoint["damaged_tensors"]]
    return "\n".join(map(printable, lines))
