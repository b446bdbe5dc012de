"""The checkpoint-N folders of a Trainer: which to resume from, and which to rotate away.

A stock folder is one that the Trainer wrote without mmweights.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from mmweights.errors import DamageError
from mmweights.format.records import MANIFEST
from mmweights.run import Run
from mmweights.store.checkpoint import Checkpoint
from mmweights.store.reader import Reader
from mmweights.store.request import Policy, RunStyle

PREFIX = "checkpoint"
STATE = "trainer_state.json"


def by_step(run: Path) -> dict[int, Path]:
    """Return all of them, whoever wrote them, oldest first."""
    folders = []
    for path in run.glob(f"{PREFIX}-*"):
        match = re.fullmatch(rf"{PREFIX}-([0-9]+)", path.name)
        if match and path.is_dir() and not path.is_symlink():
            folders.append((int(match[1]), path))
    return dict(sorted(folders))


def is_ours(folder: str | Path | None) -> bool:
    return folder is not None and Run(Path(folder)).is_one_checkpoint()


def read_state(folder: Path) -> Any:
    """Return a folder's trainer_state.json, which the stock Trainer writes last."""
    try:
        return json.loads((folder / STATE).read_bytes())
    except (FileNotFoundError, ValueError):
        raise DamageError(f"{folder} is half written: it has no whole {STATE}") from None


def require_intact(folder: Path) -> None:
    if is_ours(folder):
        with Reader.on_disk(folder / MANIFEST) as reader:
            reader.require_intact()
    else:
        read_state(folder)


def stock_checkpoints(run: Path) -> list[Checkpoint]:
    """Return the stock folders, as candidates for a resume."""
    stock = {step: folder for step, folder in by_step(run).items() if not is_ours(folder)}
    return [Checkpoint(folder / MANIFEST, step, None) for step, folder in stock.items()]


def only_mirrored(run: Run, folder: Path) -> list[Checkpoint]:
    """Return the mirror's checkpoints that are later than a folder and not in the run."""
    try:
        step = read_state(folder)["global_step"]
    except (DamageError, OSError, KeyError):
        return []  # The Trainer will not resume from it either.
    later = [checkpoint for checkpoint in run.checkpoints() if checkpoint.step > step]
    local_steps = {checkpoint.step for checkpoint in later if checkpoint.local_name}
    return [c for c in later if c.header and c.mirror and c.step not in local_steps]


def bring_here(checkpoint: Checkpoint, run: Run) -> Path:
    """Return a checkpoint's folder in the run, checked, after fetching it if need be."""
    if checkpoint.mirror and checkpoint.header:
        return run.download(checkpoint)
    if checkpoint.mirror:
        raise DamageError(f"{checkpoint.location / MANIFEST} is damaged")
    folder = Path(run.path, checkpoint.path.name)
    require_intact(folder)
    return folder


def policy(run: Path, step: int, limit: int | None, best: int | None) -> Policy:
    """Return the Trainer's `save_total_limit`, which counts the best but never costs the newest."""
    if not limit or limit < 0:
        return Policy()
    earlier_steps = [other for other in by_step(run) if other < step]
    newest = [*earlier_steps, step][-limit:]
    best_needs_a_place = best is not None and best not in newest
    keep = limit - 1 if best_needs_a_place else limit
    return Policy(keep=max(keep, 1), keep_best=0, protected=best)


def rotate(run: Path, step: int, kept: Policy) -> None:
    """Delete what retention leaves: stock folders, and files that others added to ours."""
    if not kept.keep:
        return
    earlier = {other: folder for other, folder in by_step(run).items() if other <= step}
    whole = [other for other, folder in earlier.items() if (folder / STATE).exists()]
    staying = {*whole[-kept.keep :], kept.protected}
    for other, folder in earlier.items():
        if other not in staying and not is_ours(folder):
            shutil.rmtree(folder, ignore_errors=True)


STYLE = RunStyle(prefix=PREFIX, keeps_later=True, sweep=rotate)
