"""Remember which checkpoints a model has saved or loaded, as it may replace only those."""

from collections import deque
from collections.abc import Iterable

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from mmweights.state import private
from mmweights.state.names import Tree

_MOST = 256  # Only a run's newest step can be replaced, so this is enough for as many runs.
_ids = WeakIdKeyDictionary()  # By module.


class Lineage:
    """The ids of the checkpoints of some models. This keeps no model alive.

    A model is known by its root, or else by its first and its last layer together. So it stays
    itself when it gains a layer or a wrapper, and is not taken for a twin that shares its trunk.
    """

    def __init__(self, trees: Iterable[Tree] = ()) -> None:
        self._models = [[*map(_ids_of, _marked_modules(tree))] for tree in trees]

    def add(self, checkpoint_id: str) -> None:
        for ids in (ids for model in self._models for ids in model):
            if checkpoint_id not in ids:
                ids.append(checkpoint_id)

    def owned(self) -> frozenset[str]:
        """Return the checkpoints that all the models have saved or loaded."""
        each = [set(root) | (set(first) & set(last)) for root, first, last in self._models]
        return frozenset(set.intersection(*each)) if each else frozenset()

    def related(self) -> frozenset[str]:
        """Return those that any part of any of them has."""
        return frozenset().union(*(ids for model in self._models for ids in model))


def _ids_of(module: nn.Module) -> deque[str]:
    if module not in _ids:
        _ids[module] = deque(maxlen=_MOST)
    return _ids[module]  # type: ignore[no-any-return]


def _marked_modules(tree: Tree) -> list[nn.Module]:
    """Return the root, and the first and the last module that have parameters."""
    marked = [tree.root]
    for places in (tree.places.values(), reversed(tree.places.values())):
        layers = (place.module for place in places if private.own_parameters(place.module))
        marked.append(next(layers, tree.root))
    return marked
