"""Name a model's tensors the same way whatever it is wrapped in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor, nn

from mmweights.errors import CheckpointError
from mmweights.tensors import private

Rename = Callable[[str], str | None]

# These keep part of their state on other ranks, in forms that only they can put together.
_UNSUPPORTED = {
    "FullyShardedDataParallel": "FSDP1 (FullyShardedDataParallel); use fully_shard (FSDP2)",
    "ZeroRedundancyOptimizer": "ZeroRedundancyOptimizer; use fully_shard (FSDP2)",
    "OSS": "FairScale's ZeRO optimizer (OSS)",
    "DeepSpeedEngine": "DeepSpeed's ZeRO engine",
    "DeepSpeedZeroOptimizer": "DeepSpeed's ZeRO optimizer",
    "DeepSpeedZeroOptimizer_Stage3": "DeepSpeed's ZeRO optimizer",
}


def refuse_unsupported(kind: type) -> None:
    for base in kind.__mro__:
        if base.__name__ in _UNSUPPORTED:
            raise CheckpointError(f"mmweights does not support {_UNSUPPORTED[base.__name__]}")


def named(given: Any, what: str) -> dict[str, Any]:
    """One object, a list or a dict of them, as a dict. A lone object has the empty name."""
    if given is None:
        return {}
    if not isinstance(given, Mapping | list | tuple):
        return {"": given}
    pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
    result = {str(name): item for name, item in pairs}
    if len(result) != len(given) or any(not name or "." in name for name in result):
        raise ValueError(f"the names in {what} must be distinct, not empty and without dots")
    return result


def prefix_of(name: str) -> str:
    return f"{name}." if name else ""


@dataclass(frozen=True, slots=True)
class Place:
    """A module inside a model, with wrappers seen through."""

    module: nn.Module
    key: str  # Its prefix in state_dict keys.
    path: str  # Its prefix among attributes, which names its version metadata.
    hooked: bool  # Its values pass through somebody's loading code, here or further up.
    watched: bool  # A post-hook, here or further up, may forgive its missing keys.


class Tree:
    """A model's places by plain name: the prefix that each would have with no wrappers."""

    def __init__(self, model: nn.Module) -> None:
        kind_of: Callable[[Any], tuple[str, bool] | None] = cache(_wrapper_attribute)
        gathers: Callable[[Any], bool] = cache(_is_fully_sharded)

        def look_at(module: Any) -> tuple[str, bool] | None:
            if gathers(type(module)):
                module.reshard()  # After a forward pass it shows temporaries as its parameters.
            return kind_of(type(module))

        while wrapped := look_at(model):
            model = getattr(model, wrapped[0])
        self.root = model
        self.places: dict[str, Place] = {}
        custom = type(model).load_state_dict is not nn.Module.load_state_dict
        self.has_own_loader = custom or "load_state_dict" in vars(model)
        stack = [("", model, "", "", self.has_own_loader, False)]
        while stack:
            name, module, key, path, hooked, watched = stack.pop()
            if wrapped := look_at(module):
                inner, shown = f"{wrapped[0]}.", wrapped[1]
                module = getattr(module, wrapped[0])
                stack.append((name, module, key + inner * shown, path + inner, hooked, watched))
                continue
            hooked = hooked or private.sees_loaded_values(module)
            watched = watched or private.has_post_hooks(module)
            self.places[name] = Place(module, key, path, hooked, watched)
            for part, child in reversed(private.children(module)):
                part += "."
                stack.append((name + part, child, key + part, path + part, hooked, watched))
        self._by_key = {place.key: name for name, place in self.places.items()}
        self._by_path = {place.path: name for name, place in self.places.items()}

    def owner(self, name: str) -> tuple[Place, str]:
        """The innermost place on the way to a plain name, and the rest of the name."""
        prefix = _longest(name, self.places)
        return self.places[prefix], name[len(prefix) :]

    def to_key(self, name: str) -> str:
        place, rest = self.owner(name)
        return place.key + rest

    def to_name(self, key: str) -> str:
        prefix = _longest(key, self._by_key)
        return self._by_key[prefix] + key[len(prefix) :]

    def from_report(self, key: str) -> str:
        """The plain name for a key as load_state_dict reports it, with every wrapper showing."""
        prefix = _longest(key, self._by_path)
        return self._by_path[prefix] + key[len(prefix) :]

    def parameters(self) -> dict[str, Tensor]:
        return {
            prefix + name: parameter
            for prefix, place in self.places.items()
            for name, parameter in private.own_parameters(place.module).items()
        }


def _wrapper_attribute(kind: type) -> tuple[str, bool] | None:
    refuse_unsupported(kind)
    return private.wrapper_attribute(kind)


def _is_fully_sharded(kind: type) -> bool:
    return any(base.__name__ == "FSDPModule" for base in kind.__mro__)


def _longest(name: str, prefixes: Mapping[str, Any]) -> str:
    end = name.rfind(".")
    while name[: end + 1] not in prefixes:
        end = name.rfind(".", 0, end)
    return name[: end + 1]


def trees(model: Any) -> dict[str, Tree]:
    several = model.values() if isinstance(model, Mapping) else model
    for part in (several if isinstance(model, Mapping | list | tuple) else ()) or [model]:
        if not isinstance(part, nn.Module):
            raise TypeError(
                "model must be an nn.Module, or a dict or list of them; found "
                f"{type(part).__name__}. For a state_dict, use mmweights.save and mmweights.load."
            )
    return {name: Tree(part) for name, part in named(model, "model").items()}


def parameter_names(models: Mapping[str, Tree]) -> dict[int, list[str]]:
    """All the names of each parameter, by its id."""
    names: dict[int, list[str]] = {}
    for part, tree in models.items():
        for name, parameter in tree.parameters().items():
            names.setdefault(id(parameter), []).append(prefix_of(part) + name)
    return names


def renamer(rename: Mapping[str, str | None] | Rename | None) -> Rename:
    if rename is None or callable(rename):
        return rename or (lambda name: name)
    if not isinstance(rename, Mapping):
        raise TypeError("rename must be a dict of old prefix to new prefix, or a function")
    prefixes = sorted(rename.items(), key=lambda pair: -len(pair[0]))

    def by_prefix(name: str) -> str | None:
        for old, new in prefixes:
            if name.startswith(old):
                return None if new is None else new + name[len(old) :]
        return name

    return by_prefix
