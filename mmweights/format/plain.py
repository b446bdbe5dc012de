"""The user's own types that are stored as their plain data: records and configs."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence, Set
from typing import Any

_SCALARS: dict[type, Any] = {str: str.__str__, int: int.__int__, float: float.__float__}


class Placeholder(str):
    """Stands for something that was not stored or not rebuilt. It is only that thing's name."""

    def __repr__(self) -> str:
        return f"<placeholder for {self}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (repr(self),)


def is_record(value: Any) -> bool:
    """A dataclass, an enum member or a named tuple."""
    if isinstance(value, tuple):
        return hasattr(value, "_fields") or isinstance(value, enum.Enum)
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, enum.Enum)


def has_data(value: Any) -> bool:
    containers = isinstance(value, (Sequence, Set, *_SCALARS))
    return is_record(value) or containers or _is_mapping(value) or _is_model(type(value))


def _is_mapping(value: Any) -> bool:
    """As dict() sees it: not every config derives from Mapping."""
    return hasattr(type(value), "keys") and hasattr(type(value), "__getitem__")


def _is_model(kind: type) -> bool:
    return hasattr(kind, "model_construct")  # Pydantic's.


def data_of(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, tuple):
        return tuple(value)
    if is_record(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if _is_model(type(value)):
        return dict(iter(value))
    if scalar := next(filter(lambda kind: isinstance(value, kind), _SCALARS), None):
        return _SCALARS[scalar](value)
    if isinstance(value, Set):
        return set(value)
    if _is_mapping(value):
        return {key: _item(value, key) for key in value.keys()}  # noqa: SIM118
    return [_item(value, index) for index in range(len(value))]


def _item(config: Any, key: Any) -> Any:
    try:
        return config[key]
    except Exception:
        # OmegaConf raises for a value that is unset or cannot be resolved. Its text says which.
        if not type(config).__module__.startswith("omegaconf."):
            raise
        from omegaconf import OmegaConf

        return OmegaConf.to_container(config)[key]  # type: ignore[index]


def rebuild(kind: Any, data: Any) -> Any:
    """Raises anything if the data does not suit the class."""
    if issubclass(kind, enum.Enum):
        return kind(data)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind(*data)
    if not dataclasses.is_dataclass(kind):
        rebuilt = kind.model_construct(**data) if _is_model(kind) else kind(data)
        if isinstance(data, Mapping | list) and len(data_of(rebuilt)) != len(data):
            raise ValueError("its argument is not its contents")
        return rebuilt
    if {field.name for field in dataclasses.fields(kind)} != data.keys():
        raise ValueError("other fields")
    # Not kind(**data): __post_init__ would work on the values a second time.
    rebuilt = object.__new__(kind)  # type: ignore[arg-type]
    for name, value in data.items():
        object.__setattr__(rebuilt, name, value)
    return rebuilt
