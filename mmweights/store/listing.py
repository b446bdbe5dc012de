"""Find the checkpoints of a run, and put them in order."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from math import inf, isnan
from pathlib import Path

from mmweights.errors import CheckpointError, DamageError
from mmweights.format import magic
from mmweights.format import manifest as codec
from mmweights.format.records import DATA_FILE, MANIFEST, Header
from mmweights.store import fs
from mmweights.store.reader import aliases_in, read_head, read_header
from mmweights.store.url import Location

STEP_NAME = re.compile(r"(?:step|checkpoint)-([0-9]{1,20})")  # The second is the Trainer's.
# Copying tools write under a longer name first, such as .manifest.msgpack.Xa91bc.
# What macOS and Windows keep beside a file, as ._NAME or NAME:Zone.Identifier, is not that.
_OURS_IN_TRANSIT = re.compile(rf"(?!\._)[^:]*({re.escape(MANIFEST)}|{DATA_FILE.pattern})[^:]*")
RETIRED = ".retired"  # Marks a directory that was a checkpoint, and could not go at once.
RECENT = 16  # How many of the newest checkpoints every call looks at.


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A directory as a scan saw it. Without a header, its manifest could not be read."""

    manifest: Path
    step: int
    header: Header | None
    is_link: bool = False
    is_empty: bool = False
    mirror: Location | None = None  # Where it is, if not here. `manifest` is then relative to that.
    may_be_local: bool = False  # Files of it that the run has need not be fetched.

    @property
    def path(self) -> Path:
        return self.manifest.parent

    @property
    def location(self) -> Location:
        return self.mirror / self.path if self.mirror else self.path

    def is_same(self, other: Checkpoint) -> bool:
        """Whether two scans saw the same save. By id, as a metric of NaN never equals itself."""
        ids = {c.header and c.header.id for c in (self, other)}
        places = {(c.manifest, c.mirror, c.may_be_local) for c in (self, other)}
        return len(places) == len(ids) == 1


def directory_name(step: int, prefix: str = "step") -> str:
    return f"step-{step:08d}" if prefix == "step" else f"{prefix}-{step}"


def second_name(name: str) -> str:
    """One under which a step can stand beside the checkpoint that it replaces."""
    return name.replace("-", "-0", 1)


def is_ours(name: str) -> bool:
    return name == MANIFEST or DATA_FILE.fullmatch(name) is not None


def own_files(directory: Path) -> dict[str, str]:
    """What mmweights wrote in a directory, each with the name that `is_ours` would know it by."""
    names = fs.list_directory(directory)
    own = {name: name for name in names if is_ours(name)}
    if len(own) == len(names):
        return own
    aliases = aliases_in(directory / (MANIFEST if MANIFEST in own else RETIRED))
    real = Path(os.path.realpath(directory))
    # Not through a link, which could lead anywhere.
    folders = {alias: (real / alias).parent for alias in aliases}
    inside = (a for a, folder in folders.items() if os.path.realpath(folder) == str(folder))
    return own | {alias: aliases[alias] for alias in inside if fs.is_file(directory / alias)}


def is_checkpoint(directory: Path) -> bool:
    return any(map(is_ours, fs.list_directory(directory)))


def looks_copied(names: Iterable[str]) -> bool:
    """Whether a directory with these names would be taken for a checkpoint, whole or in part."""
    return any(map(_OURS_IN_TRANSIT.fullmatch, names))


def _look(directory: Path, step: int) -> Checkpoint:
    is_link = not fs.is_directory(directory, follow=False)
    try:
        header = read_header(directory)
    except (DamageError, PermissionError):
        return Checkpoint(directory / MANIFEST, step, None, is_link)
    step = step if header.step is None else header.step
    return Checkpoint(directory / MANIFEST, step, header, is_link)


def _examine(directory: Path, step: int) -> Checkpoint | None:
    """None for what retention leaves of a checkpoint that other people put files in."""
    try:
        inside = fs.list_directory(directory)
    except PermissionError:
        return Checkpoint(directory / MANIFEST, step, None)
    if RETIRED in inside and MANIFEST not in inside:
        return None
    if not inside and not fs.is_file(directory) and directory.name.startswith("step"):
        return Checkpoint(directory / MANIFEST, step, None, is_empty=True)
    found = _look(directory, step) if looks_copied(inside) else None
    # One that somebody has renamed to checkpoint-N has left the run, as under any other name.
    is_renamed = (
        found and found.header and found.header.prefix == "step" and directory.name[0] == "c"
    )
    return None if is_renamed else found


def newest_first(found: list[Checkpoint]) -> list[Checkpoint]:
    # What save() wrote has no step, and is not part of a run.
    steps = [c for c in found if not c.header or c.header.step is not None]
    # An empty directory is a copy that has only begun, unless it is the end of a deletion.
    newest = max((c.step for c in steps if c.header), default=0)
    steps = [c for c in steps if not c.is_empty or c.step >= newest]
    return sorted(steps, key=lambda c: (c.step, c.header.time if c.header else 0), reverse=True)


def _named(run: Path) -> list[tuple[int, str]]:
    matches = filter(None, map(STEP_NAME.fullmatch, fs.list_directory(run)))
    return sorted([(int(match[1]), match[0]) for match in matches], reverse=True)


def scan(run: Path) -> list[Checkpoint]:
    """The checkpoints of a run, newest first, damaged ones included."""
    return newest_first([*filter(None, (_examine(run / n, step) for step, n in _named(run)))])


def recent(run: Path, step: int | None = None) -> list[Checkpoint]:
    """Like `scan`, but of a long run only the newest, and the one that is named for `step`."""
    named, found = _named(run), list[Checkpoint]()
    wanted = named[:RECENT] + [pair for pair in named[RECENT:] if pair[0] == step]
    for number, name in wanted:
        if checkpoint := _examine(run / name, number):
            if checkpoint.step != number:
                return scan(run)  # Somebody has renamed checkpoints, so names tell nothing.
            found.append(checkpoint)
    enough = len(named) <= RECENT or any(c.header and c.step != step for c in found)
    return newest_first(found) if enough else scan(run)


def half_retired(run: Path, names: list[str]) -> Iterator[Path]:
    """Checkpoints that were being deleted where they stood. Those would be among the oldest."""
    for name in islice(filter(STEP_NAME.fullmatch, names), RECENT):
        if os.path.lexists(f"{run}/{name}/{RETIRED}") and not os.path.islink(run / name):
            inside = fs.list_directory(run / name)
            if MANIFEST not in inside and (inside == [RETIRED] or own_files(run / name)):
                yield run / name


class History:
    """Scans one run again and again, and reads its older checkpoints only once."""

    def __init__(self) -> None:
        self._seen: dict[str, Checkpoint | None] = {}

    def scan(self, run: Path) -> list[Checkpoint]:
        named = _named(run)
        fresh = {name: _examine(run / name, step) for step, name in named[:RECENT]}
        # A save that replaces an older step drops all later ones, so one of these would be gone.
        pairs = ((self._seen.get(name), now) for name, now in fresh.items())
        old = self._seen if any(was and now and was.is_same(now) for was, now in pairs) else {}
        for step, name in named[RECENT:]:
            fresh[name] = old[name] if name in old else _examine(run / name, step)
        self._seen = fresh
        return newest_first([*filter(None, fresh.values())])


def recorded_mode(found: list[Checkpoint]) -> str | None:
    return next((c.header.mode for c in found if c.header and c.header.metric is not None), None)


def diverged(found: list[Checkpoint]) -> set[Checkpoint]:
    """Return those with NaN in a trained parameter, or that stopped being finite during the run.

    A model may hold infinity on purpose, but then it does so from its first checkpoint.
    """
    finite_steps = [c.step for c in found if c.header and c.header.finite]
    first_finite = min(finite_steps, default=inf)
    suspects = ((c, c.header.nan) for c in found if c.header and not c.header.finite)
    return {c for c, has_nan in suspects if has_nan or c.step > first_finite}


def best_first(found: list[Checkpoint]) -> list[Checkpoint]:
    """Rank by metric, in the mode of the newest that has one. The earlier step wins a draw."""
    mode, unfit = recorded_mode(found), diverged(found)
    scored = [
        (c.header.metric if mode == "min" else -c.header.metric, c.step, index)
        for index, c in enumerate(found)
        if c.header and c.header.mode == mode and c not in unfit
        if c.header.metric is not None and not isnan(c.header.metric)
    ]
    return [found[index] for *_, index in sorted(scored)]


def locate(path: Path, step: int | str | None = "all") -> list[Checkpoint]:
    """What a reader's path stands for: a run's checkpoints, or the one that it names.

    With a number or None for `step`, the older checkpoints of a long run may be left out.
    """
    if fs.stat(path) is None:
        if any(fs.stat(p, follow=False) and not fs.stat(p) for p in (path, *path.parents)):
            raise CheckpointError(f"{path} leads through a broken symbolic link")
        if file := next(filter(fs.is_file, path.parents), None):
            raise CheckpointError(f"{path} leads through {file}, which is a file")
        return []
    if not fs.is_directory(path):
        try:
            header = codec.decode_header(read_head(path), str(path))
        except DamageError as error:
            raise CheckpointError(str(error)) from None
        return [Checkpoint(path, header.step or 0, header)]
    if is_checkpoint(path):
        return [_look(path, 0)]
    found = scan(path) if isinstance(step, str) else recent(path, step)
    if isinstance(step, int) and all(c.step != step for c in found):
        found = scan(path)
    # A run whose checkpoints have all been renamed is not a fresh start.
    return found or newest_first([_look(d, 0) for d, held in _folders(path) if MANIFEST in held])


def _folders(path: Path) -> Iterator[tuple[Path, list[str]]]:
    """What is visible in a directory and may be read, with the names in each."""
    for name in fs.list_directory(path):
        with suppress(PermissionError):  # Such as lost+found.
            yield path / name, [] if name.startswith(".") else fs.list_directory(path / name)


def trees(path: Path) -> list[Checkpoint]:
    """What `save` or the Lightning plugin has written in a folder, newest first."""
    found = [_look(folder, 0) for folder, held in _folders(path) if any(map(is_ours, held))]
    own = (c for c in found if not c.is_link)
    return sorted(own, key=lambda c: c.header.time if c.header else 0, reverse=True)


def folders_with_checkpoints(path: Path) -> list[str]:
    """Those just below a directory, which somebody who finds none in it may have meant."""
    return [
        folder.name
        for folder, held in _folders(path)
        if not STEP_NAME.fullmatch(folder.name)
        if any(STEP_NAME.fullmatch(n) or n.endswith(magic.OTHER_SUFFIXES) for n in held)
    ]


def foreign_files(path: Path) -> list[str]:
    """Files in a directory that look like checkpoints in other formats."""
    names = fs.list_directory(path)
    return [n for n in names if n.endswith(magic.OTHER_SUFFIXES) and fs.is_file(path / n)]
