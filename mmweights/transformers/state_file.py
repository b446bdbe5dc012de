"""Make a folder's trainer_state.json one that the Trainer can read, whatever was done to it."""

import json
import os
from pathlib import Path
from typing import Any

from mmweights.errors import warn
from mmweights.format.side_files import TRAINER_STATE
from mmweights.run import Run
from mmweights.sources.training_folder import read_trainer_state
from mmweights.store.checkpoint import best_first, not_rolled_back


def read(folder: Path) -> dict[str, Any]:
    """Return an intact folder's state, or what its run tells of it if the file was deleted."""
    if (folder / TRAINER_STATE).exists():
        return read_trainer_state(folder)
    (own,) = Run(folder).checkpoints()
    # With no `save_steps`, `private.py` has the Trainer take its intervals from its arguments.
    state: dict[str, Any] = {"global_step": own.step, "save_steps": None}
    so_far = [c for c in not_rolled_back(Run(folder.parent).checkpoints()) if c.step <= own.step]
    for best in best_first(so_far)[:1]:
        assert best.header
        state["best_metric"] = best.header.metric
        state["best_global_step"] = best.step
        state["best_model_checkpoint"] = str(best.path)
    return state


def make_readable(folder: Path, batch_size: int) -> None:
    """Write the file anew if it is missing, or is not in UTF-8."""
    file = folder / TRAINER_STATE
    if not file.exists():
        warn(f"{file} is missing, so the log's history and the callbacks' states start afresh.")
    elif json.detect_encoding(file.read_bytes()) == "utf-8":
        return
    draft = folder / f".{TRAINER_STATE}.{os.getpid()}"  # Each rank may be doing the same.
    state = {"train_batch_size": batch_size} | read(folder)
    draft.write_text(json.dumps(state, indent=2), encoding="utf-8")
    draft.replace(file)
