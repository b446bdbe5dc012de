"""Warn of state that a resume can see and that no checkpoint holds."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from mmweights.errors import join_first_few
from mmweights.format import nodes
from mmweights.format.records import Contents
from mmweights.state import generators, wrappers
from mmweights.state.live import Live, optimizer_label

# How far to look for the optimizer that an object refers to: so many references deep, and at so
# many items of each list.
_SEARCH_DEPTH = 3
_SEARCH_WIDTH = 8


def warnings(live: Live, saved: Contents, with_rng: bool) -> Iterator[str]:
    """Yield a message for each kind of such state that the live objects have."""
    if labels := _optimizers_without_their_scheduler(live, saved):
        yield (
            f"A scheduler drives {join_first_few(labels)}, but was passed neither to the save nor "
            "to this load, so it starts afresh. Pass it to both in extra."
        )
    layers = _layers_with_cudnn_dropout(live) if with_rng and saved.rng else []
    if layers:
        yield (
            f"The resume is not exact: cuDNN keeps the dropout state of {join_first_few(layers)} "
            "to itself. Stack single layers with nn.Dropout between them instead."
        )


def _layers_with_cudnn_dropout(live: Live) -> list[str]:
    return [
        prefix.rstrip(".") or type(module).__name__
        for prefix, module in live.names.modules()
        if generators.uses_cudnn_dropout(module)
    ]


def _optimizers_without_their_scheduler(live: Live, saved: Contents) -> list[str]:
    """Return the labels of the optimizers that a scheduler drives, if nothing would restore it."""
    scheduled = {name: each for name, each in live.optimizers.items() if _is_scheduled(each)}
    if not scheduled:
        return []
    referred_to: set[int] = set()
    for value in live.objects.values():
        referred_to.update(map(id, _reachable_from(value, _SEARCH_DEPTH)))
    labels = [
        optimizer_label(name)
        for name, optimizer in scheduled.items()
        if referred_to.isdisjoint(map(id, wrappers.optimizers_in(optimizer)))
    ]
    return [] if not labels or _may_hold_a_scheduler(saved, live) else labels


def _is_scheduled(optimizer: Any) -> bool:
    # Every scheduler adds this setting.
    return any("initial_lr" in group for group in wrappers.groups_of(optimizer))


def _reachable_from(value: Any, depth: int) -> Iterator[Any]:
    """Yield a value, and what it refers to through attributes and the first items of lists."""
    yield value
    if depth == 0 or isinstance(value, nn.Module | Tensor):
        return
    if type(value) in (list, tuple):
        referred = value[:_SEARCH_WIDTH]
    else:
        referred = getattr(value, "__dict__", {}).values()
    for item in referred:
        yield from _reachable_from(item, depth - 1)


def _may_hold_a_scheduler(saved: Contents, live: Live) -> bool:
    """Return whether a checkpoint may have a scheduler's state that no passed scheduler takes."""
    if saved.objects.keys() - live.objects.keys():
        return True  # The load names that object already, as one that was not passed.
    # The state may be there for the caller to restore, or be part of another object's.
    others = {key: record for key, record in saved.objects.items() if "schedulers" not in record}
    places = {"plain": saved.extra, "objects": others, "wrappers": saved.optimizers}
    return nodes.has_key(places, "last_epoch")
