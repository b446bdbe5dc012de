"""The checkpoint-N folders of a Trainer: which to resume from, and which to rotate away."""

import json
import re
import shutil
from pathlib import Path

from mmweights.errors import DamageError
from mmweights.format.records import MANIFEST
from mmweights.mirror import fetch
from mmweights.mirror.download import download
from mmweights.store import fs, listing, retention
from mmweights.store.listing import Checkpoint
from mmweights.store.reader import Reader
from mmweights.store.retention import Policy
from mmweights.store.url import Location

PREFIX, STATE = "checkpoint", "trainer_state.json"


def by_step(run: Path) -> dict[int, Path]:
    """All of them, whoever wrote them, oldest first."""
    named = (re.fullmatch(rf"{PREFIX}-([0-9]+)", name) for name in fs.list_directory(run))
    found = ((int(match[1]), run / match[0]) for match in named if match)
    return dict(sorted(pair for pair in found if fs.is_directory(pair[1], follow=False)))


def is_ours(folder: str | Path | None) -> bool:
    return folder is not None and listing.is_checkpoint(Path(folder))


def require_intact(folder: Path) -> None:
    if not is_ours(folder):
        try:  # The stock Trainer writes this last.
            json.loads((folder / STATE).read_bytes())
        except (FileNotFoundError, ValueError):
            raise DamageError(f"{folder} is half written: it has no whole {STATE}") from None
        return
    with Reader(folder / MANIFEST) as reader:
        if bad := reader.find_damage():
            raise reader.damage(bad)


def stamp(folder: Path) -> list[object]:
    """Changes when one of a checkpoint's own files is written to or removed."""
    files = ((name, fs.stat(folder / name)) for name in sorted(listing.own_files(folder)))
    return [(name, file.st_ino, file.st_size, file.st_mtime_ns) for name, file in files if file]


def candidates(run: Path, mirror: Location | None) -> list[Checkpoint]:
    """Newest first. Of one step, the run's own comes before the mirror's."""
    here = listing.scan(run)
    ours = fetch.locate(run, "all", mirror) if mirror else here
    local = {c.path for c in here}
    stock = [
        Checkpoint(folder / MANIFEST, step, None)
        for step, folder in by_step(run).items()
        if folder not in local
    ]
    found = retention.not_rolled_back(ours) + stock
    return sorted(found, key=lambda checkpoint: -checkpoint.step)


def only_mirrored(run: Path, mirror: Location, folder: Path) -> list[Checkpoint]:
    """The mirror's checkpoints that are later than a folder and not in the run, newest first."""
    try:
        step = json.loads((folder / STATE).read_bytes())["global_step"]
    except (OSError, ValueError, KeyError):
        return []  # The Trainer will not resume from it either.
    later = [c for c in fetch.locate(run, "all", mirror) if c.header and c.step > step]
    here = {c.step for c in later if c.may_be_local}
    return [c for c in later if c.mirror and c.step not in here]


def bring_here(checkpoint: Checkpoint, run: Path) -> Path:
    """Return its folder in the run, checked."""
    if checkpoint.mirror and checkpoint.header:
        return download(checkpoint, run)
    if checkpoint.mirror:
        raise DamageError(f"{checkpoint.location / MANIFEST} is damaged")
    require_intact(folder := run / checkpoint.path.name)
    return folder


def policy(run: Path, step: int, limit: int | None, best: int | None) -> Policy:
    """The Trainer's limit counts the best, and always leaves room for the newest."""
    if not limit or limit < 0:
        return Policy()
    newest = [*(s for s in by_step(run) if s < step), step][-limit:]
    return Policy(max(limit - (best is not None and best not in newest), 1), 0, protected=best)


def rotate(run: Path, step: int, kept: Policy) -> None:
    """Delete what retention leaves: the stock Trainer's folders, and files that others added."""
    earlier = [(s, folder) for s, folder in by_step(run).items() if s <= step]
    whole = [s for s, folder in earlier if (folder / STATE).exists()]
    for number, folder in earlier if kept.keep else ():
        if number not in (*whole[-(kept.keep or 0) :], kept.protected) and not is_ours(folder):
            shutil.rmtree(folder, ignore_errors=True)
