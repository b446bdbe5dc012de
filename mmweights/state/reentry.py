"""Refuse a save that has interrupted a load or an optimizer's step, as a signal handler does."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from mmweights.errors import CheckpointError
from mmweights.state.live import Live
from mmweights.state.optimizers.record import parameters
from mmweights.state.wrappers import inner_optimizer, leaf_optimizers

_ADVICE = "In a signal handler, set a flag and save from the training loop."
_models_being_loaded: dict[object, list[nn.Module]] = {}  # By a token for each call.


class _RunningStep(NamedTuple):
    """A call of an optimizer's `step` that is on this thread's stack."""

    optimizer: Optimizer
    frame: FrameType
    callee: CodeType  # What it has called.


@contextmanager
def loading(models: list[nn.Module]) -> Iterator[None]:
    """Have saves of these models refused for as long as this block runs."""
    token = object()
    _models_being_loaded[token] = models
    try:
        yield
    finally:
        del _models_being_loaded[token]


def check_not_in_load_or_step(live: Live) -> None:
    """Raise if a load or an optimizer's step has changed only some of what is to be saved."""
    changing = _modules_being_loaded()
    if changing and any(id(module) in changing for _, module in live.names.modules()):
        raise CheckpointError(f"cannot save a model in the middle of its load. {_ADVICE}")
    for step in _running_steps():
        optimizer = step.optimizer
        if any(id(parameter) in live.names.parameters for parameter in parameters(optimizer)):
            if leaf_optimizers(optimizer) == [optimizer] and _is_in_first_closure(step):
                return
            raise CheckpointError(
                f"cannot save in the middle of {type(optimizer).__name__}.step(), where only some "
                f"parameters may have been updated. {_ADVICE}"
            )


def _modules_being_loaded() -> set[int]:
    """Return their ids."""
    ids: set[int] = set()
    for models in list(_models_being_loaded.values()):  # Another thread may begin a load meanwhile.
        for model in models:
            ids.update(map(id, model.modules()))
    return ids


def _running_steps() -> Iterator[_RunningStep]:
    """Yield the steps that are on this thread's stack, the innermost first.

    Step hooks run outside `step`, though inside Accelerate's. So only the optimizer within such a
    wrapper counts.
    """
    callee = sys._getframe()
    while frame := callee.f_back:
        if frame.f_code.co_name == "step" and frame.f_code.co_argcount:
            owner = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(owner, Optimizer) and inner_optimizer(owner) is owner:
                yield _RunningStep(owner, frame, callee.f_code)
        callee = frame


def _is_in_first_closure(step: _RunningStep) -> bool:
    """Return whether a step is running its closure, and has yet to take up any tensor.

    One that calls its closure again, as LBFGS does, has tensors among its variables by then.
    """
    variables = step.frame.f_locals
    is_in_closure = _code_of(variables.get("closure")) is step.callee
    return is_in_closure and not any(isinstance(value, Tensor) for value in variables.values())


def _code_of(function: Any) -> CodeType | None:
    """Return the code that runs when a function, a partial or a callable object is called."""
    while isinstance(function, partial):
        function = function.func
    if callable(function) and not hasattr(function, "__code__"):
        function = function.__call__
    return getattr(function, "__code__", None)
