"""Make nodes and look into them, without decoding them.

A node is a value as a manifest holds it: a scalar, a dict with string keys, or a tuple
`(tag, *fields)`. Only format/ looks inside those tuples. A node may come from a manifest that
nobody has checked, so these functions accept any shape.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from mmweights.format.records import Node

# The tags of dicts, each with the number of fields that come before its keys and values.
DICT_TAGS = {"dict": 0, "Counter": 0, "OrderedDict": 1, "defaultdict": 1}
# These tags say where some data came from. The data itself is their last field.
WRAPPER_TAGS = ("plain", "object", "wrapped")
TENSOR_TAGS = ("tensor", "parameter", "coo", "compressed", "quantized", "subclass")

_INSTANCE_STATE = 4  # The position of the attributes in a node with the tag "instance".


def tagged(tag: str, *fields: Node) -> Node:
    """Return the node with this tag and these fields."""
    return (tag, *fields)


def tensor(row: int) -> Node:
    """Return the node that stands for a row of the tensor table."""
    return ("tensor", row)


def list_of(items: Iterable[Node]) -> Node:
    """Return the node of a list."""
    return ("list", *items)


def dict_of(pairs: Iterable[tuple[Node, Node]]) -> Node:
    """Return the node of a dict whose keys need not be strings."""
    return ("dict", *chain.from_iterable(pairs))


def tag_of(node: Node) -> str | None:
    """Return a node's tag, or None for a scalar or a dict with string keys."""
    if type(node) is tuple and node and type(node[0]) is str:
        return node[0]
    return None


def fields_of(node: Node) -> tuple[Node, ...]:
    """Return what follows a node's tag. docs/format.md lists the fields of each tag."""
    return node[1:] if tag_of(node) else ()


def tensor_row(node: Node) -> int | None:
    """Return the row of the tensor table that a node stands for, if it is just a tensor."""
    if type(node) is tuple and len(node) == 2 and node[0] == "tensor" and type(node[1]) is int:
        return node[1]
    return None


def unwrapped(node: Node) -> Node:
    """Return the data of a node that also names the class that it came from, or else the node."""
    while type(node) is tuple and len(node) > 1 and node[0] in WRAPPER_TAGS:
        node = node[-1]
    return node


def parameter_data(node: Node) -> Node:
    """Return the tensor within the node of an nn.Parameter, or else the node."""
    return node[1] if tag_of(node) == "parameter" and len(node) > 1 else node


def array_data(node: Node, like: Node) -> Node:
    """Return the tensor within a NumPy array's node, if `like` stores an array in the same way."""
    if tag_of(node) == "ndarray" and len(node) > 1 and node[2:] == like[2:]:
        return node[1]
    return None


def module_versions(state_dict: Node) -> Node:
    """Return the `_metadata` within the node of a module's state_dict, or None if it has none."""
    return state_dict[1] if tag_of(state_dict) == "OrderedDict" and len(state_dict) > 1 else None


def is_dict(node: Node) -> bool:
    """Return whether a node stands for a dict of any type."""
    return type(node) is dict or tag_of(node) in DICT_TAGS


def children(node: Node) -> list[tuple[Any, Node]]:
    """Return the items of a dict or a list with their keys, for keys that are str or int."""
    node = unwrapped(node)
    if type(node) is dict:
        return list(node.items())
    tag = tag_of(node)
    if tag in ("list", "tuple"):
        return list(enumerate(node[1:]))
    if tag not in DICT_TAGS:
        return []
    first_key = 1 + DICT_TAGS[tag]
    pairs = zip(map(unwrapped, node[first_key::2]), node[first_key + 1 :: 2])
    return [(key, child) for key, child in pairs if type(key) in (str, int)]


def members(node: Node) -> list[tuple[Any, Node]]:
    """Return what `children` does, and also the items of a deque or the attributes of an object."""
    node = unwrapped(node)
    tag = tag_of(node)
    if tag == "deque":
        return list(enumerate(node[2:]))  # Its first field is its maximum length.
    if tag in ("Namespace", "SimpleNamespace"):
        return children(node[-1])
    if tag == "instance" and len(node) > _INSTANCE_STATE:
        return children(node[_INSTANCE_STATE])
    return children(node)


def at(node: Node, path: str) -> Node:
    """Return the node at a dotted key path, or None. A key may itself have dots."""
    by_key = {str(key): child for key, child in members(node)}
    if path in by_key:
        return by_key[path]
    for key, child in by_key.items():
        if path.startswith(f"{key}."):
            found = at(child, path.removeprefix(f"{key}."))
            if found is not None:
                return found
    return None


def find(node: Node, wanted_tags: Container[str | None]) -> Iterator[tuple[str, Node]]:
    """Yield each node of some tags in a tree of dicts and lists, in order, with its key path.

    Each key in a path has a dot before it, so the path of the whole tree is empty.
    """
    pending: list[tuple[str, Node]] = [("", node)]
    while pending:
        path, node = pending.pop()
        node = unwrapped(node)
        if tag_of(node) in wanted_tags:
            yield path, node
        else:
            pending += [(f"{path}.{key}", child) for key, child in reversed(children(node))]


def rows(node: Node) -> list[int]:
    """Return every row of the tensor table that a node refers to, at any depth."""
    found = []
    pending = [node]
    while pending:  # This runs for each tensor of a load, so it calls no helpers.
        node = pending.pop()
        if type(node) is dict:
            pending += node.values()
        elif type(node) is tuple and node:
            if node[0] == "tensor" and len(node) == 2 and type(node[1]) is int:
                found.append(node[1])
            elif type(node[0]) is str:
                pending += node[1:]
    return found


def tags(node: Node) -> set[str]:
    """Return every tag within a node, at any depth."""
    found = set()
    pending = [node]
    while pending:
        node = pending.pop()
        if type(node) is dict:
            pending += node.values()
        elif type(node) is tuple and node and type(node[0]) is str:
            found.add(node[0])
            pending += node[1:]
    return found


def has_key(node: Node, key: str) -> bool:
    """Return whether a dict with string keys, at any depth, has this one."""
    pending = [node]
    while pending:
        node = pending.pop()
        if type(node) is dict:
            if key in node:
                return True
            pending += node.values()
        elif type(node) is tuple:
            pending += node
    return False


def without(node: Node, tag: str) -> Node:
    """Return a node with each value of one tag dropped from its dict, or else replaced by None."""
    if type(node) is dict:
        return {key: without(child, tag) for key, child in node.items() if tag_of(child) != tag}
    if type(node) is not tuple:
        return node
    if tag_of(node) == tag:
        return None
    return tuple(without(child, tag) for child in node)


def replace_tagged(node: Node, tag: str, replacement: Callable[[Node], Node]) -> Node:
    """Return a node with each value of one tag replaced by what `replacement` makes of it."""
    if type(node) is dict:
        return {key: replace_tagged(child, tag, replacement) for key, child in node.items()}
    if type(node) is not tuple:
        return node
    if node and node[0] == tag:
        return replacement(node)
    return tuple(replace_tagged(child, tag, replacement) for child in node)


def renumber(node: Node, new_rows: Sequence[int] | Mapping[int, int]) -> Node:
    """Return a node with its tensors pointing into another table, which must have them all."""

    def renumbered(old: Node) -> Node:
        row = tensor_row(old)
        return old if row is None else tensor(new_rows[row])

    return replace_tagged(node, "tensor", renumbered)
