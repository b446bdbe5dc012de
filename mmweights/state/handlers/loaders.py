"""The handler for stateful data loaders, which need more than their state_dict to be exact.

Their records are those of any other object, with one more field, "loader", for what the
state_dict leaves out. Handler describes the functions.
"""

from collections.abc import Callable, Sized
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from mmweights.errors import warn
from mmweights.format import nodes
from mmweights.format.records import Node
from mmweights.format.values import refuse
from mmweights.state import generators, private, wrappers
from mmweights.state.handlers import objects
from mmweights.state.names import Names
from mmweights.state.plan import Action, LoadContext, Phase
from mmweights.state.wrappers import inner_loader
from mmweights.tensors import codec
from mmweights.tensors.table import Table

KINDS = objects.KINDS

# These draw an epoch's order when it starts, and keep no record of what they drew it from.
_UNRECORDED_SHUFFLES = (
    RandomSampler.__iter__,
    SubsetRandomSampler.__iter__,
    WeightedRandomSampler.__iter__,
)


def matches(value: Any) -> bool:
    return isinstance(value, DataLoader) and objects.matches(value)


def require_state(loader: Any, label: str) -> None:
    """Raise if a loader has no state. Accelerate's wrapper has a state_dict method even then."""
    if not hasattr(inner_loader(loader), "state_dict"):
        raise refuse(label, "this loader has no state; use torchdata's StatefulDataLoader")


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    require_state(value, label)
    # Asking a loader that has just been restored would start it, perhaps before its set_epoch.
    state = private.unstarted_state(inner_loader(value)) or value.state_dict()
    record = objects.record_of(value, state, label, table)
    if problem := _why_order_is_lost(value, label, record["state"]):
        warn(problem)
    record["loader"] = codec.encode(_state_left_out(value), label, table, "extra")
    return record


def from_state_dict(state_dict: Node, label: str) -> dict[str, Node]:
    return objects.from_state_dict(state_dict, label)


def plan(value: Any, label: str, record: dict[str, Node], load: LoadContext) -> list[Action]:
    actions = objects.plan(value, label, record, load)
    left_out = load.loader.value(record.get("loader", {}))
    if problem := _why_inexact(value, label, record["state"], left_out):
        load.report.inexact.append(problem)
    if actions:
        actions.append(Action(Phase.CLOSED, partial(_restore_left_out, value, left_out, load)))
    return actions


def export(record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
    return objects.export(record, label, decode)


def _why_inexact(loader: Any, label: str, state: Node, left_out: dict[str, Any]) -> str | None:
    """Return why a loader would not go on with the batches of the saved run, if it would not."""
    length = _dataset_length(loader)
    saved_length = left_out.get("length", length)
    if length == saved_length:
        return _why_order_is_lost(loader, label, state)
    if private.batches_into_epoch(state):
        return (
            f"{label} was saved with a dataset of {saved_length} items, and now has {length}. "
            "The rest of this epoch would repeat or skip some."
        )
    return None


def _why_order_is_lost(loader: Any, label: str, state: Node) -> str | None:
    """Return why a loader could not find its place in the epoch from this state, or None."""
    sampler = _innermost_sampler(inner_loader(loader))
    if _lacks_order(state, sampler) and 0 < private.batches_into_epoch(state) < len(loader):
        return (
            f"{label} cannot resume in the middle of this epoch: its state has nothing of its "
            f"{type(sampler).__name__}. Use StatefulDataLoader(shuffle=True), or a sampler with "
            "state_dict() and load_state_dict(). With Accelerate on several ranks, prepare a plain "
            "DataLoader with use_seedable_sampler=True and a data_seed."
        )
    return None


def _innermost_sampler(outer: Any) -> Any:
    """Return a loader's sampler, however often that has been wrapped into batches and shares."""
    for name in ("batch_sampler", "sampler"):
        inner = getattr(outer, name, None)
        if inner is not None and inner is not outer:
            return _innermost_sampler(inner)
    return outer


def _lacks_order(state: Node, sampler: Any) -> bool:
    """Return whether a sampler shuffles, and a loader's state does not say how."""
    kind = type(sampler)
    shuffles_unrecorded = getattr(kind, "__iter__", None) in _UNRECORDED_SHUFFLES
    if shuffles_unrecorded and not hasattr(sampler, "state_dict"):
        return True
    # torchdata's own keeps its generator's state, but a wrapper around it may not pass that on.
    is_torchdatas = kind.__module__.startswith("torchdata.")
    return is_torchdatas and hasattr(sampler, "generator") and not nodes.rows(state)


def _dataset_length(loader: Any) -> int | None:
    dataset = inner_loader(loader).dataset
    try:
        return len(dataset) if isinstance(dataset, Sized) else None
    except (TypeError, NotImplementedError):  # A wrapper around a stream.
        return None


def _state_left_out(loader: Any) -> dict[str, Any]:
    """Return what an exact resume needs of a loader beside its state_dict."""
    left_out: dict[str, Any] = {"length": _dataset_length(loader)}
    # Each epoch draws its workers' seed from this, which the sampler's state does not cover.
    generator = inner_loader(loader).generator
    if isinstance(generator, torch.Generator):
        left_out["generator"] = generators.get_state(generator)
    epoch = wrappers.loader_epoch(loader)
    if epoch is not None:
        left_out["epoch"] = epoch
    return left_out


def _restore_left_out(loader: Any, left_out: dict[str, Any], load: LoadContext) -> None:
    """Finish the restoring of a loader that has been given its state_dict."""
    inner = inner_loader(loader)
    if "epoch" in left_out:
        wrappers.set_loader_epoch(loader, left_out["epoch"])
    if "generator" in left_out and inner.generator is not None:
        generators.set_state(inner.generator, left_out["generator"])
        load.generators.append(inner.generator)
    objects.start_without_drawing(inner, load)
    wrappers.refresh_loader_state(loader)
