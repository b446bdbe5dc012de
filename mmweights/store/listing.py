"""Find the checkpoints on a disk, and tell their files from those of other programs."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from mmweights.errors import CheckpointError, DamageError
from mmweights.format import magic
from mmweights.format.manifest import decode_header
from mmweights.format.records import DATA_FILE, MANIFEST, Header, Rollback
from mmweights.store import fs, rollbacks
from mmweights.store.checkpoint import (
    RECENT,
    STEP_NAME,
    Checkpoint,
    newest_first,
    rolled_back,
    with_marks,
)
from mmweights.store.manifests import aliases_in, read_head

RETIRED = ".retired"  # Marks a directory that was a checkpoint, and could not go at once.

# Copying tools write under a longer name first, such as .manifest.msgpack.Xa91bc.
# What macOS and Windows keep beside a file, as ._NAME or NAME:Zone.Identifier, is not that.
_OURS_IN_TRANSIT = re.compile(rf"(?!\._)[^:]*({re.escape(MANIFEST)}|{DATA_FILE.pattern})[^:]*")


def is_ours(name: str) -> bool:
    """Return whether a file's name shows that mmweights wrote it."""
    return name == MANIFEST or DATA_FILE.fullmatch(name) is not None


def is_checkpoint(directory: Path) -> bool:
    return any(map(is_ours, fs.list_directory(directory)))


def looks_copied(names: Iterable[str]) -> bool:
    """Return whether a directory with these files looks like a checkpoint, or a part of one."""
    return any(map(_OURS_IN_TRANSIT.fullmatch, names))


def own_files(directory: Path) -> dict[str, str]:
    """Return what mmweights wrote in a directory, each with the name that `is_ours` would know.

    The two differ for a file with an alias, such as model.safetensors.
    """
    names = fs.list_directory(directory)
    files = {name: name for name in names if is_ours(name)}
    if len(files) == len(names):
        return files
    aliases = aliases_in(directory / (MANIFEST if MANIFEST in files else RETIRED))
    real_directory = Path(os.path.realpath(directory))
    for alias, name in aliases.items():
        folder = (real_directory / alias).parent
        is_behind_link = os.path.realpath(folder) != str(folder)  # A link could lead anywhere.
        if not is_behind_link and fs.is_file(directory / alias):
            files[alias] = name
    return files


def locate(path: Path, step: int | str | None = "all") -> list[Checkpoint]:
    """Return what a path stands for: a run's checkpoints, newest first, or the one that it names.

    With a number or None for `step`, the older checkpoints of a long run may be left out.
    """
    if fs.stat(path) is None:
        _require_usable_parents(path)
        return []
    if not fs.is_directory(path):
        return [_from_manifest_file(path)]
    if is_checkpoint(path):
        return [_from_directory(path, 0)]
    checkpoints = scan(path) if isinstance(step, str) else recent(path, step)
    if isinstance(step, int) and all(checkpoint.step != step for checkpoint in checkpoints):
        checkpoints = scan(path)
    if checkpoints:
        return checkpoints
    # A run whose checkpoints have all been renamed is not a fresh start.
    renamed = [folder for folder, names in _folders(path) if MANIFEST in names]
    return newest_first([_from_directory(folder, 0) for folder in renamed])


def _require_usable_parents(path: Path) -> None:
    for part in (path, *path.parents):
        if fs.stat(part, follow=False) and not fs.stat(part):
            raise CheckpointError(f"{path} leads through a broken symbolic link")
    for parent in path.parents:
        if fs.is_file(parent):
            raise CheckpointError(f"{path} leads through {parent}, which is a file")


def scan(run: Path) -> list[Checkpoint]:
    """Return the checkpoints of a run, newest first, damaged ones included."""
    names, marks = _steps_and_marks(run)
    return _in_order([_examine(run / name, step) for step, name in names], marks)


def recent(run: Path, step: int | None = None) -> list[Checkpoint]:
    """Return what `scan` does, but of a long run only the newest and the one named for `step`."""
    names, marks = _steps_and_marks(run)
    wanted = names[:RECENT] + [(number, name) for number, name in names[RECENT:] if number == step]
    checkpoints = []
    for number, name in wanted:
        if checkpoint := _examine(run / name, number):
            if checkpoint.step != number:
                return scan(run)  # Somebody has renamed checkpoints, so names tell nothing.
            checkpoints.append(checkpoint)
    checkpoints = _in_order(checkpoints, marks)
    has_readable = any(c.header and c.step != step for c in checkpoints)
    # A Trainer's run keeps what was rolled back, and an older one has no marks to say so.
    is_trainers = any(c.header and c.header.prefix != "step" for c in checkpoints)
    if len(names) > RECENT and (is_trainers or not has_readable or rolled_back(checkpoints)):
        return scan(run)
    return checkpoints


def _in_order(
    examined: Iterable[Checkpoint | None], marks: frozenset[Rollback]
) -> list[Checkpoint]:
    return with_marks(newest_first([checkpoint for checkpoint in examined if checkpoint]), marks)


class History:
    """Scans one run again and again, and reads its older checkpoints only once."""

    def __init__(self) -> None:
        self._seen: dict[str, Checkpoint | None] = {}

    def scan(self, run: Path) -> list[Checkpoint]:
        names, marks = _steps_and_marks(run)
        seen = {name: _examine(run / name, step) for step, name in names[:RECENT]}
        # A save that replaces an older step drops all later ones, or leaves them rolled back.
        is_continued = any(self._saw(name, checkpoint) for name, checkpoint in seen.items())
        has_gone_back = bool(rolled_back(_in_order(seen.values(), marks)))
        known = self._seen if is_continued and not has_gone_back else {}
        for step, name in names[RECENT:]:
            seen[name] = known[name] if name in known else _examine(run / name, step)
        self._seen = seen
        return _in_order(seen.values(), marks)

    def forget(self, checkpoint: Path) -> None:
        """Have the next scan read a checkpoint again, however old it is."""
        self._seen.pop(checkpoint.name, None)

    def _saw(self, name: str, checkpoint: Checkpoint | None) -> bool:
        before = self._seen.get(name)
        return bool(before and checkpoint and before.identity == checkpoint.identity)


def has_same_header(manifest: Path, checkpoint: Checkpoint) -> bool:
    """Return whether a manifest is still as a scan found it for this checkpoint."""
    if not fs.stat(manifest):
        return not checkpoint.header and fs.is_directory(manifest.parent)
    header = _header_if_readable(manifest)
    if not header:
        return not checkpoint.header
    return (header.id, header.thinned) == (checkpoint.id, checkpoint.is_thinned)


def _steps_and_marks(run: Path) -> tuple[list[tuple[int, str]], frozenset[Rollback]]:
    """Return the names of a run's steps, each after its number and highest first, and its marks."""
    names = fs.list_directory(run)
    matches = map(STEP_NAME.fullmatch, names)
    steps = sorted([(int(match[1]), match[0]) for match in matches if match], reverse=True)
    return steps, rollbacks.marked(names)


def _examine(directory: Path, step: int) -> Checkpoint | None:
    """Return the checkpoint in a directory with a step's name, if there is one."""
    try:
        names = fs.list_directory(directory)
    except PermissionError:
        return Checkpoint(directory / MANIFEST, step, None)
    if RETIRED in names and MANIFEST not in names:
        return None  # Retention leaves this of a checkpoint that other people put files in.
    has_our_prefix = directory.name.startswith("step")
    if not names and not fs.is_file(directory) and has_our_prefix:
        return Checkpoint(directory / MANIFEST, step, None, is_empty=True)
    if not looks_copied(names):
        return None
    checkpoint = _from_directory(directory, step)
    if checkpoint.header and checkpoint.header.prefix == "step" and not has_our_prefix:
        return None  # One that was renamed to checkpoint-N has left the run, as under any name.
    return checkpoint


def _from_directory(directory: Path, step: int) -> Checkpoint:
    """Read a checkpoint's header. `step` counts if that cannot be read, or has no step."""
    is_link = not fs.is_directory(directory, follow=False)
    header = _header_if_readable(directory / MANIFEST)
    if header and header.step is not None:
        step = header.step
    return Checkpoint(directory / MANIFEST, step, header, is_link)


def _from_manifest_file(path: Path) -> Checkpoint:
    try:
        header = decode_header(read_head(path), str(path))
    except DamageError as error:
        raise CheckpointError(str(error)) from None
    return Checkpoint(path, header.step or 0, header)


def _header_if_readable(manifest: Path) -> Header | None:
    try:
        return decode_header(read_head(manifest), str(manifest))
    except (DamageError, PermissionError):
        return None


def half_retired(run: Path, names: list[str]) -> Iterator[Path]:
    """Yield checkpoints that were being deleted where they stood. They are among the oldest."""
    for name in islice(filter(STEP_NAME.fullmatch, names), RECENT):
        if os.path.lexists(f"{run}/{name}/{RETIRED}") and not os.path.islink(run / name):
            inside = fs.list_directory(run / name)
            if MANIFEST not in inside and (inside == [RETIRED] or own_files(run / name)):
                yield run / name


def _folders(path: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield what is visible in a directory and may be read, with the names in each."""
    for name in fs.list_directory(path):
        if not name.startswith("."):
            with suppress(PermissionError):  # Such as lost+found.
                yield path / name, fs.list_directory(path / name)


def trees(path: Path) -> list[Checkpoint]:
    """Return what `save` or the Lightning plugin has written in a folder, newest first."""
    folders = [folder for folder, names in _folders(path) if any(map(is_ours, names))]
    checkpoints = [_from_directory(folder, 0) for folder in folders]
    checkpoints = [checkpoint for checkpoint in checkpoints if not checkpoint.is_link]
    return sorted(checkpoints, key=lambda c: c.header.time if c.header else 0, reverse=True)


def folders_with_checkpoints(path: Path) -> list[str]:
    """Return the folders in a directory that somebody who finds no checkpoint may have meant."""

    def is_promising(name: str) -> bool:
        return bool(STEP_NAME.fullmatch(name)) or name.endswith(magic.OTHER_SUFFIXES)

    result = []
    for folder, names in _folders(path):
        is_step = STEP_NAME.fullmatch(folder.name)
        if any(name.endswith(".distcp") or (is_promising(name) and not is_step) for name in names):
            result.append(folder.name)
    return result


def foreign_files(path: Path) -> list[str]:
    """Return the files in a directory that look like checkpoints in other formats."""
    names = [name for name in fs.list_directory(path) if name.endswith(magic.OTHER_SUFFIXES)]
    return [name for name in names if fs.is_file(path / name)]
