"""Tell the state_dicts of models and optimizers by their shapes, whatever keys they are under."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mmweights.format.plain import Placeholder


def is_state_dict(value: Any) -> bool:
    """Return whether a value looks like the state_dict of one module."""
    if not isinstance(value, Mapping) or not value or not all(type(key) is str for key in value):
        return False
    if hasattr(value, "_metadata"):
        return True
    return all(_is_weight(name, item) for name, item in value.items())


def _is_weight(name: str, value: Any) -> bool:
    if isinstance(value, Tensor) or name.endswith("_extra_state"):
        return True
    return isinstance(value, Placeholder) and name.endswith("weight")


def is_model(value: Any) -> bool:
    """Return whether a value is a module's state_dict, or a dict of them."""
    if not isinstance(value, Mapping) or not value:
        return False
    return is_state_dict(value) or all(map(is_state_dict, value.values()))


def is_optimizer(value: Any) -> bool:
    """Return whether a value is laid out as the state_dict of one of torch's optimizers."""
    if not isinstance(value, Mapping) or not isinstance(value.get("state"), Mapping):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(map(_is_parameter_group, groups))


def _is_parameter_group(value: Any) -> bool:
    if not isinstance(value, Mapping) or not isinstance(value.get("params"), list):
        return False
    return all(type(key) in (int, str) for key in value["params"])
