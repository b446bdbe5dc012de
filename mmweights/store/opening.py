"""Choose the checkpoint to read, and go back to the one before while there is damage."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

from mmweights.errors import (
    CheckpointError,
    DamageError,
    ManifestError,
    NoCheckpointError,
    some,
    warn,
)
from mmweights.store.listing import (
    Checkpoint,
    best_first,
    folders_with_checkpoints,
    foreign_files,
    locate,
)
from mmweights.store.reader import Reader
from mmweights.store.retention import standing
from mmweights.store.run import Run
from mmweights.store.url import Location, Url

T = TypeVar("T")
Find = Callable[[Any, int | str | None], list[Checkpoint]]  # Of a path or a URL, and a step.


def open_first(
    path: Location,
    step: int | str | None,
    attempt: Callable[[Reader], T],
    opener: Callable[[Checkpoint], Reader] = lambda checkpoint: Reader(checkpoint.manifest),
    find: Find = locate,
    around: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> tuple[Reader, T]:
    """Run `attempt` on the wanted checkpoint, or the next while it finds damage.

    The caller closes the reader. Each checkpoint is opened and tried within `around`.
    """
    found, problems, tried = find(path, step), list[str](), list[Checkpoint]()
    candidates = _choose(path, found, step)
    while candidates:
        candidate, *candidates = candidates
        with ExitStack() as unless_returned:
            try:
                with around():
                    reader = unless_returned.enter_context(opener(candidate))
                    if candidate.header and reader.manifest.header.id != candidate.header.id:
                        raise DamageError(f"{candidate.location} was replaced as it was opened")
                    result = attempt(reader)
            except ManifestError as error:
                where = "" if str(candidate.location) in str(error) else f"{candidate.location}: "
                raise ManifestError(f"{where}{error}") from None
            except DamageError as error:
                problems.append(str(error))
            else:
                for problem in dict.fromkeys(problems):
                    warn(f"Skipped a damaged checkpoint and used {reader.path}: {problem}")
                unless_returned.pop_all()
                return reader, result
        if any(map(candidate.is_same, found := find(path, "all"))):
            # Damage leaves no trace in sizes and times, and other checkpoints may share the file.
            Run.at(candidate.path.parent).verified.clear()
            tried.append(candidate)
            if step is None and not candidates:  # A long run has more than were looked at.
                candidates = [c for c in standing(found) if not any(map(c.is_same, tried))]
        else:  # Not damage: a writer retired or replaced it meanwhile.
            candidates, problems = _choose(path, found, step), []
    if len(set(problems)) == 1:
        raise DamageError(problems[0])
    raise DamageError(f"no checkpoint in {path} is intact:\n  " + some(problems, "\n  "))


def _choose(path: Location, found: list[Checkpoint], step: int | str | None) -> list[Checkpoint]:
    if not found:
        if isinstance(path, Url):
            raise NoCheckpointError(f"there is no mmweights checkpoint in {path}.")
        others = foreign_files(path)
        hint = f" To load {some(others)}, pass the file's own path." if others else ""
        if below := folders_with_checkpoints(path):
            hint += f" There are some in {some(below)}."
        raise NoCheckpointError(f"there is no mmweights checkpoint in {path}.{hint}")
    if step is None:
        return standing(found)
    unreadable = [c for c in found if not c.header]
    if step == "best":
        # One of the unreadable may have been the best: try them, so that they are reported.
        if chosen := unreadable + best_first(standing(found)):
            return chosen
        raise CheckpointError(
            f"no checkpoint in {path} has a metric, NaN aside; pass metric= to save_flat"
        )
    if len(found) == len(unreadable) == 1 and path == found[0].location:
        return found
    if chosen := [c for c in found if c.step == step]:
        return [c for c in chosen if c is chosen[0] or c.mirror]
    raise CheckpointError(
        f"{path} has no step {step}; it has {some({str(c.step): 0 for c in found})}"
    )
