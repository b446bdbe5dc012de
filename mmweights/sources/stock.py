"""Find the checkpoint-N folders that Hugging Face's Trainer wrote without mmweights."""

import re
from contextlib import suppress
from pathlib import Path

from mmweights.errors import CheckpointError, DamageError, UnreadableError, join_first_few
from mmweights.format.records import MANIFEST
from mmweights.format.side_files import TRAINER_STATE, TRAINING_ARGUMENTS, best_step, is_side_file
from mmweights.run import Run
from mmweights.sources import training_folder
from mmweights.sources.model_folder import weights_in
from mmweights.store import fs, listing
from mmweights.store.checkpoint import not_rolled_back
from mmweights.store.reader import Reader

_NAME = re.compile("checkpoint-([0-9]{1,19})")
_OPTIMIZER = "optimizer.pt"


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
    saved = fs.stat(folder / MANIFEST)
    written_later = set()
    for name in (_OPTIMIZER, TRAINING_ARGUMENTS):
        status = fs.stat(folder / name)
        if saved and status and status.st_mtime_ns > saved.st_mtime_ns:
            written_later.add(name)
    if not written_later:
        return False
    # A copy has other times, so the weights have to have been replaced as well.
    changed = _changed_aliases(folder)
    is_anothers = _OPTIMIZER in written_later or TRAINING_ARGUMENTS in changed
    return is_anothers and not all(map(is_side_file, changed))


def _changed_aliases(folder: Path) -> set[str]:
    """Return the files with the Trainer's own names that are there, and not as they were saved."""
    changed = set()
    with suppress(UnreadableError), Reader.on_disk(folder / MANIFEST) as reader:
        for number, file in enumerate(reader.manifest.files):
            if file.alias and fs.is_file(folder / file.alias) and _is_changed(reader, number):
                changed.add(file.alias)
    return changed


def _is_changed(reader: Reader, number: int) -> bool:
    try:
        return bool(reader.find_damage([number]))
    except DamageError:  # It has another size.
        return True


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
        if step is None and not ours:
            raise CheckpointError(f"{run.path} has no best step: set metric_for_best_model")
    if isinstance(step, int) and step not in finished and not ours:
        steps = join_first_few(map(str, reversed(finished)))
        raise CheckpointError(f"{run.path} has no step {step}; it has {steps}")
    return finished.get(step) if isinstance(step, int) else None
