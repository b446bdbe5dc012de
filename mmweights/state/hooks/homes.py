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
from mmweights.state.plan import Load
from mmweights.tensors.loader import CPU


class Homes:
    """`live` pairs rows with the tensors that their owner has in their places now.

    It is called only if a row is asked for and an accelerator is in use.
    """

    def __init__(self, load: Load, live: Callable[[], Iterable[tuple[int, Tensor]]]) -> None:
        self._load, self._live = load, live

    def __call__(self, row: int) -> torch.device:
        info = self._load.loader.info(row)
        moved = self._load.weights.moves(self._load.loader.info)
        in_use = [device for device in moved.values() if device != CPU]
        if not (in_use or torch.cuda.is_initialized() or _module(info.device)):
            return CPU
        if row in self._on_accelerators:
            return self._on_accelerators[row]
        if info.device == "cpu":
            return CPU
        return moved.get((info.device, info.device_index)) or self._like_saved(info, in_use)

    @cached_property
    def _on_accelerators(self) -> dict[int, torch.device]:
        with suppress(Exception):  # An object that has not run yet may have no state to show.
            return {row: t.device for row, t in self._live() if not (t.is_cpu or t.is_meta)}
        return {}

    def _like_saved(self, info: TensorInfo, in_use: list[torch.device]) -> torch.device:
        """Choose for a tensor from a device that none of the model's weights was on."""
        module = _module(info.device)
        # With several ranks, the number may be that of another rank's device.
        is_alone = self._load.loader.reader.manifest.contents.world == 1
        index = info.device_index
        if module and is_alone and index is not None and index < module.device_count():
            return torch.device(info.device, index)
        if in_use:
            return in_use[0]
        return torch.device(info.device, module.current_device()) if module else CPU


def _module(kind: str) -> Any:
    """Return torch's module for a kind of accelerator if this process has started it, or None."""
    module = vars(torch).get(kind)  # Not getattr, which would import what a manifest names.
    calls = ("is_initialized", "device_count", "current_device")
    is_accelerator = kind != "cpu" and all(hasattr(module, call) for call in calls)
    return module if module and is_accelerator and module.is_initialized() else None
