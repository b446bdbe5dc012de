"""Choose the device on which somebody's load_state_dict gets each saved tensor.

It may keep a tensor just as it comes, so that has to be where its own tensor was.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mmweights.format.records import TensorInfo
from mmweights.state.plan import LoadContext
from mmweights.tensors.loader import CPU


class Homes:
    """A function that gives the device for each row of one object's saved state.

    `live_tensors` pairs rows with the tensors that the object has in their places now. It is called
    only if a row is asked for and an accelerator is in use.
    """

    def __init__(
        self, load: LoadContext, live_tensors: Callable[[], Iterable[tuple[int, Tensor]]]
    ) -> None:
        self._load = load
        self._live_tensors = live_tensors

    def __call__(self, row: int) -> torch.device:
        info = self._load.loader.info(row)
        moves = self._load.weights.moves(self._load.loader.info)
        model_accelerators = [device for device in moves.values() if device != CPU]
        if not (model_accelerators or torch.cuda.is_initialized() or _started_module(info.device)):
            return CPU
        if row in self._live_accelerators:
            return self._live_accelerators[row]
        if info.device == "cpu":
            return CPU
        with_the_weights = moves.get((info.device, info.device_index))
        return with_the_weights or self._nearest_to_saved(info, model_accelerators)

    @cached_property
    def _live_accelerators(self) -> dict[int, torch.device]:
        """By row, the accelerator on which the object has its own tensor in that place."""
        with suppress(Exception):  # An object that has not run yet may have no state to show.
            return {
                row: tensor.device
                for row, tensor in self._live_tensors()
                if not (tensor.is_cpu or tensor.is_meta)
            }
        return {}

    def _nearest_to_saved(
        self, info: TensorInfo, model_accelerators: list[torch.device]
    ) -> torch.device:
        """Return the device for a tensor that was on one that none of the weights was on."""
        module = _started_module(info.device)
        index = info.device_index
        # With several ranks, the number may be that of another rank's device.
        is_alone = self._load.manifest.contents.world == 1
        if module and is_alone and index is not None and index < module.device_count():
            return torch.device(info.device, index)
        if model_accelerators:
            return model_accelerators[0]
        return torch.device(info.device, module.current_device()) if module else CPU


def _started_module(kind: str) -> Any:
    """Return torch's module for a kind of accelerator if this process has started it, or None."""
    module = vars(torch).get(kind)  # Not getattr, which would import what a manifest names.
    functions = ("is_initialized", "device_count", "current_device")
    is_accelerator = kind != "cpu" and all(hasattr(module, name) for name in functions)
    return module if module and is_accelerator and module.is_initialized() else None
