"""Remember which checkpoints a model has saved or loaded, as it may replace only those."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from mmweights.state import private
from mmweights.state.names import Place, Tree

_MAX_IDS = 256  # Only a run's newest step can be replaced, so this is enough for as many runs.
_ids_by_module = WeakIdKeyDictionary()


class _ModelIds(NamedTuple):
    """The checkpoint ids that are noted on three of a model's modules."""

    root: deque[str]
    first_layer: deque[str]
    last_layer: deque[str]


class Lineage:
    """The ids of the checkpoints of some models. This keeps no model alive.

    A model is known by its root, or else by its first and its last layer together. So it stays
    itself when it gains a layer or a wrapper, and is not taken for a twin that shares its trunk.
    """

    def __init__(self, trees: Iterable[Tree] = ()) -> None:
        self._models = list(map(_ids_of_model, trees))

    def add(self, checkpoint_id: str) -> None:
        """Note that the models have saved or loaded a checkpoint."""
        for ids in self._all_ids():
            if checkpoint_id not in ids:
                ids.append(checkpoint_id)

    def owned(self) -> frozenset[str]:
        """Return the checkpoints that all the models have saved or loaded."""
        of_each_model = [
            set(model.root) | (set(model.first_layer) & set(model.last_layer))
            for model in self._models
        ]
        return frozenset(set.intersection(*of_each_model)) if of_each_model else frozenset()

    def related(self) -> frozenset[str]:
        """Return the checkpoints that any part of any of the models has saved or loaded."""
        return frozenset().union(*self._all_ids())

    def _all_ids(self) -> Iterator[deque[str]]:
        for model in self._models:
            yield from model


def _ids_of_model(tree: Tree) -> _ModelIds:
    places = tree.places.values()
    first_layer = _first_with_parameters(places, default=tree.root)
    last_layer = _first_with_parameters(reversed(places), default=tree.root)
    return _ModelIds(_ids_of(tree.root), _ids_of(first_layer), _ids_of(last_layer))


def _first_with_parameters(places: Iterable[Place], default: nn.Module) -> nn.Module:
    return next((place.module for place in places if private.own_parameters(place.module)), default)


def _ids_of(module: nn.Module) -> deque[str]:
    if module not in _ids_by_module:
        _ids_by_module[module] = deque(maxlen=_MAX_IDS)
    return _ids_by_module[module]  # type: ignore[no-any-return]
