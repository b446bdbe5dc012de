"""Find tensors in a state tree without decoding it."""

from __future__ import annotations

from collections.abc import Iterator

from mmweights.format.records import Manifest, Node
from mmweights.format.values import tensor_index, unwrapped

_TENSOR_TAGS = ("tensor", "parameter", "coo", "compressed", "quantized")
_BEFORE_KEYS = {"dict": 1, "OrderedDict": 2, "defaultdict": 2}


def _walk(node: Node) -> Iterator[tuple[str, Node]]:
    """The tensors in a tree of dicts and lists, by dotted key path, in order."""
    pending: list[tuple[str, Node]] = [("", node)]
    while pending:
        path, node = pending.pop()
        node = unwrapped(node)
        tag = node[0] if type(node) is tuple and node and type(node[0]) is str else None
        if tag in _TENSOR_TAGS:
            yield path[1:], node
            continue
        if type(node) is dict:
            children = list(node.items())
        elif tag in _BEFORE_KEYS:
            children = list(zip(node[_BEFORE_KEYS[tag] :: 2], node[_BEFORE_KEYS[tag] + 1 :: 2]))
        else:
            children = list(enumerate(node[1:])) if tag in ("list", "tuple") else []
        plain = ((unwrapped(key), child) for key, child in children)
        simple = [(key, child) for key, child in plain if type(key) in (str, int)]
        pending += [(f"{path}.{key}", child) for key, child in reversed(simple)]


def weights(manifest: Manifest) -> dict[str, Node]:
    """A run's weights by name, or every tensor of a tree by key path."""
    return dict(_walk(manifest.state.get("weights", manifest.state.get("tree"))))


def rows(node: Node) -> Iterator[int]:
    """Every row of the tensor table that a node refers to."""
    pending = [node]
    while pending:
        if (index := tensor_index(node := pending.pop())) is not None:
            yield index
        elif type(node) in (dict, tuple):
            pending += node.values() if type(node) is dict else node
