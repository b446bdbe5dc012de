"""Choose the checkpoint to read, and go back to the one before while there is damage."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from mmweights.errors import (
    CheckpointError,
    DamageError,
    NoCheckpointError,
    ThinnedError,
    indented,
    join_first_few,
    roll_back_command,
    warn,
)
from mmweights.group import Group
from mmweights.mirror.remote import Mirror
from mmweights.run import places
from mmweights.store import listing
from mmweights.store.checkpoint import (
    Checkpoint,
    best_first,
    better_step_in_mirror,
    diverged,
    finite,
    not_rolled_back,
)
from mmweights.store.directory import KnownDirectory
from mmweights.store.url import Location, Url

T = TypeVar("T")


@dataclass(frozen=True)
class Search:
    """One call's search for a checkpoint. The first rank lists the run, so all choose the same."""

    path: Location
    mirror: Location | None
    step: int | str | None  # A number, "best", or None for the newest.
    group: Group
    takes_nan: bool = False  # Whether one that has diverged will do, though it was not named.
    others: Sequence[Checkpoint] | None = None  # Those of a program that shares the directory.

    def first_intact(self, attempt: Callable[[Checkpoint], T]) -> T:
        """Try the wanted checkpoint, and the next while `attempt` raises DamageError."""
        # Such a program keeps what was rolled back, so the record of that may be far behind.
        listed = self._list(self.step if self.others is None else "all")
        if self.step == "best" and isinstance(self.path, Path) and not self.mirror:
            _require_best_on_disk(self.path, listed)
        candidates = _candidates(self.path, listed, self.step)
        damaged: set[Hashable] = set()
        problems: list[str] = []
        while candidates:
            candidate = candidates.pop(0)
            self._refuse_unnamed_nan(candidate)
            try:
                result = attempt(candidate)
            except DamageError as error:
                problems.append(str(error))
            except CheckpointError as error:
                if isinstance(error, ThinnedError) and _is_full_copy_next(candidate, candidates):
                    continue
                # The cause may be that a better one is damaged.
                error.args += tuple(f"It was tried because {text}" for text in problems[-1:])
                raise
            else:
                self._note_choice(candidate, problems)
                return result
            if not self._is_still_listed(candidate):  # Not damage: a writer took it meanwhile.
                candidates = _candidates(self.path, self._list("all"), self.step)
                problems = []
                continue
            _remember_damage(candidate)
            damaged.add(candidate.identity)
            if self.step is None and not candidates:  # A long run has more than were listed.
                everything = not_rolled_back(self._list("all"))
                candidates = [c for c in everything if c.identity not in damaged]
        if len(set(problems)) == 1:
            raise DamageError(problems[0])
        raise DamageError(f"no checkpoint in {self.path} is intact:", *indented(problems))

    def _list(self, step: int | str | None) -> list[Checkpoint]:
        """Return the checkpoints as the first rank sees them."""
        may_have_own_disk = bool(self.mirror) or isinstance(self.path, Url)

        def look() -> list[Checkpoint] | None:
            if self.group.rank == 0:
                return self._with_others(places.locate(self.path, self.mirror, step))
            if may_have_own_disk or self.others:
                return None
            return places.locate(self.path, None, None)[:1]

        def compare(listings: list[list[Checkpoint] | None]) -> list[Checkpoint]:
            require_shared(self.path, [bool(seen) for seen in listings if seen is not None])
            return listings[0] or []

        return self.group.all_reduce("list the checkpoints", look, compare)

    def _with_others(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """Add the other program's. Of one step, ours comes first."""
        everything = [*checkpoints, *(self.others or ())]
        return sorted(everything, key=lambda checkpoint: -checkpoint.step)

    def _is_still_listed(self, checkpoint: Checkpoint) -> bool:
        run = self.path if isinstance(self.path, Path) else None
        if self.group.broadcast("look again", lambda: places.is_still_there(checkpoint, run)):
            return True
        return checkpoint.is_among(self._list("all"))

    def _is_named(self, checkpoint: Checkpoint) -> bool:
        """Return whether the caller asked for this very checkpoint, by its step or by its path."""
        return isinstance(self.step, int) or self.path in (checkpoint.location, checkpoint.manifest)

    def _refuse_unnamed_nan(self, checkpoint: Checkpoint) -> None:
        is_allowed = self.takes_nan or self._is_named(checkpoint)
        if checkpoint.header and not (checkpoint.header.finite or is_allowed):
            _refuse_if_diverged(checkpoint, not_rolled_back(self._list("all")))

    def _note_choice(self, chosen: Checkpoint, problems: list[str]) -> None:
        location = self.path / chosen.local_name if chosen.local_name else chosen.location
        for problem in dict.fromkeys(problems):
            warn(f"Skipped a damaged checkpoint and used {location}: {problem}")


def require_shared(path: Location, finds_any: list[bool]) -> None:
    """Raise if some ranks find checkpoints at a path, and others find none."""
    if len(set(finds_any)) > 1:
        raise CheckpointError(
            f"{path} is not shared: rank {finds_any.index(True)} finds checkpoints there and "
            f"rank {finds_any.index(False)} finds none. Load from a directory that all ranks share."
        )


def _candidates(
    path: Location, checkpoints: list[Checkpoint], step: int | str | None
) -> list[Checkpoint]:
    """Return the checkpoints that will do for a step, in the order in which to try them."""
    if not checkpoints:
        raise NoCheckpointError(f"there is no mmweights checkpoint in {path}.{_hint(path)}")
    if step is None:
        return not_rolled_back(checkpoints)
    if step == "best":
        return _by_metric(path, checkpoints)
    first = checkpoints[0]
    if len(checkpoints) == 1 and not first.header and path == first.location:
        return [first]  # Its damage is the thing to report, and not that its step is unknown.
    of_step = [checkpoint for checkpoint in not_rolled_back(checkpoints) if checkpoint.step == step]
    of_step = of_step or [checkpoint for checkpoint in checkpoints if checkpoint.step == step]
    if of_step:
        # An earlier save of the step is no stand-in, unless it is in the other place.
        return [of_step[0], *(copy for copy in of_step[1:] if copy.mirror or of_step[0].mirror)]
    steps = dict.fromkeys(str(checkpoint.step) for checkpoint in checkpoints)
    raise CheckpointError(f"{path} has no step {step}; it has {join_first_few(steps)}")


def _remember_damage(checkpoint: Checkpoint) -> None:
    """Let this process's later saves know that a checkpoint is damaged."""
    # Damage leaves no trace in sizes and times, and other checkpoints may share the file.
    KnownDirectory.at(checkpoint.path.parent).verified.forget_all()
    if checkpoint.mirror and checkpoint.id and not checkpoint.local_name:
        # It then blocks no save, and is sent again if the disk has it.
        Mirror.at(checkpoint.mirror).damaged.add(checkpoint.id)


def _is_full_copy_next(thinned: Checkpoint, candidates: list[Checkpoint]) -> bool:
    """Return whether the next candidate is the same save in a place that kept its optimizer."""
    return any(copy.id == thinned.id and not copy.is_thinned for copy in candidates[:1])


def _hint(path: Location) -> str:
    """Say what somebody who found no checkpoint at a path may have meant."""
    hint = ""
    if isinstance(path, Url):
        return hint
    if files := listing.foreign_files(path):
        hint += f" To load {join_first_few(files)}, pass the file's own path."
    if folders := listing.folders_with_checkpoints(path):
        hint += f" Did you mean a folder in it: {join_first_few(folders)}?"
    return hint


def _require_best_on_disk(path: Path, checkpoints: list[Checkpoint]) -> None:
    """Raise if a run was resumed from its mirror, and left its best checkpoint there."""
    step = better_step_in_mirror(not_rolled_back(checkpoints))
    if step is not None:
        raise CheckpointError(
            f"the best checkpoint of {path} is step {step}, which is only in the run's mirror. "
            "Pass the mirror in place of the run, or name a step that is here."
        )


def _by_metric(path: Location, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    loadable = not_rolled_back(checkpoints)
    # One that is unreadable may have been the best. Those are tried, so that they are reported.
    unreadable = [checkpoint for checkpoint in checkpoints if not checkpoint.header]
    if ranked := unreadable + best_first(loadable):
        return ranked
    for checkpoint in loadable:
        if checkpoint.header and checkpoint.header.metric is not None:
            _refuse_if_diverged(checkpoint, loadable)
    raise CheckpointError(
        f"no checkpoint in {path} has a metric, NaN aside; pass metric= to save_flat"
    )


def _refuse_if_diverged(checkpoint: Checkpoint, checkpoints: list[Checkpoint]) -> None:
    if not checkpoint.is_among(list(diverged(checkpoints))):
        return
    problem = f"the parameters of {checkpoint.location} hold NaN or infinity."
    anyway = f"To read it all the same, name its step: step={checkpoint.step}."
    finite_steps = [other.step for other in finite(checkpoints) if other.step < checkpoint.step]
    if not finite_steps:
        raise CheckpointError(f"{problem} The run has no finite step before it. {anyway}")
    last = max(finite_steps)
    mirror = next((other.mirror for other in checkpoints if other.mirror), None)
    raise CheckpointError(
        f"{problem} The last finite step is {last}. Load that with step={last}, or go back to it "
        f"for good with `{roll_back_command(mirror, last)}`. {anyway}"
    )
