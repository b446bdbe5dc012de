"""What the caller passed, sorted into models, optimizers, objects and plain values."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from mmweights.format.values import refuse
from mmweights.state import handlers, names, wrappers

Models = nn.Module | Mapping[Any, nn.Module] | list[Any] | tuple[nn.Module, ...]
_DEPTH = 8  # How far into lists and dicts to look for objects.
_PLAIN = {int, float, str, bool, type(None), Tensor, np.ndarray, *np.sctypeDict.values()}


class Live:
    without_base = False  # For a PEFT model: save no frozen parameters.

    def __init__(self, model: Any, opt: Any, extra: Mapping[str, Any] | None) -> None:
        self.models, self.optimizers = names.trees(model), names.named(opt, "opt")
        for optimizer in self.optimizers.values():
            wrappers.inner_optimizer(optimizer)  # Refuses what is not one.
        self.plain, self.objects = _split(extra)
        inside = {k: v for k, v in self.objects.items() if handlers.modules.matches(v)}
        self.names = names.Names(
            self.models | {f"extra.{k}": names.Tree(v) for k, v in inside.items()}
        )

    @property
    def stepping(self) -> list[Any]:
        """The optimizers, with those among the objects."""
        among = filter(handlers.optimizers.matches, self.objects.values())
        return [*self.optimizers.values(), *among]


def modules_in(model: Any) -> list[nn.Module]:
    """For before the arguments have been checked."""
    return [part for part in names.several(model) if isinstance(part, nn.Module)]


def optimizer_label(name: str) -> str:
    return f"optimizer.{name}" if name else "optimizer"


def _split(extra: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the plain values, and the objects by key path. A nested object leaves None behind."""
    if extra is None:
        return {}, {}
    if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
        raise TypeError("extra must be a dict with string keys")
    found: dict[str, Any] = {}
    plain = {key: _strip(value, key, 0, found) for key, value in extra.items()}
    return {key: value for key, value in plain.items() if not handlers.for_value(extra[key])}, found


def _strip(value: Any, path: str, depth: int, found: dict[str, Any]) -> Any:
    # Not a closure: one that calls itself would keep the objects alive until a collection.
    if type(value) in (dict, OrderedDict, list, tuple):
        items = value.values() if isinstance(value, dict) else value
        if depth >= _DEPTH or _PLAIN.issuperset(map(type, items)):
            return value
        if isinstance(value, dict):
            stripped = copy.copy(value)  # With a state_dict's _metadata.
            for key, item in value.items():
                stripped[key] = _strip(item, f"{path}.{key}", depth + 1, found)
            return stripped
        return type(value)(_strip(v, f"{path}.{n}", depth + 1, found) for n, v in enumerate(value))
    if not handlers.for_value(value):
        return value
    if found.setdefault(path, value) is not value:
        raise refuse(f"extra.{path}", "two objects have this key path")
    return None
