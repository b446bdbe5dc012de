"""Turn the user's own records and configs into plain data, and rebuild them from it.

A record is a dataclass, an enum member or a named tuple. A config is any mapping or sequence of a
class that a manifest has no tag for, or a model of pydantic's.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

# For each scalar type, what turns an instance of a subclass into one of the type itself.
_TO_BASE_TYPE: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
}


class Placeholder(str):
    """The name of something that was not stored or not rebuilt, which stands in its place."""

    def __repr__(self) -> str:
        return f"<placeholder for {self}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (repr(self),)


def is_record(value: Any) -> bool:
    """Return whether a value is a dataclass, an enum member or a named tuple."""
    if isinstance(value, enum.Enum):
        return True
    if isinstance(value, tuple):
        return hasattr(value, "_fields")
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def has_data(value: Any) -> bool:
    """Return whether `data_of` can turn a value into plain data."""
    return (
        is_record(value)
        or isinstance(value, (Sequence, Set, *_TO_BASE_TYPE))
        or _is_mapping(value)
        or _is_pydantic_model(type(value))
    )


def _is_mapping(value: Any) -> bool:
    """Return whether dict() would take this for a mapping. Not every config is a Mapping."""
    return hasattr(type(value), "keys") and hasattr(type(value), "__getitem__")


def _is_pydantic_model(kind: type) -> bool:
    return hasattr(kind, "model_construct")


def data_of(value: Any) -> Any:
    """Return a record's or a config's data in a built-in type. What it holds stays as it is."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, tuple):
        return tuple(value)
    if is_record(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if _is_pydantic_model(type(value)):
        return dict(iter(value))
    for base_type, convert in _TO_BASE_TYPE.items():
        if isinstance(value, base_type):
            return convert(value)
    if isinstance(value, Set):
        return set(value)
    if _is_mapping(value):
        return {key: _item_of(value, key) for key in value.keys()}  # noqa: SIM118
    return [_item_of(value, index) for index in range(len(value))]


def _item_of(config: Any, key: Any) -> Any:
    """Return one item of a config, or OmegaConf's text for one that has no value."""
    try:
        return config[key]
    except Exception:
        # OmegaConf raises for a value that is unset or cannot be resolved. Its text says which.
        if not type(config).__module__.startswith("omegaconf."):
            raise
        from omegaconf import OmegaConf

        return OmegaConf.to_container(config)[key]  # type: ignore[index]


def rebuild(kind: Any, data: Any) -> Any:
    """Return an instance of a class with this data. Any error may mean that they do not suit."""
    if issubclass(kind, enum.Enum):
        return kind(data)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind(*data)
    if dataclasses.is_dataclass(kind):
        return _rebuild_dataclass(kind, data)
    rebuilt = kind.model_construct(**data) if _is_pydantic_model(kind) else kind(data)
    if isinstance(data, Mapping | list) and len(data_of(rebuilt)) != len(data):
        raise ValueError("its argument is not its contents")
    return rebuilt


def _rebuild_dataclass(kind: Any, data: dict[str, Any]) -> Any:
    if {field.name for field in dataclasses.fields(kind)} != data.keys():
        raise ValueError("other fields")
    # Not kind(**data): __post_init__ would work on the values a second time.
    rebuilt = object.__new__(kind)
    for name, value in data.items():
        object.__setattr__(rebuilt, name, value)
    return rebuilt
