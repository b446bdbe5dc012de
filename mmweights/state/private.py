"""What is used of modules, loaders and metrics that their libraries do not make public.

Each use has a test.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mmweights.format import nodes
from mmweights.format.records import Node

_NORM_LOADERS = (nn.BatchNorm1d._load_from_state_dict, nn.InstanceNorm1d._load_from_state_dict)
EXTRA_STATE = "_extra_state"  # The state_dict key of what get_extra_state() returns.


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return a module's children. Unlike named_children(), list a shared one under each name."""
    by_name = module._modules
    if not by_name:
        return []
    return [(name, child) for name, child in by_name.items() if child is not None]


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's own parameters that are set, without those of its children."""
    by_name = module._parameters
    if not by_name:
        return {}
    return {name: parameter for name, parameter in by_name.items() if parameter is not None}


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return a module's own persistent buffers, those that are still unset included."""
    non_persistent = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module._buffers.items() if name not in non_persistent}


def non_persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's own buffers that are set and are not persistent."""
    names = module._non_persistent_buffers_set
    if not names:
        return {}
    buffers = module._buffers.items()
    return {name: buffer for name, buffer in buffers if name in names and buffer is not None}


def is_norm(module: nn.Module) -> bool:
    """Return whether the module's only loading code is torch's upgrade of very old norm layers."""
    return type(module)._load_from_state_dict in _NORM_LOADERS


def sees_loaded_values(module: nn.Module) -> bool:
    """Return whether load_state_dict would hand values to code other than torch's plain copy."""
    is_plain = type(module)._load_from_state_dict is nn.Module._load_from_state_dict
    is_overridden = not (is_plain or is_norm(module)) or "_load_from_state_dict" in vars(module)
    return is_overridden or bool(module._load_state_dict_pre_hooks)


def has_post_hooks(module: nn.Module) -> bool:
    """Return whether somebody's code runs after load_state_dict has been through a module."""
    return bool(module._load_state_dict_post_hooks)


def around_next_start(loader: Any, around: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have a stateful loader make its next iterator, whenever that is, within `around`."""
    vars(loader)["_get_iterator"] = partial(_start, loader, around)


def _start(loader: Any, around: Callable[[], AbstractContextManager[Any]]) -> Any:
    del vars(loader)["_get_iterator"]
    with around():
        return loader._get_iterator()


def unstarted_state(loader: Any) -> Any:
    """Return the state that a stateful loader has been given and has yet to start from, or None."""
    return getattr(loader, "next_iter_state", None)


def starts_lazily(loader: Any) -> bool:
    """Return whether a loader keeps the state that it is given until its next iterator starts."""
    return hasattr(loader, "next_iter_state")


def batches_into_epoch(state: Node) -> int:
    """Return how far torchdata's loader had got, by its saved state. After an epoch, that is 0."""
    if nodes.at(state, "_iterator_finished") is True:
        return 0
    keys = "_num_yielded", "_snapshot._snapshot_step", "_steps_since_snapshot"
    counts = (nodes.at(state, key) for key in keys)
    return sum(count for count in counts if type(count) is int)


def version_of(tensor: Tensor) -> int:
    """Return a number that rises when a tensor is changed in place, other than through `.data`."""
    return 0 if is_lazy(tensor) or tensor.is_inference() else tensor._version


def outside_compiler(function: Callable[..., None]) -> Callable[..., None]:
    """Keep torch.compile out of a function.

    torch.compiler.disable would import the compiler now, and so take seconds.
    """
    return torch._compile._disable_dynamo(function)


def undeclared_state(metric: Any) -> dict[str, Any]:
    """Return what torchmetrics' Running and MinMaxMetric keep outside their metric_state."""
    names = ("_num_vals_seen", "min_val", "max_val")
    return {name: vars(metric)[name] for name in names if name in vars(metric)}


def set_update_count(metric: Any, count: int) -> None:
    """Set how often a metric of torchmetrics has been updated, and drop its cached result."""
    metric._update_count = count
    metric._computed = None


def around_worker_signals(around: Callable[[Callable[[], None]], None]) -> None:
    """Have each DataLoader worker pass `around` the function that sets its signal handlers.

    If torch has no such function, its workers keep their own handlers. Saving does not need it.
    """
    from torch.utils.data._utils import signal_handling

    handling: Any = signal_handling
    if set_handlers := getattr(handling, "_set_worker_signal_handlers", None):
        handling._set_worker_signal_handlers = partial(around, set_handlers)
