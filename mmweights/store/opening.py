"""Choose the checkpoint to read, and go back to the one before while there is damage."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

from mmweights.errors import (
    CheckpointError,
    DamageError,
    ManifestError,
    NoCheckpointError,
    indented,
    join_first_few,
    roll_back_command,
    warn,
)
from mmweights.store.listing import (
    Checkpoint,
    best_first,
    diverged,
    folders_with_checkpoints,
    foreign_files,
    locate,
)
from mmweights.store.reader import Reader
from mmweights.store.retention import not_rolled_back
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
    takes_nan: bool = False,
) -> tuple[Reader, T]:
    """Run `attempt` on the wanted checkpoint, or the next while it finds damage.

    The caller closes the reader. Each checkpoint is opened and tried within `around`. One that has
    diverged is refused, unless the caller named it or `takes_nan`.
    """
    found, problems, tried = find(path, step), list[str](), list[Checkpoint]()
    candidates = _choose(path, found, step)
    while candidates:
        candidate, *candidates = candidates
        is_named = isinstance(step, int) or path in (candidate.location, candidate.manifest)
        if candidate.header and not (candidate.header.finite or is_named or takes_nan):
            refuse_if_diverged(candidate, not_rolled_back(find(path, "all")))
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
                candidates = [c for c in not_rolled_back(found) if not any(map(c.is_same, tried))]
        else:  # Not damage: a writer retired or replaced it meanwhile.
            candidates, problems = _choose(path, found, step), []
    if len(set(problems)) == 1:
        raise DamageError(problems[0])
    raise DamageError(f"no checkpoint in {path} is intact:", *indented(problems))


def refuse_if_diverged(checkpoint: Checkpoint, found: list[Checkpoint]) -> None:
    if not any(map(checkpoint.is_same, diverged(found))):
        return
    problem = f"the parameters of {checkpoint.location} hold NaN or infinity."
    anyway = f"To read it all the same, name its step: step={checkpoint.step}."
    finite = [c for c in found if c.header and c.header.finite and c.step < checkpoint.step]
    if not finite:
        raise CheckpointError(f"{problem} The run has no finite step before it. {anyway}")
    last = finite[0].step
    mirror = next((c.mirror for c in found if c.mirror), None)
    raise CheckpointError(
        f"{problem} The last finite step is {last}. Load that with step={last}, or go back to it "
        f"for good with `{roll_back_command(mirror, last)}`. {anyway}"
    )


def _choose(path: Location, found: list[Checkpoint], step: int | str | None) -> list[Checkpoint]:
    if not found:
        if isinstance(path, Url):
            raise NoCheckpointError(f"there is no mmweights checkpoint in {path}.")
        others = foreign_files(path)
        hint = f" To load {join_first_few(others)}, pass the file's own path." if others else ""
        if below := folders_with_checkpoints(path):
            hint += f" There are some in {join_first_few(below)}."
        raise NoCheckpointError(f"there is no mmweights checkpoint in {path}.{hint}")
    if step is None:
        return not_rolled_back(found)
    unreadable = [c for c in found if not c.header]
    if step == "best":
        # One of the unreadable may have been the best: try them, so that they are reported.
        if chosen := unreadable + best_first(not_rolled_back(found)):
            return chosen
        for checkpoint in not_rolled_back(found):
            if checkpoint.header and checkpoint.header.metric is not None:
                refuse_if_diverged(checkpoint, not_rolled_back(found))
        raise CheckpointError(
            f"no checkpoint in {path} has a metric, NaN aside; pass metric= to save_flat"
        )
    if len(found) == len(unreadable) == 1 and path == found[0].location:
        return found
    if chosen := [c for c in found if c.step == step]:
        return [c for c in chosen if c is chosen[0] or c.mirror]
    raise CheckpointError(
        f"{path} has no step {step}; it has {join_first_few({str(c.step): 0 for c in found})}"
    )
