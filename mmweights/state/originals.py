"""Put the user's own types, objects and functions back into state that is restored in place.

A checkpoint holds them as plain data or as names, and nothing is ever imported. The live object's
present state supplies the real ones.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from mmweights.format import plain, values
from mmweights.state import generators
from mmweights.state.plan import Load
from mmweights.tensors import classes


def is_stateful(value: Any) -> bool:
    if generators.is_generator(value):
        return True
    if isinstance(value, type) or not hasattr(value, "load_state_dict"):
        return False
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def state_of(value: Any) -> Any:
    return generators.get_state(value) if generators.is_generator(value) else value.state_dict()


def function(value: Any, path: str) -> tuple[Any, ...] | None:
    """Encode a function or a class as its name alone."""
    if not callable(value):
        return None
    if inspect.isroutine(inspect.unwrap(value)) or isinstance(value, partial | type | np.ufunc):
        return "placeholder", path, classes.name_of(getattr(value, "func", value))
    return None


def inner_object(value: Any, path: str) -> tuple[Any, ...] | None:
    """Encode an object found in another's state, such as the scheduler that follows a warm-up."""
    # These three need more than their state_dict to come back exactly.
    if not is_stateful(value) or isinstance(value, nn.Module | Optimizer | DataLoader):
        return function(value, path)
    return "object", path, type(value).__name__, state_of(value)


class Originals:
    """Builders for decoding one object's state. `live` is called only if one of them is needed."""

    def __init__(self, live: Callable[[], Any], label: str, load: Load) -> None:
        self._live, self._label, self._load = live, label, load
        self.inner: list[tuple[Any, Any]] = []  # Live objects, each with its saved state.

    @property
    def builders(self) -> dict[str, Callable[..., Any]]:
        own: dict[str, Any] = {
            "plain": self._typed,
            "object": self._object,
            "placeholder": self._function,
        }
        return classes.builders(lambda name: self._found[0].get(name)) | own

    @cached_property
    def _found(self) -> tuple[dict[str, type], dict[str, list[Any]], dict[str, Any]]:
        types: dict[str, type] = {}
        objects: dict[str, list[Any]] = defaultdict(list)
        functions: dict[str, Any] = {}
        converted = self._load.loader.reader.manifest.contents.converted

        def note(value: Any, path: str) -> tuple[Any, ...] | None:
            if fields := inner_object(value, path):
                if fields[0] == "object":
                    objects[path].append(value)
                else:
                    functions[_place(path)] = value
                return fields
            # Its state is saved apart, but only by us.
            if isinstance(value, Optimizer) and not converted:
                functions[_place(path)] = value
            types[type(value).__name__] = types[classes.name_of(type(value))] = type(value)
            if isinstance(value, Tensor):
                return classes.subclass_fields(value) or ("other",)
            return classes.instance_fields(value) or (None if plain.has_data(value) else ("other",))

        with suppress(Exception):  # An object that has not run yet may have no state to show.
            values.encode(self._live(), self._label, note)
        return types, objects, functions

    def _typed(self, name: str, data: Any) -> Any:
        with suppress(Exception):
            return self.builders["typed"](name, data)
        message = (
            f"{self._label} gets plain data in place of a {name}, as its present state has "
            f"none to rebuild it from. If you trust the class, {values.how_to_allow(name)}."
        )
        if type(data) is not list and message not in self._load.report.inexact:
            self._load.report.inexact.append(message)
        return data

    def _object(self, path: str, name: str, state: Any) -> Any:
        live = waiting.pop(0) if (waiting := self._found[1][path]) else None
        if type(live).__name__ != name:
            problem = f"saved a {name} at {path}, and there is none"
            self._load.report.mismatched[self._label] = problem
        self.inner.append((live, state))
        return live

    def _function(self, path: str, name: str) -> Any:
        if (live := self._found[2].get(_place(path), classes.allowed().get(name))) is None:
            self._load.report.conflicts.append(
                f"{path}: needs {name}, of which the checkpoint has only the name. If you trust "
                f"it, {values.how_to_allow(name)}"
            )
        return live


def _place(path: str) -> str:
    """A key path, the same in an optimizer's record as in its state_dict."""
    return path.replace(".param_groups.", ".groups.").replace(".other.", ".")
