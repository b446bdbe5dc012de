"""Sort what the caller passed into models, optimizers, objects and plain values.

An object is a value in `extra` that has a handler, such as a scheduler: it is restored in place.
A label names an optimizer or an object in messages, as "optimizer.NAME" or "extra.KEY".
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from mmweights.format import containers, values
from mmweights.format.records import MAX_NESTING
from mmweights.state import handlers, wrappers
from mmweights.state.extra.refill import Refilled
from mmweights.state.names import Names, Tree, named, resharded_tree, several, trees
from mmweights.tensors import classes

Models = nn.Module | Mapping[Any, nn.Module] | list[Any] | tuple[nn.Module, ...]
# Values of these types are not objects, and hold none.
_LEAF_TYPES = containers.SCALARS | {Tensor, np.ndarray, *np.sctypeDict.values()}


@dataclass(eq=False, repr=False)
class Live:
    """The arguments `model`, `opt` and `extra` of one call, checked and sorted."""

    models: dict[str, Tree]
    given_modules: list[nn.Module]  # The models as they were passed, with any wrappers.
    optimizers: dict[str, Any]
    objects: dict[str, Any]  # By key path. Nested ones are in `plain` too.
    plain: dict[str, Any]
    refilled: Refilled | None
    names: Names
    without_base: bool = False  # For a PEFT model: save no frozen parameters.
    info: Mapping[str, Any] = field(default_factory=dict)  # Only a save has this.

    @classmethod
    def gather(cls, model: Any, opt: Any, extra: Mapping[str, Any] | None) -> "Live":
        """Check and sort the arguments. FSDP2's modules go back to holding only their shards."""
        models = trees(model)
        objects = _find_objects(extra)
        names = Names(models | _trees_among(objects))
        return cls(
            models=models,
            given_modules=modules_in(model),
            optimizers=_checked_optimizers(opt, names),
            objects=objects,
            plain=_plain_values(extra),
            refilled=extra if isinstance(extra, Refilled) else None,
            names=names,
        )

    def only_models(self) -> "Live":
        """Return what a call with no `opt` and no `extra` would have."""
        return Live(self.models, self.given_modules, {}, {}, {}, None, Names(self.models))

    @cached_property
    def holders(self) -> dict[str, Any]:
        """The objects that are not optimizers and have one inside, by key path."""
        return {
            key: value for key, value in self.objects.items() if wrappers.holds_optimizers(value)
        }

    @cached_property
    def optimizers_in_extra(self) -> dict[str, Optimizer]:
        """The objects that are optimizers, by key path."""
        return {key: value for key, value in self.objects.items() if isinstance(value, Optimizer)}

    @cached_property
    def stepping(self) -> dict[str, Any]:
        """All that was passed and takes optimizer steps, by label.

        That is each optimizer, be it in `opt` or in `extra`, and the first holder of any other.
        """
        stepping = {optimizer_label(name): value for name, value in self.optimizers.items()}
        stepping |= {object_label(key): value for key, value in self.optimizers_in_extra.items()}
        seen: set[int] = set()
        for optimizer in stepping.values():
            seen.update(map(id, wrappers.leaf_optimizers(optimizer)))
        for key, holder in self.holders.items():
            inside = set(map(id, wrappers.leaf_optimizers(holder)))
            if not inside <= seen:
                stepping[object_label(key)] = holder
                seen |= inside
        return stepping

    @cached_property
    def saved_under(self) -> dict[int, str]:
        """By the id of each leaf optimizer, the label of the first in `stepping` that has it."""
        labels: dict[int, str] = {}
        for label, outermost in self.stepping.items():
            for leaf in wrappers.leaf_optimizers(outermost):
                labels.setdefault(id(leaf), label)
        return labels


def modules_in(model: Any) -> list[nn.Module]:
    """Return the modules in the argument `model`, which need not have been checked."""
    return [part for part in several(model) if isinstance(part, nn.Module)]


def optimizer_label(name: str) -> str:
    return f"optimizer.{name}" if name else "optimizer"


def object_label(key: str) -> str:
    return f"extra.{key}"


def _checked_optimizers(opt: Any, names: Names) -> dict[str, Any]:
    if isinstance(opt, Mapping):
        opt = {_name_of_key(key, names): optimizer for key, optimizer in opt.items()}
    optimizers = named(opt, "opt", allows_dots=True)
    for optimizer in optimizers.values():
        wrappers.inner_optimizer(optimizer)  # This refuses what is not one.
    return optimizers


def _name_of_key(key: Any, names: Names) -> Any:
    """Return a key of the argument `opt`. A parameter stands for its name in the model."""
    if not isinstance(key, Tensor):
        return key
    if id(key) not in names.parameters:
        raise ValueError("a key of opt is a tensor that is no parameter of the model; use a name")
    return names.parameters[id(key)][0]


def _trees_among(objects: dict[str, Any]) -> dict[str, Tree]:
    """Return a tree for each object that is a module, by label."""
    return {
        object_label(key): resharded_tree(value)
        for key, value in objects.items()
        if isinstance(value, nn.Module)
    }


def _plain_values(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (extra or {}).items() if not handlers.for_value(value)}


def _find_objects(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    """Check the argument `extra`, and return the objects in it, at any depth, by key path."""
    if extra is None:
        return {}
    if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
        raise TypeError("extra must be a dict with string keys")
    objects: dict[str, Any] = {}
    for key, value in extra.items():
        _ObjectSearch(key, value, objects).run()
    return objects


class _ObjectSearch:
    """A search of one value in `extra`, which adds the objects within it to `objects`."""

    def __init__(self, key: str, whole: Any, objects: dict[str, Any]) -> None:
        self._key = key
        self._whole = whole
        self._objects = objects
        self._is_measured = False
        self._visited: set[int] = set()
        # By id, the containers that have no object, and those that are being searched. So a
        # container within itself ends the search. A save goes on to refuse it.
        self._to_skip: dict[int, Any] = {}

    def run(self) -> None:
        self._visit(self._whole, self._key, depth=0)

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if containers.is_simple(value, _LEAF_TYPES) or depth > MAX_NESTING:
            return
        if handlers.for_value(value):
            if self._objects.setdefault(path, value) is not value:
                raise values.refuse(object_label(path), "two objects have this key path")
            return
        self._watch_for_sharing(value)
        if id(value) in self._to_skip:
            return
        count_before = len(self._objects)
        self._to_skip[id(value)] = value
        for key, item in classes.held_by(value).items():
            self._visit(item, f"{path}.{key}", depth + 1)
        if len(self._objects) > count_before:
            del self._to_skip[id(value)]  # Under another path, its objects have other key paths.

    def _watch_for_sharing(self, container: Any) -> None:
        """Check the whole value's sharing, the first time that a container is met again."""
        if id(container) in self._visited and not self._is_measured:
            self._is_measured = True
            values.check_sharing(self._whole, object_label(self._key), _places_for_objects)
        self._visited.add(id(container))


def _places_for_objects(value: Any) -> Collection[Any]:
    """Return the parts of a value that the search for objects looks at."""
    if containers.is_simple(value, _LEAF_TYPES) or handlers.for_value(value):
        return ()
    return classes.held_by(value).values()
