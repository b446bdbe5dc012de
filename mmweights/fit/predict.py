"""will_it_fit, and its search for the largest batch."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, get_args

from torch import Tensor, nn

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.fit import trial
from mmweights.fit.ledger import Kind
from mmweights.fit.report import Fit
from mmweights.state import generators
from mmweights.store import fs

_MOST_BATCH = 1 << 24
_MOST_GROWTH = 16  # From one try to the next, because samples of that size are made for real.


def will_it_fit(
    build: Callable[[], tuple[Any, ...]],
    step: Callable[..., Any],
    batch_size: int | None = None,
    *,
    samples: Iterable[Any] | Callable[[int], Iterable[Any]] | None = None,
    budget: float | None = None,
    reserve: float = 0.1,
    keep: int = 3,
    keep_best: int = 1,
    path: StrPath | None = None,
) -> Fit:
    """Predict the memory and the disk that training needs, without allocating either.

    Args:
        build: Makes and returns `(model, opt)` or `(model, opt, extra)`, as `save_flat` takes them.
        step: Does one whole update. It gets what `build` returned, then the batch size or a sample.
        batch_size: The batch size to report on.
        samples: Real batches, or a function from a batch size to some. The worst is reported.
        budget: The device's memory in bytes. With a `batch_size`, the largest batch is found.
        reserve: The fraction of the budget to leave for what is not a tensor.
        keep: As for `save_flat`.
        keep_best: As for `save_flat`. Pass 0 if the run has no metric.
        path: The run directory, to compare the disk needed with the space that is free there.
    """
    for name, function in (("build", build), ("step", step)):
        if not callable(function) or isinstance(function, nn.Module):
            raise TypeError(f"{name} must be a function; found {type(function).__name__}")
    if samples is None or callable(samples):
        batch_size = arguments.whole_number(batch_size, "batch_size", 1)
    elif batch_size is not None:
        raise ValueError("with a batch_size, samples must be a function from a size to batches")
    total = None if budget is None else int(_number(budget, "budget", 1, math.inf))
    reserved = int(_number(reserve, "reserve", 0, 1) * (total or 0))
    kept = arguments.whole_number(keep, "keep", 1)
    kept += arguments.whole_number(keep_best, "keep_best", 0)
    free = None if path is None else _free_space(path)

    def attempt(size: int | None) -> trial.Trial:
        restore_generators = generators.plan_globals(generators.capture_globals(), [])
        try:
            batches = [size] if samples is None else _batches(samples, size)
            with arguments.collector_paused():  # When it runs must not decide the peak.
                return trial.run(build, step, batches)
        finally:
            restore_generators()

    found, largest = attempt(batch_size), None
    if total is not None and batch_size is not None:
        largest = _largest(
            lambda size: attempt(size).peak, batch_size, found.peak, total - reserved
        )
    return Fit(
        device=str(found.device),
        batch_size=batch_size,
        peak=found.peak,
        **{part: found.split[part] for part in get_args(Kind)},
        worst_sample=None if samples is None else found.worst,
        caveats=found.caveats,
        budget=total,
        reserve=reserved,
        largest_batch=largest,
        checkpoint=found.checkpoint,
        disk=(kept + 1) * found.checkpoint,  # One more is being written, or kept as the spare.
        disk_free=free,
    )


def _number(value: Any, name: str, least: float, below: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number; found {value!r}")
    if not least <= float(value) < below:
        raise ValueError(f"{name} must be at least {least} and below {below}; found {value!r}")
    return float(value)


def _batches(samples: Any, size: int | None) -> list[Any]:
    given = samples(size) if callable(samples) else samples
    if isinstance(given, Tensor | Mapping | str) or not isinstance(given, Iterable):
        raise TypeError(f"samples must give a list of batches; found {type(given).__name__}")
    if not (batches := list(given)):
        raise ValueError("samples gave no batches" + (f" of size {size}" if size else ""))
    return batches


def _free_space(path: StrPath) -> int:
    run = arguments.to_path(path).absolute()
    return fs.free_space(next(p for p in (run, *run.parents) if os.path.exists(p)))


def _largest(peak_at: Callable[[int], int], size: int, peak: int, room: int) -> int:
    """Peak memory is nearly linear in the batch size, so follow the line through the last tries."""
    fitting, failing = 0, _MOST_BATCH + 1
    before, tries = (0, 0), 1
    while True:
        fitting, failing = (size, failing) if peak <= room else (fitting, size)
        if failing - fitting == 1:
            return fitting
        slope = (peak - before[1]) / (size - before[0])
        if slope > 0 and (tries < 6 or tries % 2):
            guess = size + math.floor((room - peak) / slope)
        else:  # Flat, or not a line after all.
            guess = (fitting + failing) // 2
        before, tries = (size, peak), tries + 1
        size = max(fitting + 1, min(guess, failing - 1, size * _MOST_GROWTH))
        if size == 1 and failing > 2:
            size = 2
        try:
            peak = peak_at(size)
        except ValueError:
            if size > 1:
                raise
            return 0  # BatchNorm refuses a batch of one, and two did not fit.
