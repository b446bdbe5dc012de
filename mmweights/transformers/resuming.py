"""Choose the folder that a Trainer resumes from, and load it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import EarlyStoppingCallback

from mmweights.errors import (
    CheckpointError,
    DamageError,
    NoCheckpointError,
    roll_back_command,
    warn,
)
from mmweights.format import contents
from mmweights.format.records import MANIFEST
from mmweights.format.side_files import TRAINER_STATE, best_step
from mmweights.group import Group
from mmweights.loading import load_flat
from mmweights.ranks.job import world_group
from mmweights.run import Run
from mmweights.sources import training_folder
from mmweights.state import generators
from mmweights.store.checkpoint import Checkpoint
from mmweights.store.reader import Reader
from mmweights.transformers import folders, state_file


def newest_folder(run: Run, group: Group) -> Path:
    """Return the newest intact folder, ours or stock, on this rank's disk."""

    def bring_here(checkpoint: Checkpoint) -> Path:
        with group.step("check a folder"):
            return folders.bring_here(checkpoint, run)

    stock = group.broadcast("list stock folders", lambda: folders.stock_checkpoints(Path(run.path)))
    try:
        folder = run.newest_intact(bring_here, group, others=stock)
    except NoCheckpointError:  # The same error as the Trainer's own.
        raise ValueError(f"No valid checkpoint found in output directory ({run.path})") from None
    if run.mirror and folders.is_ours(folder):
        _fetch_best(run, best_step(state_file.read(folder)))
    return folder


def _fetch_best(run: Run, step: int | None) -> None:
    """Bring the best checkpoint here too, since the Trainer may load it at the end."""
    if step is None:
        return
    mirrored = [c for c in run.checkpoints() if c.step == step and c.mirror]
    try:
        if mirrored:
            folders.bring_here(mirrored[0], run)
    except DamageError as error:
        warn(f"The best checkpoint could not be fetched: {error}")


def has_checkpoints(run: Run) -> bool:
    """Return whether a run has begun. A stock folder that was never finished does not count."""
    stock = folders.stock_checkpoints(Path(run.path))
    return bool(run.checkpoints(None)) or any((c.path / TRAINER_STATE).exists() for c in stock)


def check_named_folder(run: Run, folder: Path) -> None:
    """Raise if a folder is damaged, or if a resume from it would delete the mirror's steps."""
    if not folder.is_dir():  # The same error as the Trainer's own.
        raise ValueError(f"Can't find a valid checkpoint at {folder}")
    folders.require_intact(folder)
    step = state_file.read(folder).get("global_step", 0)
    # get_last_checkpoint sees only this disk, which another machine may have left far behind.
    ahead = folders.only_mirrored(run, step) if run.mirror else []
    if ahead:
        raise CheckpointError(
            f"{run.mirror} holds step {ahead[0].step}, which {run.path} lacks and a resume from "
            f"{folder} would delete. Pass resume_from_checkpoint=True, or first run: "
            f"{roll_back_command(run.mirror)}"
        )


def prepare(folder: Path, batch_size: int) -> int:
    """Return the step of an intact folder, once the Trainer can go on from it. Or raise."""
    if lacking := _what_is_lacking(folder):
        raise CheckpointError(
            f"cannot resume from {folder}: it has no {lacking}, so the run would go on at a late "
            "step with a new one. To train on from its weights, load them with from_pretrained, "
            "and train with no resume in another output_dir."
        )
    if not folders.is_ours(folder):
        for name in training_folder.missing_files(folder):
            warn(f"{folder / name} is missing, so the run will not go on exactly as it would have.")
    state_file.make_readable(folder, batch_size)
    return int(state_file.read(folder).get("global_step", 0))


def _what_is_lacking(folder: Path) -> str | None:
    if folders.is_ours(folder):
        with Reader.on_disk(folder / MANIFEST) as reader:
            return None if contents.has_optimizer(reader.manifest.contents) else "optimizer"
    if not training_folder.has_optimizer(folder):
        return "optimizer"
    return None if (folder / "scheduler.pt").exists() else "scheduler.pt"


def has_stopped_early(trainer: Any) -> bool:
    """Return whether the state that was resumed had used up the patience of early stopping."""
    saved = trainer.state.stateful_callbacks.get(EarlyStoppingCallback.__name__)
    if not isinstance(saved, dict):
        return False
    count = saved.get("attributes", {}).get("early_stopping_patience_counter", 0)
    callbacks = trainer.callback_handler.callbacks
    stoppers = [callback for callback in callbacks if isinstance(callback, EarlyStoppingCallback)]
    return any(0 < stopper.early_stopping_patience <= count for stopper in stoppers)


def objects_of(trainer: Any) -> dict[str, Any]:
    """Return what a Trainer's checkpoint holds in `extra`."""
    objects = {"lr_scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
    return {key: value for key, value in objects.items() if value is not None}


def load_weights(trainer: Any, folder: str) -> None:
    load_flat(trainer.model, None, folder, group=world_group())


def load_training(trainer: Any, folder: str) -> Callable[[], None]:
    """Load all but the generators, and return the function that restores those.

    The Trainer asks for them later, when it has skipped the batches that it has seen.
    """
    with Reader.on_disk(Path(folder, MANIFEST)) as reader:
        saved = reader.manifest.contents
    extra = objects_of(trainer)
    if "scaler" in saved.objects:
        # A run may go on in a precision that needs no scaler, as under the stock Trainer.
        extra.setdefault("scaler", torch.amp.GradScaler(enabled=False))
    restore_present = generators.plan_globals(generators.capture_globals(), [])
    load_flat(trainer.model, trainer.optimizer, folder, extra=extra, group=world_group())
    restore_saved = generators.plan_globals(generators.capture_globals(), [])
    restore_present()
    return restore_saved
