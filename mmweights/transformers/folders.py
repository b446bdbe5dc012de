"""The checkpoint-N folders of a Trainer: whose they are, and which of them a save keeps.

A stock folder is one that the Trainer wrote without mmweights. No save deletes one.
"""

from contextlib import closing
from itertools import count
from pathlib import Path

from mmweights.errors import CheckpointError, DamageError, join_first_few, warn
from mmweights.format.records import MANIFEST
from mmweights.format.side_files import TRAINER_STATE
from mmweights.run import Run
from mmweights.sources import readers, stock, storages
from mmweights.sources.training_folder import read_trainer_state
from mmweights.store.checkpoint import Checkpoint, not_rolled_back
from mmweights.store.reader import Reader
from mmweights.store.request import Policy, RunStyle

PREFIX = "checkpoint"
STYLE = RunStyle(prefix=PREFIX, keeps_later=True)
_SET_ASIDE = "_replaced"  # A push to the Hub skips names that begin with an underscore.


def is_ours(folder: str | Path | None) -> bool:
    if folder is None:
        return False
    return Run(Path(folder)).is_one_checkpoint() and not stock.is_written_over(Path(folder))


def require_intact(folder: Path) -> None:
    """Raise DamageError if a folder of either kind has wrong bytes, or is half written."""
    if not is_ours(folder):
        read_trainer_state(folder)
        _check_stock_files(folder)
        return
    with Reader.on_disk(folder / MANIFEST) as reader:
        reader.require_intact()
    _check_own_state(folder)


def _check_own_state(folder: Path) -> None:
    """Raise if a checkpoint of mmweights has a trainer_state.json that cannot be read."""
    if (folder / TRAINER_STATE).exists():  # Ours appear whole, so otherwise it has been deleted.
        read_trainer_state(folder)


def _check_stock_files(folder: Path) -> None:
    """Check the sizes, and the checksums that there are, which the Trainer's own load ignores."""
    with closing(storages.Storages()) as opened:
        try:
            readers.read(folder, opened)
        except DamageError:
            raise
        except CheckpointError:
            return  # The Trainer may be able to read what mmweights cannot.
        storages.require_intact(opened.ranges())


def stock_checkpoints(run: Path) -> list[Checkpoint]:
    """Return the stock folders, as candidates for a resume."""
    by_step = stock.by_step(run)
    return [Checkpoint(folder / MANIFEST, step, None) for step, folder in by_step.items()]


def steps_on_disk(run: Path) -> list[int]:
    """Return the steps of the folders of both kinds."""
    return [checkpoint.step for checkpoint in Run(run).checkpoints() + stock_checkpoints(run)]


def only_mirrored(run: Run, step: int) -> list[Checkpoint]:
    """Return the mirror's checkpoints that are later than a step and not in the run."""
    later = [checkpoint for checkpoint in run.checkpoints() if checkpoint.step > step]
    local_steps = {checkpoint.step for checkpoint in later if checkpoint.local_name}
    return [c for c in later if c.header and c.mirror and c.step not in local_steps]


def bring_here(checkpoint: Checkpoint, run: Run) -> Path:
    """Return a checkpoint's folder in the run, checked, after fetching it if need be."""
    folder = Path(run.path, checkpoint.path.name)
    if checkpoint.mirror and not stock.is_written_over(folder):
        if not checkpoint.header:
            raise DamageError(f"{checkpoint.location / MANIFEST} is damaged")
        folder = run.download(checkpoint)
        _check_own_state(folder)
    else:
        require_intact(folder)
    return folder


def set_aside_stock_folders(run: Path, first_step: int) -> None:
    """Move the stock folders from a step on out of the way, as they are those of another run."""
    in_the_way = [folder for step, folder in stock.by_step(run).items() if step >= first_step]
    if not in_the_way:
        return
    places = (run / f"{_SET_ASIDE}-{number}" for number in count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir()
    for folder in in_the_way:
        folder.rename(place / folder.name)
    names = join_first_few(folder.name for folder in in_the_way)
    warn(f"Moved {names} to {place}, so that no resume takes them for a part of this run.")


def keep_only_the_best(run: Path, best: int | None) -> None:
    """Retire all other checkpoints of ours, as the Trainer does at its end under a limit of one."""
    steps = {checkpoint.step for checkpoint in Run(run).checkpoints()}
    if best in steps and len(steps) > 1:
        Run(run).drop_steps(steps - {best})


def policy(run: Path, step: int, limit: int | None, best: int | None) -> Policy:
    """Return the Trainer's `save_total_limit`, which counts the best but never costs the newest."""
    if not limit or limit < 0:
        return Policy()
    ours = {checkpoint.step for checkpoint in not_rolled_back(Run(run).checkpoints())}
    earlier_steps = sorted(other for other in ours if other < step)
    newest = [*earlier_steps, step][-limit:]
    best_needs_a_place = best is not None and best not in newest
    keep = limit - 1 if best_needs_a_place else limit
    return Policy(keep=max(keep, 1), protected=best)
