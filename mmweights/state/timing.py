"""Notice a save that has interrupted a load or an optimizer's step, as a signal handler does."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from torch import nn
from torch.optim import Optimizer

from mmweights.errors import CheckpointError, warn
from mmweights.state.handlers.optimizer_record import parameters
from mmweights.state.live import Live
from mmweights.state.wrappers import inner_optimizer

_ADVICE = "In a signal handler, set a flag and save from the training loop."
_loading: dict[object, list[nn.Module]] = {}


@contextmanager
def loading(models: list[nn.Module]) -> Iterator[None]:
    _loading[call := object()] = models
    try:
        yield
    finally:
        del _loading[call]


def require_rest(live: Live) -> None:
    changing = {id(m) for models in [*_loading.values()] for top in models for m in top.modules()}
    if changing and any(id(module) in changing for _, module in live.names.modules()):
        raise CheckpointError(f"cannot save a model in the middle of its load. {_ADVICE}")
    for optimizer in _stepping():
        if any(id(parameter) in live.names.parameters for parameter in parameters(optimizer)):
            warn(
                f"This save is in the middle of {type(optimizer).__name__}.step(), so only some "
                f"parameters may have been updated. {_ADVICE}"
            )
            return


def _stepping() -> Iterator[Optimizer]:
    """By this thread's stack. Step hooks run outside `step`, though inside Accelerate's."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "step" and frame.f_code.co_argcount:
            owner = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(owner, Optimizer) and inner_optimizer(owner) is owner:
                yield owner
        frame = frame.f_back
