"""Take a checkpoint's weights from under a key, such as those of an average in `extra`."""

from collections.abc import Container, Iterator
from dataclasses import replace

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format import nodes
from mmweights.format.records import MAX_NESTING, Contents, Node
from mmweights.state.handlers import modules
from mmweights.state.live import object_label
from mmweights.state.modules.record import SavedModule
from mmweights.state.names import under

_WRAPPED = "module."  # Where AveragedModel, timm's averages and DDP have the model.
_WRAPPERS_OWN = "n_averaged"


def select(own: Contents, whole: Contents, key: str, where: object) -> Contents:
    """Return one rank's contents with the weights that are under a key. Or raise, and list keys.

    A key is the path of a module or a state_dict. It may go on into the names of its weights.
    """
    # As with a model's buffers, the first rank's stand in where the ranks differed.
    by_path = dict(_state_dicts(whole)) | dict(_state_dicts(own))
    module = by_path.get(key) or _within(by_path, key)
    if not module:
        keys = join_first_few(map(repr, [*filter(None, by_path), *own.parts]))
        advice = f"It has {keys}." if keys else "It has only the model's own: leave the key out."
        raise CheckpointError(f"{where} has no weights under the key {key!r}. {advice}")
    return replace(
        own,
        weights=module.weights,
        metadata=module.metadata,
        parts=[],
        pretrained=None,
        converted=own.converted or own.is_tree,
        is_tree=False,
    )


def unwrapped(saved: Contents, live_prefixes: Container[str] = ()) -> Contents:
    """Return contents with the bare model's names, unless the live model is such a wrapper too."""
    while _WRAPPED not in live_prefixes and _is_wrapped(saved.weights):
        weights = under(_WRAPPED, saved.weights)
        saved = replace(saved, weights=weights, metadata=under(_WRAPPED, saved.metadata))
    return saved


def _is_wrapped(weights: dict[str, Node]) -> bool:
    names = weights.keys() - {_WRAPPERS_OWN}
    return bool(names) and all(name.startswith(_WRAPPED) for name in names)


def _state_dicts(saved: Contents) -> Iterator[tuple[str, SavedModule]]:
    """Yield each module and each dict of tensors after its key path. The model's is empty."""
    for key, record in saved.objects.items():
        if record.get("kind") == "module":
            yield key, SavedModule.from_record(record, object_label(key))
        elif record.get("kind") == "object":
            yield from _dicts_of_tensors(key, record["state"])
    for key, node in nodes.children(saved.tree if saved.is_tree else saved.extra):
        yield from _dicts_of_tensors(str(key), node)
    yield "", SavedModule(saved.weights, saved.metadata)


def _dicts_of_tensors(path: str, node: Node, depth: int = 0) -> Iterator[tuple[str, SavedModule]]:
    node = nodes.unwrapped(node)
    children = nodes.children(node) if depth < MAX_NESTING else []
    has_tensors = any(nodes.tag_of(child) in nodes.TENSOR_TAGS for _, child in children)
    if has_tensors and nodes.is_dict(node):
        yield path, SavedModule.from_record(modules.from_state_dict(node, path), path)
    for key, child in children:
        yield from _dicts_of_tensors(f"{path}.{key}", child, depth + 1)


def _within(by_path: dict[str, SavedModule], key: str) -> SavedModule | None:
    """Return the part of a module whose names, after the module's own path, begin with a key."""
    for path, module in by_path.items():
        start = f"{path}." if path else ""
        prefix = f"{key.removeprefix(start)}."
        weights = under(prefix, module.weights) if key.startswith(start) else {}
        if weights:
            return SavedModule(weights, under(prefix, module.metadata))
    return None
