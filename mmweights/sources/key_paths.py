"""Follow dotted key paths, such as "state.net", through somebody's nested dicts and lists.

A key may itself have dots. A path may also end within the names of a state_dict's weights.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format import containers
from mmweights.sources.recognize import is_state_dict


def by_key(value: Any) -> Mapping[str, Any]:
    """Return what a container holds, with strings for keys. A state_dict is returned as it is."""
    children = containers.children(value)
    if all(type(key) is str for key in children):
        return children
    return {str(key): child for key, child in children.items()}


def last_key(path: str) -> str:
    return path.rpartition(".")[2]


def at(tree: Any, path: str) -> Any:
    """Return the value at a path, or the part of a state_dict whose names begin with it."""
    children = by_key(tree)
    if path in children:
        return children[path]
    for key, child in children.items():
        if path.startswith(f"{key}."):
            return at(child, path.removeprefix(f"{key}."))
    if part := _part_of_state_dict(children, path):
        return part
    found = join_first_few(children) or "none there"
    raise CheckpointError(f"there is no key {path!r}; found {found}")


def _part_of_state_dict(state_dict: Mapping[str, Any], layer: str) -> Any:
    """Return the state_dict that one layer of a module would give."""
    prefix = f"{layer}."
    part: Any = OrderedDict()
    for name, value in state_dict.items():
        if name.startswith(prefix):
            part[name.removeprefix(prefix)] = value
    part._metadata = {}
    for name, version in getattr(state_dict, "_metadata", {}).items():
        if name == layer or name.startswith(prefix):
            part._metadata[name[len(prefix) :]] = version
    return part


def beside(tree: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Return all that is in the same container as a nested path's value, by path.

    There is nothing for a key at the top, or for a part of a state_dict.
    """
    parent = path.rpartition(".")[0]
    if not parent or path in tree:
        return {}
    siblings = by_key(at(tree, parent))
    if is_state_dict(siblings):
        return {}
    return {f"{parent}.{key}": value for key, value in siblings.items()}


def without(tree: Mapping[Any, Any], paths: Sequence[str]) -> dict[Any, Any]:
    """Return what is left of a tree when some paths are taken out.

    The rest of a state_dict goes with any part of it, and so does a container that is left empty.
    """
    if is_state_dict(tree):
        return {}
    rest = {}
    for key, value in tree.items():
        if paths_below := _paths_below(key, paths):
            children = value if isinstance(value, Mapping) else by_key(value)
            if left := without(children, paths_below):
                rest[key] = left
        elif str(key) not in paths:
            rest[key] = value
    return rest


def _paths_below(key: Any, paths: Iterable[str]) -> list[str]:
    """Return the rest of each path that leads through a key."""
    prefix = f"{key}."
    return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
