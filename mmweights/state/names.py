"""Name a model's tensors the same way whatever it is wrapped in."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

from torch import nn

from mmweights.ranks import shards
from mmweights.state import private, wrappers

Rename = Callable[[str], str | None]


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


class Place(NamedTuple):
    """A module inside a model, with wrappers seen through."""

    module: nn.Module
    key: str  # Its prefix in state_dict keys.
    path: str  # Its prefix among attributes, which names its version metadata.
    hooked: bool  # Its values pass through somebody's loading code, here or further up.
    watched: bool  # A post-hook, here or further up, may forgive its missing keys.


class Tree:
    """A model's places by plain name: the prefix that each would have with no wrappers."""

    def __init__(self, model: nn.Module) -> None:
        traits: Callable[[Any], tuple[bool, tuple[str, bool] | None]] = cache(_traits)

        def look_at(module: Any) -> tuple[str, bool] | None:
            gathers, wrapped = traits(type(module))
            if gathers:
                module.reshard()
            return wrapped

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
                inner = f"{name}{part}."
                if path == name:  # With no wrapper above it, its three prefixes are one.
                    stack.append((inner, child, inner, inner, hooked, watched))
                else:
                    stack.append((inner, child, f"{key}{part}.", f"{path}{part}.", hooked, watched))
        self._has_wrappers = any(place.key != name for name, place in self.places.items())
        self.parameters = {
            prefix + name: parameter
            for prefix, place in self.places.items()
            for name, parameter in private.own_parameters(place.module).items()
        }

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {place.key: name for name, place in self.places.items()}

    @cached_property
    def _by_path(self) -> dict[str, str]:
        return {place.path: name for name, place in self.places.items()}

    def owner(self, name: str) -> tuple[Place, str]:
        """The innermost place on the way to a plain name, and the rest of the name."""
        prefix = _longest(name, self.places)
        return self.places[prefix], name[len(prefix) :]

    def to_key(self, name: str) -> str:
        place, rest = self.owner(name)
        return place.key + rest

    def to_name(self, key: str) -> str:
        return _replace_prefix(key, self._by_key) if self._has_wrappers else key

    def from_report(self, key: str) -> str:
        """The plain name for a key as load_state_dict reports it, with every wrapper showing."""
        return _replace_prefix(key, self._by_path)


def _traits(kind: type) -> tuple[bool, tuple[str, bool] | None]:
    return shards.gathers(kind), wrappers.module_attribute(kind)


def _replace_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    return prefixes[prefix := _longest(name, prefixes)] + name[len(prefix) :]


def _longest(name: str, prefixes: Mapping[str, Any]) -> str:
    end = name.rfind(".")
    while name[: end + 1] not in prefixes:
        end = name.rfind(".", 0, end)
    return name[: end + 1]


def several(given: Any) -> list[Any]:
    items = given.values() if isinstance(given, Mapping) else given
    return [*items] if isinstance(given, Mapping | list | tuple) and given else [given]


def trees(model: Any) -> dict[str, Tree]:
    for part in several(model):
        if not isinstance(part, nn.Module):
            raise TypeError(
                "model must be an nn.Module, or a dict or list of them; found "
                f"{type(part).__name__}. For a state_dict, use mmweights.save and mmweights.load."
            )
    return {name: Tree(part) for name, part in named(model, "model").items()}


class Names:
    """The modules of a call, by the prefix that names their tensors, and each parameter's names."""

    def __init__(self, trees: dict[str, Tree]) -> None:
        self.trees, self.parameters = trees, dict[int, list[str]]()  # The last by id.
        for part, tree in trees.items():
            for name, parameter in tree.parameters.items():
                self.parameters.setdefault(id(parameter), []).append(prefix_of(part) + name)

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        for part, tree in self.trees.items():
            yield from ((prefix_of(part) + p, place.module) for p, place in tree.places.items())


def under(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {name[len(prefix) :]: item for name, item in named.items() if name.startswith(prefix)}


class ByPrefix:
    """Renames by the longest prefix that fits, and notes which prefixes have fitted no name."""

    def __init__(self, prefixes: Mapping[str, str | None]) -> None:
        self._prefixes = sorted(prefixes.items(), key=lambda pair: -len(pair[0]))
        self.unmatched = list(prefixes)

    def __call__(self, name: str) -> str | None:
        if self.unmatched:
            self.unmatched = [old for old in self.unmatched if not name.startswith(old)]
        for old, new in self._prefixes:
            if name.startswith(old):
                return None if new is None else new + name[len(old) :]
        return name


def renamer(rename: Mapping[str, str | None] | Rename | None) -> Rename:
    if rename is None or callable(rename):
        return rename or (lambda name: name)
    if not isinstance(rename, Mapping):
        raise TypeError("rename must be a dict of old prefix to new prefix, or a function")
    return ByPrefix(rename)
