"""What the caller passed, sorted into models, optimizers, objects and plain values."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from mmweights.format import containers
from mmweights.format.records import MAX_NESTING
from mmweights.format.values import refuse
from mmweights.state import handlers, names, wrappers
from mmweights.state.extra.refill import Refilled
from mmweights.tensors import classes

Models = nn.Module | Mapping[Any, nn.Module] | list[Any] | tuple[nn.Module, ...]
_PLAIN = containers.SCALARS | {Tensor, np.ndarray, *np.sctypeDict.values()}


class Live:
    """`objects` has those in `extra` by key path. They are still within the values of `plain`."""

    without_base = False  # For a PEFT model: save no frozen parameters.

    def __init__(self, model: Any, opt: Any, extra: Mapping[str, Any] | None) -> None:
        self.models, self.optimizers = names.trees(model), names.named(opt, "opt")
        for optimizer in self.optimizers.values():
            wrappers.inner_optimizer(optimizer)  # Refuses what is not one.
        self.wrapped = modules_in(model)  # As they were passed.
        self.refilled = extra if isinstance(extra, Refilled) else None
        self.plain, self.objects = _split(extra)
        inside = {k: v for k, v in self.objects.items() if handlers.modules.matches(v)}
        self.names = names.Names(
            self.models | {f"extra.{k}": names.Tree(v) for k, v in inside.items()}
        )

    @cached_property
    def holders(self) -> dict[str, Any]:
        """The objects that are not optimizers and have one inside, by key path."""
        return {k: v for k, v in self.objects.items() if handlers.objects.holds_optimizers(v)}

    @cached_property
    def stepping(self) -> dict[str, Any]:
        """The optimizers by label, with those among the objects, and the holders of any others."""
        found = {optimizer_label(name): optimizer for name, optimizer in self.optimizers.items()}
        found |= {
            f"extra.{k}": v for k, v in self.objects.items() if handlers.optimizers.matches(v)
        }
        seen = {
            id(core) for optimizer in found.values() for core in wrappers.leaf_optimizers(optimizer)
        }
        for key, holder in self.holders.items():
            if unseen := set(map(id, wrappers.leaf_optimizers(holder))) - seen:
                found[f"extra.{key}"] = holder
                seen |= unseen
        return found


def modules_in(model: Any) -> list[nn.Module]:
    """For before the arguments have been checked."""
    return [part for part in names.several(model) if isinstance(part, nn.Module)]


def optimizer_label(name: str) -> str:
    return f"optimizer.{name}" if name else "optimizer"


def _split(extra: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values that are not objects, and the objects at any depth by key path."""
    if extra is None:
        return {}, {}
    if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
        raise TypeError("extra must be a dict with string keys")
    found: dict[str, Any] = {}
    for key, value in extra.items():
        _find_objects(value, key, (), found)
    return {key: value for key, value in extra.items() if not handlers.for_value(value)}, found


def _find_objects(value: Any, path: str, around: tuple[int, ...], found: dict[str, Any]) -> None:
    """`around` has the ids of the containers that lead here. A save refuses one within itself."""
    if containers.is_simple(value, _PLAIN) or id(value) in around or len(around) > MAX_NESTING:
        return
    if not handlers.for_value(value):
        inside = (*around, id(value))
        for key, item in classes.held_by(value).items():
            _find_objects(item, f"{path}.{key}", inside, found)
    elif found.setdefault(path, value) is not value:
        raise refuse(f"extra.{path}", "two objects have this key path")
