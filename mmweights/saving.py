"""save_flat and save."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from torch import Tensor

from mmweights import arguments
from mmweights.arguments import Models, StrPath
from mmweights.state import capture
from mmweights.state.team import lone_writer
from mmweights.state.write import Options, write
from mmweights.store import background
from mmweights.store.slot import Request, RunSlot, Slot
from mmweights.store.windows import Progress


@dataclass(frozen=True)
class Saved:
    """A checkpoint that is durable, or will be once `wait` returns."""

    path: Path
    step: int
    _job: background.Job | None = field(default=None, repr=False, compare=False)

    def wait(self) -> None:
        """Wait for a background save, and raise its error if it failed."""
        if self._job:
            self._job.wait()


def save_flat(
    model: Models,
    opt: Any = None,
    path: StrPath = "checkpoints",
    *,
    step: int | None = None,
    extra: Mapping[str, Any] | None = None,
    keep: int | None = 3,
    metric: SupportsFloat | None = None,
    mode: Literal["min", "max"] = "min",
    keep_best: int = 1,
    overwrite: bool = False,
    blocking: bool = True,
    overlap: bool = False,
    group: Any = None,
    share: bool = True,
    io: Literal["auto", "mmap", "plain"] = "auto",
    progress: Progress | None = None,
) -> Saved:
    """Add a checkpoint of a model, its optimizer and the random number generators to a run.

    Args:
        model: A module, or a dict or list of them.
        opt: An optimizer, or a dict or list of them.
        path: The run directory, which is made if need be.
        step: Steps completed. By default, the newest checkpoint's plus one.
        extra: Plain values, generators, and objects with `state_dict` and `load_state_dict`.
        keep: How many of the newest checkpoints stay. None keeps all.
        metric: This checkpoint's score.
        mode: Whether a lower or a higher metric is better.
        keep_best: How many of the best checkpoints stay besides.
        overwrite: Allow a step below the newest, and drop the later checkpoints.
        blocking: If false, return once the bytes are copied, and commit in the background.
        overlap: With `blocking=False`, return at once, and copy parameters and optimizer state
            beside the next forward and backward. The optimizer's next step waits for the copy.
        group: A process group whose ranks all make this call.
        share: Hard-link frozen tensors that have not changed since the last checkpoint.
        io: Map the files, write them with plain calls, or choose by filesystem.
        progress: Called with the bytes done and the bytes in all, from any thread.
    """

    def check() -> tuple[Path, Request, Options]:
        request = Request(
            step=None if step is None else arguments.whole_number(step, "step", 0),
            metric=_score(metric),
            mode=arguments.one_of(mode, "mode", "min", "max"),
            keep=None if keep is None else arguments.whole_number(keep, "keep", 1),
            keep_best=arguments.whole_number(keep_best, "keep_best", 0),
            overwrite=arguments.flag(overwrite, "overwrite"),
            with_optimizer=opt is not None,
        )
        options = Options(
            arguments.flag(blocking, "blocking"),
            arguments.flag(overlap, "overlap"),
            arguments.flag(share, "share"),
            arguments.io_mode(io),
            arguments.reporter(progress),
        )
        if overlap and blocking:
            raise ValueError("overlap=True needs blocking=False")
        return arguments.to_path(path), request, options

    team = arguments.team_for(model, group)
    team.settle(None)
    run, request, options = team.each(check)  # One rank's mistake must not leave the rest waiting.
    where = run.absolute()  # A background save must not follow a later chdir.

    def gather() -> capture.Snapshot:
        return capture.of_training(model, opt, extra, options.overlap)

    def claim(snapshot: capture.Snapshot) -> Slot:
        writer = lone_writer(os.path.realpath(where)) if team.size == 1 else None
        return RunSlot(where, replace(request, model=snapshot.fingerprint(), writer=writer))

    team.settle(where)
    with arguments.collector_paused():
        name, saved_step, job = write(
            where, gather, claim, options, team, (request.step, blocking, overlap)
        )
    return Saved(run / name, saved_step or 0, job)


def save(
    tree: Any,
    path: StrPath,
    *,
    io: Literal["auto", "mmap", "plain"] = "auto",
    progress: Progress | None = None,
) -> None:
    """Save nested tensors and plain values as the directory `path`, replacing it atomically."""
    target = Path(os.path.realpath(arguments.to_path(path)))
    options = Options(io=arguments.io_mode(io), progress=arguments.reporter(progress))
    background.settle(target)
    with arguments.collector_paused():
        write(target.parent, lambda: capture.of_tree(tree), lambda _: Slot(target), options)


def _score(metric: Any) -> float | None:
    if metric is None:
        return None
    if isinstance(metric, Tensor) and metric.numel() == 1:
        return float(metric.detach())
    if isinstance(metric, Tensor | str | bytes) or not hasattr(metric, "__float__"):
        raise TypeError(f"metric must be a number or a scalar tensor; found {metric!r}")
    return float(metric)
