"""Notice that the weights are no longer those of the step that a loop last reported."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from mmweights.ranks import shards
from mmweights.state import private
from mmweights.state.hidden import gradients, modes
from mmweights.state.live import Live
from mmweights.tensors import layout

_SAMPLED_PARAMETERS = 3
_SAMPLED_VALUES = 16  # Of each.


class _Mark(NamedTuple):
    """What could be seen of the weights at one moment."""

    steps: int  # That the optimizers have taken.
    versions: list[int]
    samples: list[Tensor]
    gradients: list[tuple[int, int] | None]  # Of the sampled parameters: an id and a version.
    modes: list[Any]


class Changes:
    """Compares the weights with how they were at the last `mark`.

    That runs at every step, so it reads counters and a few values, and waits for no GPU.
    """

    def __init__(self, live: Live, parameters: list[Tensor], sampled: list[Tensor]) -> None:
        self._live = live
        self._parameters = parameters
        self._sampled = sampled
        self._watches = gradients.watch(live)
        self._with_modes = list(filter(modes.can_switch, live.stepping.values()))

    @staticmethod
    def of(live: Live) -> "Changes":
        """Begin to watch the live weights, and mark them as they are now."""
        parameters: list[Tensor] = []
        for tree in live.models.values():
            parameters += tree.parameters.values()
        usable = [p for p in parameters if layout.is_copyable(p) and not is_lazy(p)]
        trained = [parameter for parameter in usable if parameter.requires_grad] or usable
        stride = max(len(trained) // _SAMPLED_PARAMETERS, 1)
        changes = Changes(live, parameters, trained[::-stride][:_SAMPLED_PARAMETERS])
        changes.mark()
        return changes

    def _now(self) -> _Mark:
        held = (parameter.grad for parameter in self._sampled)
        return _Mark(
            steps=sum(watch.steps for watch in self._watches),
            versions=list(map(private.version_of, self._parameters)),
            samples=list(map(_sample, self._sampled)),
            gradients=[None if g is None else (id(g), private.version_of(g)) for g in held],
            modes=list(map(modes.present, self._with_modes)),
        )

    def mark(self) -> None:
        self._marked = self._now()

    def have_weights_changed(self) -> bool:
        before = self._marked
        now = self._now()
        if before.steps != now.steps:
            return True
        if before.modes != now.modes:  # A schedule-free eval() is saved with the weights it moved.
            return False
        if not all(map(_are_same, before.samples, now.samples)):
            return True
        touched = {
            id(parameter)
            for parameter, old, new in zip(self._parameters, before.versions, now.versions)
            if old != new
        }
        # If those that were sampled have their values back, an average was swapped in and out.
        return bool(touched) and touched.isdisjoint(map(id, self._sampled))

    def leave_out_later_gradients(self) -> None:
        """Have the next save skip gradients from after the mark, as a resume repeats their step."""
        if self._marked.gradients != self._now().gradients:
            gradients.count_as_used(self._live)


def _sample(parameter: Tensor) -> Tensor:
    """Return a copy of a few values from all over a parameter, without copying the rest."""
    values = shards.local_part(parameter)[0].detach()
    while values.ndim > 1 and values.numel() and not values.is_contiguous():
        values = values[0]
    values = values.reshape(-1)
    return values[:: max(len(values) // _SAMPLED_VALUES, 1)].clone()


def _are_same(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(first.cpu().view(torch.uint8), second.cpu().view(torch.uint8))
