"""The handler for stateful data loaders, which need more than their state_dict to be exact."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from mmweights.errors import warn
from mmweights.format.records import Node
from mmweights.format.values import refuse
from mmweights.state.handlers import generators, objects
from mmweights.state.names import Names
from mmweights.state.plan import Load, Phase, Step
from mmweights.state.wrappers import inner_loader
from mmweights.tensors import codec
from mmweights.tensors.table import Table

# These draw an epoch's order when it starts, and keep no record of what they drew it from.
_FORGETFUL = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


KINDS, export = objects.KINDS, objects.export


def matches(value: Any) -> bool:
    return isinstance(value, DataLoader) and objects.matches(value)


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    # Accelerate's wrapper has a state_dict method even around a loader that has none.
    if not hasattr(inner_loader(value), "state_dict"):
        raise refuse(label, "this loader has no state; use torchdata's StatefulDataLoader")
    record = objects.capture(value, label, names, table)
    return {**record, "loader": codec.encode(_left_out(value, label), label, table, "extra")}


def plan(value: Any, label: str, record: dict[str, Node], load: Load) -> list[Step]:
    steps = objects.plan(value, label, record, load)
    left_out = load.loader.value(record.get("loader", {}))
    return steps and [*steps, Step(Phase.CLOSED, partial(_finish, value, left_out))]


def _left_out(loader: Any, label: str) -> dict[str, Any]:
    sampler = getattr(inner_loader(loader).batch_sampler, "sampler", inner_loader(loader).sampler)
    if type(sampler) in _FORGETFUL:
        warn(
            f"{label} would resume in the middle of an epoch in another order: torch's "
            f"{type(sampler).__name__} has no state. Use StatefulDataLoader(shuffle=True), or a "
            "sampler with state_dict() and load_state_dict()."
        )
    left_out: dict[str, Any] = {}
    # Each epoch draws its workers' seed from this, which the sampler's state does not cover.
    if isinstance(generator := inner_loader(loader).generator, torch.Generator):
        left_out["generator"] = generators.get_state(generator)
    if inner_loader(loader) is not loader and hasattr(loader, "iteration"):
        # Accelerate calls an epoch finished at its last batch, but counts it only after that.
        on_last = loader.gradient_state.active_dataloader is loader and loader.end_of_dataloader
        left_out["epoch"] = loader.iteration + on_last
    return left_out


def _finish(loader: Any, left_out: dict[str, Any]) -> None:
    """Call after load_state_dict, and before the global generators are put back."""
    base = inner_loader(loader)
    if base is not loader and "epoch" in left_out:
        loader.set_epoch(left_out["epoch"])
    # A loader only notes its state, and draws a seed when it next starts, which the run that never
    # stopped did not do. Asking for its state starts it now.
    state = base.state_dict()
    if base is not loader:
        loader.dl_state_dict = state  # Or a save before the next batch would hold the first.
    if "generator" in left_out and base.generator is not None:
        generators.set_state(base.generator, left_out["generator"])
