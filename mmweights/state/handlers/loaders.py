"""The handler for stateful data loaders, which need more than their state_dict to be exact."""

from collections.abc import Sized
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from mmweights.errors import warn
from mmweights.format import contents
from mmweights.format.records import Node
from mmweights.format.values import refuse
from mmweights.state import generators, private
from mmweights.state.handlers import objects
from mmweights.state.names import Names
from mmweights.state.plan import Load, Phase, Step
from mmweights.state.wrappers import inner_loader
from mmweights.tensors import codec
from mmweights.tensors.table import Table

# These draw an epoch's order when it starts, and keep no record of what they drew it from.
_FORGETFUL = (RandomSampler.__iter__, SubsetRandomSampler.__iter__, WeightedRandomSampler.__iter__)

KINDS, export = objects.KINDS, objects.export


def matches(value: Any) -> bool:
    return isinstance(value, DataLoader) and objects.matches(value)


def require_state(value: Any, label: str) -> None:
    # Accelerate's wrapper has a state_dict method even around a loader that has none.
    if not hasattr(inner_loader(value), "state_dict"):
        raise refuse(label, "this loader has no state; use torchdata's StatefulDataLoader")


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    require_state(value, label)
    # Asking a loader that has just been restored would start it, perhaps before its set_epoch.
    state = private.unstarted_state(inner_loader(value)) or value.state_dict()
    record = objects.record_of(value, state, label, table)
    if problem := _lost_order(value, label, record["state"]):
        warn(problem)
    return {**record, "loader": codec.encode(_left_out(value), label, table, "extra")}


def plan(value: Any, label: str, record: dict[str, Node], load: Load) -> list[Step]:
    steps = objects.plan(value, label, record, load)
    left_out = load.loader.value(record.get("loader", {}))
    length = _length(value)
    if length != left_out.get("length", length):
        if private.batches_into_epoch(record["state"]):
            load.report.inexact.append(
                f"{label} was saved with a dataset of {left_out['length']} items, and now has "
                f"{length}. The rest of this epoch would repeat or skip some."
            )
    elif problem := _lost_order(value, label, record["state"]):
        load.report.inexact.append(problem)
    return steps and [*steps, Step(Phase.CLOSED, partial(_finish, value, left_out, load))]


def _lost_order(loader: Any, label: str, state: Node) -> str | None:
    """Say why a loader could not find its place in the epoch from this state, if it could not."""
    sampler = _sampler(inner_loader(loader))
    if _forgets_order(sampler, state) and 0 < private.batches_into_epoch(state) < len(loader):
        return (
            f"{label} cannot resume in the middle of this epoch: its state has nothing of its "
            f"{type(sampler).__name__}. Use StatefulDataLoader(shuffle=True), or a sampler with "
            "state_dict() and load_state_dict(). With Accelerate on several ranks, prepare a plain "
            "DataLoader with use_seedable_sampler=True and a data_seed."
        )
    return None


def _sampler(value: Any) -> Any:
    """The innermost, however often it has been wrapped into batches and shares."""
    inner = (getattr(value, name, None) for name in ("batch_sampler", "sampler"))
    found = next((item for item in inner if item is not None and item is not value), None)
    return value if found is None else _sampler(found)


def _forgets_order(sampler: Any, state: Node) -> bool:
    if getattr(type(sampler), "__iter__", None) in _FORGETFUL and not hasattr(
        sampler, "state_dict"
    ):
        return True
    # torchdata's own keeps its generator's state, but a wrapper around it may not pass that on.
    is_torchdatas = type(sampler).__module__.startswith("torchdata.")
    return is_torchdatas and hasattr(sampler, "generator") and not contents.rows(state)


def _length(loader: Any) -> int | None:
    dataset = inner_loader(loader).dataset
    try:
        return len(dataset) if isinstance(dataset, Sized) else None
    except (TypeError, NotImplementedError):  # A wrapper around a stream.
        return None


def _left_out(loader: Any) -> dict[str, Any]:
    left_out: dict[str, Any] = {"length": _length(loader)}
    # Each epoch draws its workers' seed from this, which the sampler's state does not cover.
    if isinstance(generator := inner_loader(loader).generator, torch.Generator):
        left_out["generator"] = generators.get_state(generator)
    if inner_loader(loader) is not loader and hasattr(loader, "iteration"):
        # Accelerate calls an epoch finished at its last batch, but counts it only after that.
        on_last = loader.gradient_state.active_dataloader is loader and loader.end_of_dataloader
        left_out["epoch"] = loader.iteration + on_last
    return left_out


def _finish(loader: Any, left_out: dict[str, Any], load: Load) -> None:
    base = inner_loader(loader)
    if base is not loader and "epoch" in left_out:
        loader.set_epoch(left_out["epoch"])
    if "generator" in left_out and base.generator is not None:
        generators.set_state(base.generator, left_out["generator"])
        load.generators.append(base.generator)
    objects.start_unnoticed(base, load)
    if base is not loader:  # Or Accelerate would report the first batch until it has had the next.
        loader.dl_state_dict = private.unstarted_state(base) or base.state_dict()
