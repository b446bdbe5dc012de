"""Put the user's own types, objects and functions back into state that is restored in place.

A checkpoint holds them as plain data or as names, and nothing is ever imported. The live object's
present state supplies the real ones.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from mmweights.format import plain, values
from mmweights.format.values import Builders, Parts
from mmweights.state import generators
from mmweights.state.plan import LoadContext
from mmweights.tensors import classes

_NOT_OF_INTEREST: Parts = ("other",)  # Ends the search of a present state at this value.


def is_stateful(value: Any) -> bool:
    """Return whether a value is a generator, or has state_dict() and load_state_dict()."""
    if generators.is_generator(value):
        return True
    if isinstance(value, type) or not hasattr(value, "load_state_dict"):
        return False
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def function_parts(value: Any, path: str) -> Parts | None:
    """Take a function or a class apart into its name alone. Return None for any other value."""
    if not callable(value):
        return None
    if inspect.isroutine(inspect.unwrap(value)) or isinstance(value, partial | type | np.ufunc):
        return "placeholder", path, classes.name_of(getattr(value, "func", value))
    return None


def object_or_function_parts(value: Any, path: str) -> Parts | None:
    """Take apart a function, or an object within another's state, such as a warm-up's scheduler."""
    if not _is_inner_object(value):
        return function_parts(value, path)
    state = generators.get_state(value) if generators.is_generator(value) else value.state_dict()
    return "object", path, type(value).__name__, state


def _is_inner_object(value: Any) -> bool:
    # These three need more than their state_dict to come back exactly.
    return is_stateful(value) and not isinstance(value, nn.Module | Optimizer | DataLoader)


@dataclass
class _Inventory:
    """The user's own things in an object's present state."""

    includes_optimizers: bool  # Their state is saved apart, but only in our own format.
    types: dict[str, type] = field(default_factory=dict)  # By short name and by full name.
    objects: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))  # By key path.
    functions: dict[str, Any] = field(default_factory=dict)  # By their `_common_path`.

    def note(self, value: Any, path: str) -> Parts | None:
        """Note one value, as the hook of an encoding. So key paths are those of a save."""
        if parts := object_or_function_parts(value, path):
            if _is_inner_object(value):
                self.objects[path].append(value)
            else:
                self.functions[_common_path(path)] = value
            return parts
        if isinstance(value, Optimizer) and self.includes_optimizers:
            self.functions[_common_path(path)] = value  # It too was saved as a placeholder.
        kind = type(value)
        self.types[kind.__name__] = kind
        self.types[classes.name_of(kind)] = kind
        if isinstance(value, Tensor):
            return classes.subclass_fields(value) or _NOT_OF_INTEREST
        if parts := classes.instance_fields(value):
            return parts
        return None if plain.has_data(value) else _NOT_OF_INTEREST


class ObjectState(NamedTuple):
    """A live object, and the saved state that it is to be given."""

    value: Any
    state: Any


class Originals:
    """The builders for decoding one object's saved state.

    `present_state` returns the object's state now. It is called only if a builder needs it.
    """

    def __init__(self, present_state: Callable[[], Any], label: str, load: LoadContext) -> None:
        self._present_state = present_state
        self._label = label
        self._load = load
        self.inner_objects: list[ObjectState] = []  # Those that the decoding has come upon.

    @property
    def builders(self) -> Builders:
        return {
            **classes.builders(self._find_type),
            "plain": self._build_typed,
            "object": self._build_object,
            "placeholder": self._build_function,
        }

    @cached_property
    def _inventory(self) -> _Inventory:
        inventory = _Inventory(includes_optimizers=not self._load.manifest.contents.converted)
        with suppress(Exception):  # An object that has not run yet may have no state to show.
            values.encode(self._present_state(), self._label, inventory.note)
        return inventory

    def _find_type(self, name: str) -> type | None:
        return self._inventory.types.get(name)

    def _build_typed(self, name: str, data: Any) -> Any:
        """Return a record or a config as its own class if that is at hand, or else as its data."""
        with suppress(Exception):
            return self.builders["typed"](name, data)
        message = (
            f"{self._label} gets plain data in place of a {name}, as its present state has "
            f"none to rebuild it from. If you trust the class, {values.how_to_allow(name)}."
        )
        if type(data) is not list and message not in self._load.report.inexact:
            self._load.report.inexact.append(message)
        return data

    def _build_object(self, path: str, name: str, state: Any) -> Any:
        """Return the live object at a key path, and note the state that it is to be given."""
        candidates = self._inventory.objects[path]
        value = candidates.pop(0) if candidates else None
        if type(value).__name__ != name:
            problem = f"saved a {name} at {path}, and there is none"
            self._load.report.mismatched[self._label] = problem
        self.inner_objects.append(ObjectState(value, state))
        return value

    def _build_function(self, path: str, name: str) -> Any:
        """Return the live function at a key path, or else the allowed one of this name."""
        function = self._inventory.functions.get(_common_path(path), classes.allowed().get(name))
        if function is None:
            self._load.report.conflicts.append(
                f"{path}: needs {name}, of which the checkpoint has only the name. If you trust "
                f"it, {values.how_to_allow(name)}"
            )
        return function


def _common_path(path: str) -> str:
    """Return a key path in a form that is the same for an optimizer's record and its state_dict."""
    return path.replace(".param_groups.", ".groups.").replace(".other.", ".")
