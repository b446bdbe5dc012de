"""Find the checkpoints of a run, and choose the one to read."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from math import isnan
from pathlib import Path
from typing import Any, TypeVar

from mmweights.errors import CheckpointError, DamageError, NoCheckpointError, some, warn
from mmweights.format import manifest as codec
from mmweights.format.records import DATA_FILE, MANIFEST, Header
from mmweights.store import fs, known
from mmweights.store.reader import Reader, read_head, read_header

T = TypeVar("T")
_STEP_NAME = re.compile(r"step-([0-9]{1,19})")
# Copying tools write under a longer name first, such as .manifest.msgpack.Xa91bc.
_OURS_IN_TRANSIT = re.compile(f"{re.escape(MANIFEST)}|{DATA_FILE.pattern}")
_FOREIGN = (".pt", ".pth", ".ckpt", ".safetensors", "pytorch_model.bin")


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
    return [n for n in fs.list_directory(path) if n.endswith(_FOREIGN) and fs.is_file(path / n)]


def _choose(path: Path, found: list[Checkpoint], step: int | str | None) -> list[Checkpoint]:
    if not found:
        others = foreign_files(path)
        hint = f" To use {some(others)}, run: mmweights convert SRC DST" if others else ""
        raise NoCheckpointError(f"there is no mmweights checkpoint in {path}.{hint}")
    if step is None:
        return found
    unreadable = [c for c in found if not c.header]
    if step == "best":
        # One of the unreadable may have been the best: try them, so that they are reported.
        if chosen := unreadable + best_first(found):
            return chosen
        raise CheckpointError(
            f"no checkpoint in {path} has a metric, NaN aside; pass metric= to save_flat"
        )
    if len(found) == len(unreadable) == 1 and path == found[0].path:
        return found
    if chosen := [c for c in found if c.step == step]:
        return chosen[:1]
    raise CheckpointError(f"{path} has no step {step}; it has {some(str(c.step) for c in found)}")


def _alone(action: Callable[[], Any]) -> Any:
    return action()


def open_first(
    path: Path,
    step: int | str | None,
    attempt: Callable[[Reader], T],
    io: str = "auto",
    lead: Callable[[Callable[[], Any]], Any] = _alone,
    each: Callable[[Callable[[], Any]], Any] = _alone,
) -> tuple[Reader, T]:
    """Run `attempt` on the wanted checkpoint, falling back while it finds damage.

    The caller closes the reader. Across ranks, `lead` runs an action on one rank and shares the
    outcome, and `each` runs it on all and shares any error.
    """
    found = lead(lambda: locate(path))
    while True:
        problems: list[str] = []
        for candidate in lead(lambda: _choose(path, found, step)):  # noqa: B023
            try:
                opened = _try(candidate, attempt, io, each)
            except DamageError as error:
                where = str(candidate.path)
                problems.append(str(error) if where in str(error) else f"{where}: {error}")
                found = lead(lambda: locate(path))
                if not any(map(candidate.is_same, found)):
                    break  # Not damage: a writer retired or replaced it meanwhile.
                known.doubt_all()
                continue
            try:
                for problem in problems:
                    warn(f"Skipped a damaged checkpoint and used {candidate.path}: {problem}")
            except BaseException:
                opened[0].close()
                raise
            return opened
        else:
            if len(problems) == 1:
                raise DamageError(problems[0])
            raise DamageError(f"no checkpoint in {path} is intact:\n  " + some(problems, "\n  "))


def _try(
    candidate: Checkpoint,
    attempt: Callable[[Reader], T],
    io: str,
    each: Callable[[Callable[[], Any]], Any],
) -> tuple[Reader, T]:
    readers: list[Reader] = []

    def both() -> tuple[Reader, T]:
        readers.append(reader := Reader(candidate.manifest, io))
        if candidate.header and reader.manifest.header.id != candidate.header.id:
            raise DamageError(f"{candidate.path} was replaced while it was being opened")
        return reader, attempt(reader)

    try:
        return each(both)  # type: ignore[no-any-return]
    except BaseException:
        for reader in readers:
            reader.close()
        raise
