"""What is used of a module or a loader that torch does not make public. Each use has a test."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mmweights.format import values
from mmweights.format.records import Node

_NORM_LOADERS = (nn.BatchNorm1d._load_from_state_dict, nn.InstanceNorm1d._load_from_state_dict)
EXTRA_STATE = "_extra_state"


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike named_children(), this lists a shared child under each of its names."""
    held = module._modules
    return [(name, child) for name, child in held.items() if child is not None] if held else []


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    held = module._parameters
    return {name: p for name, p in held.items() if p is not None} if held else {}


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The persistent buffers, those that are still unset included."""
    passing = module._non_persistent_buffers_set
    return {name: b for name, b in module._buffers.items() if name not in passing}


def passing_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The buffers that are set and are not persistent."""
    names = module._non_persistent_buffers_set
    held = module._buffers.items() if names else ()
    return {name: buffer for name, buffer in held if name in names and buffer is not None}


def is_norm(module: nn.Module) -> bool:
    """Whether the module's only loading code is torch's upgrade of very old norm layers."""
    return type(module)._load_from_state_dict in _NORM_LOADERS


def sees_loaded_values(module: nn.Module) -> bool:
    """Whether load_state_dict would hand values to code other than torch's plain copy."""
    plain = type(module)._load_from_state_dict is nn.Module._load_from_state_dict
    custom = not (plain or is_norm(module)) or "_load_from_state_dict" in vars(module)
    return custom or bool(module._load_state_dict_pre_hooks)


def has_post_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_post_hooks)


def around_next_start(loader: Any, around: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have a stateful loader make its next iterator, whenever that is, within `around`."""
    vars(loader)["_get_iterator"] = partial(_start, loader, around)


def _start(loader: Any, around: Callable[[], AbstractContextManager[Any]]) -> Any:
    del vars(loader)["_get_iterator"]
    with around():
        return loader._get_iterator()


def unstarted_state(loader: Any) -> Any:
    """The state that a stateful loader has been given and has yet to start from, or None."""
    return getattr(loader, "next_iter_state", None)


def batches_into_epoch(state: Node) -> int:
    """Return how far torchdata's loader had got, by its saved state. After an epoch, that is 0."""
    if values.at(state, "_iterator_finished") is True:
        return 0
    keys = "_num_yielded", "_snapshot._snapshot_step", "_steps_since_snapshot"
    counts = (values.at(state, key) for key in keys)
    return sum(count for count in counts if type(count) is int)


def version_of(tensor: Tensor) -> int:
    """Return a number that rises when a tensor is changed in place, other than through `.data`."""
    return 0 if is_lazy(tensor) or tensor.is_inference() else tensor._version


def outside_compiler(function: Callable[..., None]) -> Callable[..., None]:
    """As torch.compiler.disable, which would import the compiler now, and so take seconds."""
    return torch._compile._disable_dynamo(function)


def undeclared_state(metric: Any) -> dict[str, Any]:
    """What the wrappers Running and MinMaxMetric keep outside their metric_state."""
    names = ("_num_vals_seen", "min_val", "max_val")
    return {name: vars(metric)[name] for name in names if name in vars(metric)}


def set_update_count(metric: Any, count: int) -> None:
    """For torchmetrics, which also keeps the result that it last computed."""
    metric._update_count, metric._computed = count, None


def around_worker_signals(around: Callable[[Callable[[], None]], None]) -> None:
    """Have each DataLoader worker pass `around` the function that sets its signal handlers."""
    from torch.utils.data._utils import signal_handling

    handling: Any = signal_handling
    handling._set_worker_signal_handlers = partial(around, handling._set_worker_signal_handlers)
