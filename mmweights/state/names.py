"""Name a model's tensors the same way whatever it is wrapped in.

A name is what a tensor's state_dict key would be with no wrappers, such as DDP or torch.compile.
A prefix is a module's name with a dot after it. That of a whole model is empty.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from mmweights.ranks import shards
from mmweights.state import private, wrappers

Rename = Callable[[str], str | None]  # Returns a saved name's new name, or None to drop it.


def named(given: Any, what: str, allows_dots: bool = False) -> dict[str, Any]:
    """Return one object, or a list or a dict of them, as a dict. A lone one has the empty name."""
    if given is None:
        return {}
    if not isinstance(given, Mapping | list | tuple):
        return {"": given}
    pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
    by_name = {str(name): item for name, item in pairs}
    if len(by_name) != len(given) or "" in by_name:
        raise ValueError(f"the names in {what} must be distinct and not empty")
    if not allows_dots and any("." in name for name in by_name):
        raise ValueError(f"the names in {what} must be without dots")
    return by_name


def several(given: Any) -> list[Any]:
    """Return one object, or a list or a dict of them, as a list. An empty one is one object."""
    if not isinstance(given, Mapping | list | tuple) or not given:
        return [given]
    return list(given.values() if isinstance(given, Mapping) else given)


def prefix_of(name: str) -> str:
    return f"{name}." if name else ""


def under(prefix: str, by_name: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items whose names have a prefix, by the rest of their names."""
    return {name[len(prefix) :]: item for name, item in by_name.items() if name.startswith(prefix)}


def split_by_model(by_name: Mapping[str, Any], models: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return `under` the prefix of each of some models' names, in one pass."""
    by_model: dict[str, dict[str, Any]] = {model: {} for model in models}
    if "" in by_model:
        return {"": dict(by_name)}
    for name, item in by_name.items():
        model, dot, rest = name.partition(".")
        if dot and model in by_model:
            by_model[model][rest] = item
    return by_model


class Place(NamedTuple):
    """A module inside a model, with wrappers seen through."""

    module: nn.Module
    key: str  # Its prefix in state_dict keys.
    path: str  # Its prefix among attributes, which names its version metadata.
    hooked: bool  # Its values pass through somebody's loading code, here or further up.
    watched: bool  # A post-hook, here or further up, may forgive its missing keys.


class _Walk(NamedTuple):
    """What one pass through a model finds."""

    places: dict[str, Place]
    fsdp_modules: list[Any]  # Wrappers included.
    has_wrapped_keys: bool  # Some state_dict key differs from its name.


class Tree:
    """One model's modules and parameters by name."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def reshard(self) -> None:
        """Have FSDP2 put its shards back in place of whole copies. Do so before `parameters`."""
        for module in self._walk.fsdp_modules:
            module.reshard()

    @cached_property
    def _walk(self) -> _Walk:
        return _walk_modules(self._model, self.has_own_loader)

    @cached_property
    def root(self) -> nn.Module:
        """The model without the wrappers around it."""
        return _outside_in(self._model)[-1]

    @cached_property
    def has_own_loader(self) -> bool:
        """Whether the model overrides load_state_dict."""
        is_overridden = type(self.root).load_state_dict is not nn.Module.load_state_dict
        return is_overridden or "load_state_dict" in vars(self.root)

    @cached_property
    def places(self) -> dict[str, Place]:
        """The modules by prefix, in the order of the state_dict."""
        return self._walk.places

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """The parameters by name. A tied one is here under each of its names."""
        return {
            prefix + name: parameter
            for prefix, place in self.places.items()
            for name, parameter in private.own_parameters(place.module).items()
        }

    def owner(self, name: str) -> tuple[Place, str]:
        """Return the innermost place on the way to a name, and the rest of the name."""
        prefix = _longest_prefix(name, self.places)
        return self.places[prefix], name[len(prefix) :]

    def to_key(self, name: str) -> str:
        """Return the state_dict key for a name."""
        place, rest = self.owner(name)
        return place.key + rest

    def to_name(self, key: str) -> str:
        """Return the name for a state_dict key."""
        return _replace_prefix(key, self._prefix_by_key) if self._walk.has_wrapped_keys else key

    def by_name(self, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the items of the model's state_dict by name."""
        if not self._walk.has_wrapped_keys:
            return state_dict
        return {self.to_name(key): value for key, value in state_dict.items()}

    def from_report(self, key: str) -> str:
        """Return the name for a key as load_state_dict reports it, with every wrapper showing."""
        return _replace_prefix(key, self._prefix_by_path)

    @cached_property
    def _prefix_by_key(self) -> dict[str, str]:
        return {place.key: prefix for prefix, place in self.places.items()}

    @cached_property
    def _prefix_by_path(self) -> dict[str, str]:
        return {place.path: prefix for prefix, place in self.places.items()}


def _walk_modules(model: nn.Module, has_own_loader: bool) -> _Walk:
    """Go through a model's modules, depth first. Each save and load does, so it must be quick."""
    traits_of: Callable[[Any], _Traits] = cache(_traits_of)
    places = {}
    *around, root = _outside_in(model)
    fsdp_modules = [outer for outer in around if shards.gathers(type(outer))]
    # Each entry is a module's prefix, and then the fields of its Place as its parent sees them.
    pending = [("", root, "", "", has_own_loader, False)]
    while pending:
        prefix, module, key, path, hooked, watched = pending.pop()
        is_fsdp, wrapping = traits_of(type(module))
        if is_fsdp:
            fsdp_modules.append(module)
        if wrapping:
            step = f"{wrapping.attribute}."
            inner_key = key + step if wrapping.shows_in_keys else key
            inner = getattr(module, wrapping.attribute)
            pending.append((prefix, inner, inner_key, path + step, hooked, watched))
            continue
        hooked = hooked or private.sees_loaded_values(module)
        watched = watched or private.has_post_hooks(module)
        places[prefix] = Place(module, key, path, hooked, watched)
        for name, child in reversed(private.children(module)):
            below = f"{prefix}{name}."
            if path == prefix:  # With no wrapper above it, its three prefixes are one.
                pending.append((below, child, below, below, hooked, watched))
            else:
                pending.append((below, child, f"{key}{name}.", f"{path}{name}.", hooked, watched))
    has_wrapped_keys = any(place.key != prefix for prefix, place in places.items())
    return _Walk(places, fsdp_modules, has_wrapped_keys)


def _outside_in(model: nn.Module) -> list[nn.Module]:
    """Return the wrappers around a model, the outermost first, and then the model itself."""
    layers = [model]
    while wrapping := wrappers.module_attribute(type(layers[-1])):
        layers.append(getattr(layers[-1], wrapping.attribute))
    return layers


class _Traits(NamedTuple):
    """What a walk needs to know of a class of module."""

    is_fsdp: bool
    wrapping: wrappers.Wrapping | None


def _traits_of(kind: type) -> _Traits:
    return _Traits(shards.gathers(kind), wrappers.module_attribute(kind))


def _replace_prefix(name: str, replacements: Mapping[str, str]) -> str:
    prefix = _longest_prefix(name, replacements)
    return replacements[prefix] + name[len(prefix) :]


def _longest_prefix(name: str, prefixes: Mapping[str, Any]) -> str:
    """Return the longest of some prefixes that a name has. The empty one must be among them."""
    last_dot = name.rfind(".")
    while name[: last_dot + 1] not in prefixes:
        last_dot = name.rfind(".", 0, last_dot)
    return name[: last_dot + 1]


def trees(model: Any) -> dict[str, Tree]:
    """Return a tree for each model in the argument `model`, by name, with its shards in place."""
    for part in several(model):
        if not isinstance(part, nn.Module):
            raise TypeError(
                "model must be an nn.Module, or a dict or list of them; found "
                f"{type(part).__name__}. For a state_dict, use mmweights.save and mmweights.load."
            )
    return {name: resharded_tree(part) for name, part in named(model, "model").items()}


def resharded_tree(model: nn.Module) -> Tree:
    """Return one model's tree, with its shards in place."""
    tree = Tree(model)
    tree.reshard()
    return tree


class Names:
    """The names of the modules and parameters of one call, be they in a model or in `extra`."""

    def __init__(self, trees: dict[str, Tree]) -> None:
        self.trees = trees  # By the name that comes before their tensors' own.

    @cached_property
    def parameters(self) -> dict[int, list[str]]:
        """The full names of each parameter, by its id."""
        names: dict[int, list[str]] = {}
        for part, tree in self.trees.items():
            prefix = prefix_of(part)
            for name, parameter in tree.parameters.items():
                names.setdefault(id(parameter), []).append(prefix + name)
        return names

    def parameter_names(self) -> set[str]:
        """Return every full name that a parameter has."""
        return {name for names in self.parameters.values() for name in names}

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Yield each module's full prefix, and the module."""
        for part, tree in self.trees.items():
            outer_prefix = prefix_of(part)
            for prefix, place in tree.places.items():
                yield outer_prefix + prefix, place.module


class ByPrefix:
    """A Rename that goes by the longest prefix that fits, and notes which have fitted no name."""

    def __init__(self, new_prefixes: Mapping[str, str | None]) -> None:
        self._new_prefixes = dict(new_prefixes)
        self.unmatched = list(new_prefixes)

    def __call__(self, name: str) -> str | None:
        fitting = [old for old in self._new_prefixes if name.startswith(old)]
        if not fitting:
            return name
        if self.unmatched:
            self.unmatched = [old for old in self.unmatched if old not in fitting]
        old = max(fitting, key=len)
        new = self._new_prefixes[old]
        return None if new is None else new + name[len(old) :]


def renamer(rename: Mapping[str, str | None] | Rename | None) -> Rename:
    """Return the argument `rename` as a function."""
    if rename is None:
        return _unchanged
    if callable(rename):
        return rename
    if not isinstance(rename, Mapping):
        raise TypeError("rename must be a dict of old prefix to new prefix, or a function")
    return ByPrefix(rename)


def _unchanged(name: str) -> str:
    return name
