"""Nest the values that torch.distributed.checkpoint has flattened, and undo what that changed.

It turns the keys of dicts into text and drops empty dicts. It relies on the objects that it loads
into to make that good. Here that is guessed at first, and put right once there are such objects.
"""

import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch import Tensor

from mmweights.errors import DamageError
from mmweights.format import containers
from mmweights.state import handlers
from mmweights.state.decode import Decoded
from mmweights.state.handlers import objects
from mmweights.state.live import Live

_NUMBER = re.compile("0|-?[1-9][0-9]{0,17}")
_STATE, _GROUPS = "state.", "param_groups."  # How the keys of a flattened optimizer begin.
_LONGEST_LIST = 1_000_000


class _Positions(dict[int, Any]):
    """The items of a list, while it is being built."""


class _Keys(dict[Any, Any]):
    """The items of a dict, while it is being built."""


def nest(values: dict[tuple[str | int, ...], Any]) -> dict[str, Any]:
    """Return the nested dict that has these values at these paths."""
    tree: dict[Any, Any] = {}
    for path, value in values.items():
        parent = tree
        for key, next_key in pairwise(path):
            parent = parent.setdefault(key, _Positions() if type(next_key) is int else _Keys())
            if type(parent) not in (_Positions, _Keys):
                raise DamageError(f"the metadata has a value both at and within {key!r}")
        parent[path[-1]] = value
    return {key: _finished(value) for key, value in tree.items()}


def _finished(value: Any) -> Any:
    if type(value) not in (_Positions, _Keys):
        return value
    children = {key: _finished(child) for key, child in value.items()}
    if type(value) is _Positions:
        if not all(type(key) is int and 0 <= key < _LONGEST_LIST for key in children):
            raise DamageError("the metadata has a list with a position that no list has")
        return [children.get(position, {}) for position in range(max(children) + 1)]
    keys = list(map(str, children))
    has_flat_groups = any(key.startswith(_GROUPS) for key in keys)
    if has_flat_groups and all(key.startswith((_STATE, _GROUPS)) for key in keys):
        return _unflattened_optimizer(children)
    if type(children.get("param_groups")) is list:
        return _with_state_by_parameter(children)
    # Such as a scheduler's milestones. The names of weights are text, whatever they look like.
    holds_tensors = any(isinstance(child, Tensor) for child in children.values())
    if all(map(_NUMBER.fullmatch, keys)) and not holds_tensors:
        return {int(key): child for key, child in children.items()}
    return children


def _with_state_by_parameter(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Return an optimizer's state_dict with its state under the very keys that its groups list."""
    groups = [group for group in optimizer["param_groups"] if type(group) is dict]
    key_of = {str(key): key for group in groups for key in group.get("params", ())}
    state = containers.children(optimizer.get("state", {}))
    return {**optimizer, "state": {key_of.get(str(key), key): item for key, item in state.items()}}


def _unflattened_optimizer(flat: dict[str, Any]) -> dict[str, Any]:
    """Return the state_dict of an optimizer that was saved with `flatten_optimizer_state_dict`.

    That gives each parameter its group's settings. Those with equal settings are one group again.
    """
    settings: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        if key.startswith(_GROUPS):
            name, _, setting = key.removeprefix(_GROUPS).rpartition(".")
            settings.setdefault(name, {})[setting] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, own in settings.items():
        exact = {
            key: item.tolist() if isinstance(item, Tensor) else item for key, item in own.items()
        }
        text = repr(sorted(exact.items()))
        groups.setdefault(text, {**own, "params": []})["params"].append(name)
    state: dict[tuple[str | int, ...], Any] = {}
    for key, value in flat.items():
        if key.startswith(_STATE):
            state[_path_in_state(key.removeprefix(_STATE), settings)] = value
    return {"state": nest(state), "param_groups": list(groups.values())}


def _path_in_state(key: str, names: dict[str, Any]) -> tuple[str, ...]:
    """Split a dotted key into a parameter's name and the keys within its state."""
    parts = key.split(".")
    for count in range(len(parts) - 1, 0, -1):
        name = ".".join(parts[:count])
        if name in names:
            return (name, *parts[count:])
    return (key,)


def shaped_like_live(contents: Decoded, live: Live) -> Decoded:
    """Return the contents with each object's state in the shape that the live object has."""
    extra = dict(contents.extra)
    for key in extra.keys() & live.objects.keys():
        value = live.objects[key]
        # To ask a data loader for its state would start it.
        if handlers.for_object(value) is objects and not objects.is_iterable(value):
            extra[key] = _shaped_like(extra[key], value.state_dict())
    return replace(contents, extra=extra)


def _shaped_like(saved: Any, present: Any) -> Any:
    """Return a value with the types of keys, and the empty dicts, that the present one has."""
    if type(saved) is list and type(present) is list:
        shared = list(map(_shaped_like, saved, present))
        dropped = present[len(saved) :]
        return shared + saved[len(present) :] + (dropped if all(map(_is_empty, dropped)) else [])
    if type(saved) is not dict or not isinstance(present, dict):
        return saved
    key_by_text = {str(key): key for key in present}
    shaped = {key: item for key, item in present.items() if _is_empty(item)}
    for saved_key, item in saved.items():
        key = key_by_text.get(str(saved_key), saved_key)
        shaped[key] = _shaped_like(item, present.get(key))
    return shaped


def _is_empty(value: Any) -> bool:
    """Return whether a value is a dict that flattening leaves nothing of."""
    return isinstance(value, dict) and all(map(_is_empty, value.values()))
