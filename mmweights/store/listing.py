"""Find the checkpoints of a run, and put them in order."""

from __future__ import annotations

import re
from dataclasses import dataclass
from math import isnan
from pathlib import Path

from mmweights.errors import CheckpointError, DamageError
from mmweights.format import magic
from mmweights.format import manifest as codec
from mmweights.format.records import DATA_FILE, MANIFEST, Header
from mmweights.store import fs
from mmweights.store.reader import read_head, read_header

_STEP_NAME = re.compile(r"step-([0-9]{1,19})")
# Copying tools write under a longer name first, such as .manifest.msgpack.Xa91bc.
_OURS_IN_TRANSIT = re.compile(f"{re.escape(MANIFEST)}|{DATA_FILE.pattern}")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A directory as a scan saw it. Without a header, its manifest could not be read."""

    manifest: Path
    step: int
    header: Header | None

    @property
    def path(self) -> Path:
        return self.manifest.parent

    def is_same(self, other: Checkpoint) -> bool:
        """Whether two scans saw the same save. By id, as a metric of NaN never equals itself."""
        ids = {c.header and c.header.id for c in (self, other)}
        return self.manifest == other.manifest and len(ids) == 1


def directory_name(step: int) -> str:
    return f"step-{step:08d}"


def is_ours(name: str) -> bool:
    return name == MANIFEST or DATA_FILE.fullmatch(name) is not None


def is_checkpoint(directory: Path) -> bool:
    return any(map(is_ours, fs.list_directory(directory)))


def _look(directory: Path, step: int) -> Checkpoint:
    try:
        header = read_header(directory)
    except DamageError:
        return Checkpoint(directory / MANIFEST, step, None)
    return Checkpoint(directory / MANIFEST, step if header.step is None else header.step, header)


def _newest_first(found: list[Checkpoint]) -> list[Checkpoint]:
    # What save() wrote has no step, and is not part of a run.
    steps = [c for c in found if not c.header or c.header.step is not None]
    return sorted(steps, key=lambda c: (c.step, c.header.time if c.header else 0), reverse=True)


def scan(run: Path) -> list[Checkpoint]:
    """The checkpoints of a run, newest first, damaged ones included."""
    found = []
    for name in fs.list_directory(run):
        if match := _STEP_NAME.fullmatch(name):
            inside = fs.list_directory(run / name)
            # Only other people's files: what retention leaves of a checkpoint they were put in.
            if any(map(_OURS_IN_TRANSIT.search, inside)) or not (inside or fs.is_file(run / name)):
                found.append(_look(run / name, int(match[1])))
    return _newest_first(found)


def recorded_mode(found: list[Checkpoint]) -> str | None:
    return next((c.header.mode for c in found if c.header and c.header.metric is not None), None)


def best_first(found: list[Checkpoint]) -> list[Checkpoint]:
    """Rank by metric, in the mode of the newest that has one. The earlier step wins a draw."""
    mode = recorded_mode(found)
    scored = [
        (c.header.metric if mode == "min" else -c.header.metric, c.step, index)
        for index, c in enumerate(found)
        if c.header and c.header.mode == mode
        if c.header.metric is not None and not isnan(c.header.metric)
    ]
    return [found[index] for *_, index in sorted(scored)]


def locate(path: Path) -> list[Checkpoint]:
    """What a reader's path stands for: a run's checkpoints, or the one that it names."""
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
    if found := scan(path):
        return found
    # A run whose checkpoints have all been renamed is not a fresh start.
    names = [name for name in fs.list_directory(path) if not name.startswith(".")]
    return _newest_first([_look(path / n, 0) for n in names if fs.stat(path / n / MANIFEST)])


def foreign_files(path: Path) -> list[str]:
    """Files in a directory that look like checkpoints in other formats."""
    names = fs.list_directory(path)
    return [n for n in names if n.endswith(magic.OTHER_SUFFIXES) and fs.is_file(path / n)]
