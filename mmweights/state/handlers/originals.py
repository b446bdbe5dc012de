"""Put the user's own types back into state that is restored in place.

A checkpoint holds an enum, a dataclass, a named tuple or an object within an object as plain data,
and nothing is ever imported. The live object's present state supplies the types and the objects.
"""

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from mmweights.format import values
from mmweights.state.handlers import generators
from mmweights.state.plan import Load


def is_stateful(value: Any) -> bool:
    if generators.matches(value):
        return True
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def state_of(value: Any) -> Any:
    return generators.get_state(value) if generators.matches(value) else value.state_dict()


def inner_object(value: Any, path: str) -> tuple[Any, ...] | None:
    """Encode an object found in another's state, such as the scheduler that follows a warm-up."""
    # These three need more than their state_dict to come back exactly.
    if not is_stateful(value) or isinstance(value, nn.Module | Optimizer | DataLoader):
        return None
    return "object", path, type(value).__name__, state_of(value)


class Originals:
    """Builders for decoding one object's state. `live` is called only if one of them is needed."""

    def __init__(self, live: Callable[[], Any], label: str, load: Load) -> None:
        self._live, self._label, self._load = live, label, load
        self.inner: list[tuple[Any, Any]] = []  # Live objects, each with its saved state.

    @property
    def builders(self) -> dict[str, Callable[..., Any]]:
        return {"plain": self._typed, "object": self._object}

    @cached_property
    def _found(self) -> tuple[dict[str, type], dict[str, list[Any]]]:
        types: dict[str, type] = {}
        objects: dict[str, list[Any]] = defaultdict(list)

        def note(value: Any, path: str) -> tuple[Any, ...] | None:
            if fields := inner_object(value, path):
                objects[path].append(value)
                return fields
            types[type(value).__name__] = type(value)
            return None if values.is_record(value) else ("other",)

        with suppress(Exception):  # An object that has not run yet may have no state to show.
            values.encode(self._live(), self._label, note)
        return types, objects

    def _typed(self, name: str, data: Any) -> Any:
        with suppress(Exception):
            return _rebuild(self._found[0][name], data)
        message = (
            f"{self._label} was given plain data in place of a {name}, as its present state has "
            "none to rebuild it from. The resume may not be exact."
        )
        self._load.report.warnings += [] if message in self._load.report.warnings else [message]
        return data

    def _object(self, path: str, name: str, state: Any) -> Any:
        live = waiting.pop(0) if (waiting := self._found[1][path]) else None
        if type(live).__name__ != name:
            problem = f"saved a {name} at {path}, and there is none"
            self._load.report.mismatched[self._label] = problem
        self.inner.append((live, state))
        return live


def _rebuild(kind: Any, data: Any) -> Any:
    if issubclass(kind, enum.Enum):
        return kind(data)
    if issubclass(kind, tuple):
        return kind(*data)
    if {field.name for field in dataclasses.fields(kind)} != data.keys():
        raise ValueError("other fields")
    # Not kind(**data): __post_init__ would work on the values a second time.
    rebuilt = object.__new__(kind)
    for name, value in data.items():
        object.__setattr__(rebuilt, name, value)
    return rebuilt
