"""Refuse a save that has interrupted a load or an optimizer's step, as a signal handler does."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mmweights.errors import CheckpointError
from mmweights.state.live import Live
from mmweights.state.optimizers.record import parameters
from mmweights.state.wrappers import inner_optimizer, leaf_optimizers

_ADVICE = "In a signal handler, set a flag and save from the training loop."
_loading: dict[object, list[nn.Module]] = {}


@contextmanager
def loading(models: list[nn.Module]) -> Iterator[None]:
    _loading[call := object()] = models
    try:
        yield
    finally:
        del _loading[call]


def check_not_in_load_or_step(live: Live) -> None:
    changing = {id(m) for models in [*_loading.values()] for top in models for m in top.modules()}
    if changing and any(id(module) in changing for _, module in live.names.modules()):
        raise CheckpointError(f"cannot save a model in the middle of its load. {_ADVICE}")
    for optimizer, frame, callee in _stepping():
        if any(id(parameter) in live.names.parameters for parameter in parameters(optimizer)):
            if leaf_optimizers(optimizer) == [optimizer] and _is_in_first_closure(frame, callee):
                return
            raise CheckpointError(
                f"cannot save in the middle of {type(optimizer).__name__}.step(), where only some "
                f"parameters may have been updated. {_ADVICE}"
            )


def _stepping() -> Iterator[tuple[Optimizer, FrameType, CodeType]]:
    """Yield each optimizer whose `step` is on this thread's stack, its frame, and what that called.

    The innermost comes first. Step hooks run outside `step`, though inside Accelerate's.
    """
    callee = sys._getframe()
    while frame := callee.f_back:
        if frame.f_code.co_name == "step" and frame.f_code.co_argcount:
            owner = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(owner, Optimizer) and inner_optimizer(owner) is owner:
                yield owner, frame, callee.f_code
        callee = frame


def _is_in_first_closure(step: FrameType, callee: CodeType) -> bool:
    """Return whether a step is running its closure, and has yet to take up any tensor.

    One that calls its closure again, as LBFGS does, has tensors among its variables by then.
    """
    variables = step.f_locals
    is_in_closure = _code_of(variables.get("closure")) is callee
    return is_in_closure and not any(isinstance(value, Tensor) for value in variables.values())


def _code_of(function: Any) -> CodeType | None:
    while isinstance(function, partial):
        function = function.func
    if callable(function) and not hasattr(function, "__code__"):
        function = function.__call__
    return getattr(function, "__code__", None)
