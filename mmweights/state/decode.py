"""A checkpoint's contents as ordinary state_dicts, with no live objects to load into."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mmweights.format.contents import for_rank
from mmweights.format.records import Contents, Node
from mmweights.state import handlers
from mmweights.state.handlers import modules, optimizers


def decoded(
    saved: Contents, decode: Callable[[Node], Any], with_optimizer: bool = True
) -> Contents:
    """What `save` was given, or a run's state as its first rank saw it."""
    if saved.is_tree:
        return Contents(is_tree=True, tree=decode(saved.tree))
    own = for_rank(saved, saved.ranks[0].rank if saved.ranks else 0, saved.world)[0]
    weights = {name: decode(node) for name, node in saved.weights.items()}
    found = Contents(weights, parts=saved.parts, step=saved.step, converted=saved.converted)
    found = replace(found, pretrained=saved.pretrained)
    # A file that was converted may have had no versions, and none must be made up for it.
    if saved.metadata or not saved.converted:
        found.metadata.update(modules.export_metadata(saved.weights, saved.metadata, decode))
    for name, record in own.optimizers.items() if with_optimizer else ():
        found.optimizers[name] = optimizers.export(record, name, decode)
    found.extra.update({key: decode(node) for key, node in own.extra.items()})
    for key, record in own.objects.items():
        if (handler := handlers.for_record(record)) is not optimizers or with_optimizer:
            found.extra[key] = handler.export(record, f"extra.{key}", decode)
    return found


def state_dict(contents: Contents) -> Any:
    """The weights of decoded contents."""
    state: Any = OrderedDict(contents.weights)
    if contents.metadata:
        state._metadata = OrderedDict(contents.metadata)
    return state
