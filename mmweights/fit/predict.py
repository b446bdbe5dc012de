"""`will_it_fit`: check its arguments, run the trials, and search for the largest batch."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor, nn

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.fit import trial
from mmweights.fit.report import Fit
from mmweights.run import Run
from mmweights.state import generators

_MAX_BATCH_SIZE = 1 << 24
_MAX_GROWTH = 16  # From one try to the next, because samples of that size are made for real.
_TRIES_BEFORE_BISECTING = 6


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
    _check_function(build, "build")
    _check_function(step, "step")
    batch_size = _checked_batch_size(batch_size, samples)
    memory = None if budget is None else int(_number_in_range(budget, "budget", 1, math.inf))
    reserved = int(_number_in_range(reserve, "reserve", 0, 1) * (memory or 0))
    checkpoints_kept = arguments.whole_number(keep, "keep", 1)
    checkpoints_kept += arguments.whole_number(keep_best, "keep_best", 0)
    disk_free = None if path is None else Run(arguments.to_path(path)).free_space()

    def peak_at(size: int) -> int:
        return _run_trial(build, step, samples, size).peak.size

    result = _run_trial(build, step, samples, batch_size)
    largest_batch = None
    if memory is not None and batch_size is not None:
        largest_batch = _largest_batch(peak_at, batch_size, result.peak.size, memory - reserved)
    return Fit(
        device=str(result.peak.device),
        batch_size=batch_size,
        peak=result.peak.size,
        weights=result.peak.by_kind["weights"],
        gradients=result.peak.by_kind["gradients"],
        optimizer=result.peak.by_kind["optimizer"],
        activations=result.peak.by_kind["activations"],
        worst_sample=None if samples is None else result.worst_batch,
        caveats=result.caveats,
        budget=memory,
        reserve=reserved,
        largest_batch=largest_batch,
        checkpoint=result.checkpoint_size,
        # One more is being written, or kept as the spare.
        disk=(checkpoints_kept + 1) * result.checkpoint_size,
        disk_free=disk_free,
    )


def _check_function(value: Any, name: str) -> None:
    if not callable(value) or isinstance(value, nn.Module):
        raise TypeError(f"{name} must be a function; found {type(value).__name__}")


def _checked_batch_size(batch_size: int | None, samples: Any) -> int | None:
    """Return the batch size, which is needed unless `samples` are ready-made batches."""
    if samples is None or callable(samples):
        return arguments.whole_number(batch_size, "batch_size", 1)
    if batch_size is not None:
        raise ValueError("with a batch_size, samples must be a function from a size to batches")
    return None


def _number_in_range(value: Any, name: str, least: float, below: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number; found {value!r}")
    if not least <= float(value) < below:
        raise ValueError(f"{name} must be at least {least} and below {below}; found {value!r}")
    return float(value)


def _run_trial(
    build: Callable[[], Any], step: Callable[..., Any], samples: Any, batch_size: int | None
) -> trial.Trial:
    """Run one trial, and leave the random number generators as they were."""
    restore_generators = generators.plan_globals(generators.capture_globals(), [])
    try:
        batches = [batch_size] if samples is None else _batches(samples, batch_size)
        with arguments.collector_paused():  # When it runs must not decide the peak.
            return trial.run(build, step, batches)
    finally:
        restore_generators()


def _batches(samples: Any, size: int | None) -> list[Any]:
    """Return the batches that the user's `samples` are, or that they make for a size."""
    given = samples(size) if callable(samples) else samples
    if isinstance(given, Tensor | Mapping | str) or not isinstance(given, Iterable):
        raise TypeError(f"samples must give a list of batches; found {type(given).__name__}")
    batches = list(given)
    if not batches:
        raise ValueError("samples gave no batches" + (f" of size {size}" if size else ""))
    return batches


def _largest_batch(peak_at: Callable[[int], int], size: int, peak: int, room: int) -> int:
    """Return the largest batch size whose peak is at most `room`, given the peak at one size.

    Peak memory is nearly linear in the batch size, so each guess follows the line through the
    last two tries. If that does not end the search soon, every other guess bisects.
    """
    largest_fitting = 0
    smallest_failing = _MAX_BATCH_SIZE + 1
    last_size = 0
    last_peak = 0
    tries = 1
    while True:
        if peak <= room:
            largest_fitting = size
        else:
            smallest_failing = size
        if smallest_failing - largest_fitting == 1:
            return largest_fitting
        slope = (peak - last_peak) / (size - last_size)
        if slope > 0 and (tries < _TRIES_BEFORE_BISECTING or tries % 2):
            guess = size + math.floor((room - peak) / slope)
        else:  # Flat, or not a line after all.
            guess = (largest_fitting + smallest_failing) // 2
        last_size = size
        last_peak = peak
        size = max(largest_fitting + 1, min(guess, smallest_failing - 1, size * _MAX_GROWTH))
        if size == 1 and smallest_failing > 2:
            size = 2  # BatchNorm refuses a batch of one, so that is tried last.
        try:
            peak = peak_at(size)
        except ValueError:
            if size > 1:
                raise
            return 0  # The model refuses a batch of one, and two did not fit.
        tries += 1
