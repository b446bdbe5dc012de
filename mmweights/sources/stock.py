"""Find the checkpoint-N folders that Hugging Face's Trainer wrote without mmweights."""

import re
from pathlib import Path

from mmweights.format.records import MANIFEST
from mmweights.format.side_files import TRAINER_STATE, best_step
from mmweights.run import Run
from mmweights.sources import training_folder
from mmweights.sources.model_folder import weights_in
from mmweights.store import fs, listing
from mmweights.store.checkpoint import Checkpoint, not_rolled_back
from mmweights.store.verified import passes_checks

_NAME = re.compile("checkpoint-([0-9]{1,19})")


def by_step(run: Path) -> dict[int, Path]:
    """Return the folders of that name that are not checkpoints of mmweights, oldest first."""
    matches = [match for match in map(_NAME.fullmatch, fs.list_directory(run)) if match]
    folders = sorted((int(match[1]), run / match[0]) for match in matches)
    return {step: folder for step, folder in folders if _is_stock(folder)}


def _is_stock(folder: Path) -> bool:
    if listing.is_checkpoint(folder):
        return is_written_over(folder)
    names = fs.list_directory(folder)
    if TRAINER_STATE in names:
        return True
    if listing.RETIRED in names:  # What callbacks added to a checkpoint of ours that has gone.
        return False
    return training_folder.has_optimizer(folder) or bool(weights_in(folder))


def is_written_over(folder: Path) -> bool:
    """Return whether a stock Trainer has saved its own step into a checkpoint of mmweights."""
    optimizer = fs.stat(folder / "optimizer.pt")
    manifest = fs.stat(folder / MANIFEST)
    if not (optimizer and manifest and optimizer.st_mtime_ns > manifest.st_mtime_ns):
        return False
    # A copy has other times, so the weights have to have been replaced as well.
    return not passes_checks(Checkpoint(folder / MANIFEST, 0, None), "model")


def wanted_in(run: Run, step: int | str | None) -> Path | None:
    """Return the stock folder that a load of a run is to take, unless it takes one of ours."""
    assert isinstance(run.path, Path)
    stock = by_step(run.path)
    finished = {number: f for number, f in stock.items() if fs.is_file(f / TRAINER_STATE)}
    if not finished:
        return None
    ours = [c for c in not_rolled_back(run.checkpoints()) if c.step not in stock or c.mirror]
    newest_step = max(finished)
    is_stock_newest = all(checkpoint.step < newest_step for checkpoint in ours)
    if step is None:
        return finished[newest_step] if is_stock_newest else None
    if step == "best":  # The newest folder knows which step that is, whoever wrote it.
        newest = finished[newest_step] if is_stock_newest else run.path / ours[0].path.name
        if not fs.is_file(newest / TRAINER_STATE):
            return None
        step = best_step(training_folder.read_trainer_state(newest))
    return finished.get(step) if isinstance(step, int) else None
