"""Match a standard optimizer's record against a live optimizer. Nothing live changes here."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from mmweights.errors import join_first_few
from mmweights.format import nodes
from mmweights.format.records import Node
from mmweights.ranks import shards
from mmweights.state import pairing
from mmweights.state.optimizers.by_name import Pairing, pair_parameters
from mmweights.state.optimizers.groups import match_groups
from mmweights.state.optimizers.moments import Moments, Owner
from mmweights.state.optimizers.record import (
    OptimizerRecord,
    group_numbers,
    names_of,
    parameters,
)
from mmweights.state.originals import Originals
from mmweights.state.plan import Copy, LoadContext
from mmweights.state.wrappers import inner_optimizer
from mmweights.tensors import layout

# State that has its parameter's shape in every torch optimizer: the check on a match by position.
_SHAPED_LIKE_PARAMETER = {
    *("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg"),
    *("sum", "exp_inf", "ax", "prev"),
}


@dataclass
class OptimizerPlan:
    """How one standard optimizer is to get its saved state."""

    optimizer: Any
    label: str
    saved: OptimizerRecord
    names: list[list[str]]  # Of each live parameter, by position.
    settings: list[dict[str, Any]]  # For each live group.
    copies: list[Copy]  # Into tensors that the optimizer has already.
    pairing: Pairing = field(default_factory=Pairing)
    state: dict[int, Any] = field(default_factory=dict)  # Decoded, by live position.

    def is_left_out(self, position: int, load: LoadContext) -> bool:
        """Return whether a parameter gets no state, because its saved weight does not fit it."""
        mismatched = load.report.mismatched
        return bool(mismatched) and any(name in mismatched for name in self.names[position])


def match_optimizer(
    optimizer: Any, label: str, record: dict[str, Node], load: LoadContext
) -> OptimizerPlan:
    """Return the plan for loading an optimizer, and add what does not fit to the load's report."""
    builders = Originals(optimizer.state_dict, label, load).builders
    sharded = _sharded_beside_state(record, load)
    saved = OptimizerRecord.read(record, partial(load.loader.value, more=builders, given=sharded))
    names = names_of(optimizer, load.names.parameters)

    groups = match_groups(optimizer, label, saved)
    load.report.add(groups.problems)
    plan = OptimizerPlan(optimizer, label, saved, names, groups.settings, list(sharded.items()))
    if load.report.conflicts:
        return plan  # The load is going to be refused, so allocate no state.

    plan.pairing = pair_parameters(optimizer, label, names, saved, load)
    load.report.add(plan.pairing.problems)
    sources = _match_outside_parameters(plan, record, load)
    moments = Moments(load.loader, parameters(optimizer), builders)
    _build_state(plan, sources, moments, load)
    plan.copies += moments.copies
    if not _is_torchs(optimizer):
        _report_state_on_other_ranks(plan, load)
    return plan


def _is_torchs(optimizer: Any) -> bool:
    return type(inner_optimizer(optimizer)).__module__.startswith("torch.optim.")


def _sharded_beside_state(record: dict[str, Node], load: LoadContext) -> dict[int, Tensor]:
    """Return new DTensors by row, for what a wrapper keeps of an inner optimizer beside its own."""
    if not load.is_sharded:
        return {}
    beside = {key: record.get(key) for key in ("other", "other_state")}
    return pairing.sharded_targets(beside, None, load)


def _match_outside_parameters(
    plan: OptimizerPlan, record: dict[str, Node], load: LoadContext
) -> dict[int, int]:
    """Plan the values of the parameters that are in no model, which the optimizer's record holds.

    Return the sources of the plan's pairing, less those of such parameters as do not fit.
    """
    saved = plan.saved
    saved_values = saved.outside or _exported_outside_values(saved, record)
    live = parameters(plan.optimizer)
    sources = dict(plan.pairing.sources)
    unrestored = []
    for position, source in plan.pairing.sources.items():
        parameter = live[position]
        if id(parameter) in load.names.parameters:
            continue
        name = plan.names[position][0]
        label = f"{plan.label}.{name}"
        if saved.names is None and name not in saved_values:
            if id(parameter) not in load.filled:
                unrestored.append(label)
            continue
        node = saved_values.get(saved.names[source] if saved.names else name)
        if copy := _match_value(node, parameter, label, load):
            plan.copies.append(copy)
        else:
            del sources[position]
    if unrestored:
        load.report.unrestored += unrestored
        load.report.inexact.append(
            f"Not restored: {join_first_few(unrestored)}. The optimizer trains these, they are in "
            "no model, and the file does not say where they are. Pass them in extra by their keys."
        )
    return sources


def _exported_outside_values(saved: OptimizerRecord, record: dict[str, Node]) -> dict[str, Node]:
    """Return those values from a file that was exported from one of our checkpoints."""
    if saved.names is not None:
        return {}
    other = dict(nodes.children(record.get("other", {})))
    return dict(nodes.children(other.get("outside")))


def _match_value(node: Node, parameter: Tensor, label: str, load: LoadContext) -> Copy | None:
    """Return the copy that gives a parameter its saved value, or report why there is none."""
    row = nodes.tensor_row(node)
    if row is None:
        load.report.missing.append(label)
    elif problem := pairing.why_unfit(load.loader.info(row), parameter):
        load.report.mismatched[label] = problem
    elif parameter.is_meta:
        load.report.conflicts.append(f"{label}: this tensor is on the meta device")
    else:
        load.loader.need(row, parameter)
        return row, parameter
    return None


def _build_state(
    plan: OptimizerPlan, sources: dict[int, int], moments: Moments, load: LoadContext
) -> None:
    """Decode each parameter's state into the plan. Its tensors get their values later."""
    saved = plan.saved
    live = parameters(plan.optimizer)
    groups = group_numbers(plan.optimizer)
    present_state = getattr(plan.optimizer, "state", {})
    is_torchs = _is_torchs(plan.optimizer)
    uses: Counter[int] = Counter()  # Of each saved position.
    for position, source in sources.items():
        parameter = live[position]
        node = saved.state[source]
        saved_dtype = saved.dtypes[source] if source < len(saved.dtypes) else None
        loaded = _as_loaded(parameter, saved_dtype, load) if load.assign else parameter
        if node is None or loaded.is_meta or plan.is_left_out(position, load):
            continue
        if saved.names is None and is_torchs:
            _check_shapes(node, loaded, f"{plan.label}.{plan.names[position][0]}", load)
        row = load.weights.rows.get(id(parameter))
        info = None if row is None else load.loader.info(row)
        group = plan.settings[groups[position]]
        owner = Owner(loaded, group, saved_dtype, info, uses[source], is_torchs)
        uses[source] += 1
        plan.state[position] = moments.build(node, present_state.get(parameter), owner)
        load.loader.check_ahead()


def _as_loaded(parameter: Tensor, saved_dtype: str | None, load: LoadContext) -> Tensor:
    """Return a tensor with the device, dtype and strides that assign=True will give a parameter."""
    loaded = parameter
    if not is_lazy(parameter) and layout.is_copyable(parameter):
        loaded = load.weights.assigned.get(layout.identity(parameter), parameter)
    if loaded.is_meta and load.weights.needs_hooks and not shards.is_sharded(loaded):
        # A load hook may yet give it a value, under a name that only the hook knows.
        return torch.empty_like(loaded, dtype=layout.DTYPES.get(saved_dtype or ""), device="cpu")
    return loaded


def _check_shapes(state: Node, parameter: Tensor, label: str, load: LoadContext) -> None:
    """Report state that was paired by position alone, and cannot be this parameter's."""
    if type(state) is not dict or is_lazy(parameter):
        return
    for key, node in state.items():
        row = nodes.tensor_row(node)
        if key not in _SHAPED_LIKE_PARAMETER or row is None:
            continue
        shape = load.loader.info(row).shape
        if shape != parameter.shape:
            problem = f"saved {list(shape)}, parameter has {list(parameter.shape)}"
            load.report.conflicts.append(f"{label}.{key}: {problem}")


def _report_state_on_other_ranks(plan: OptimizerPlan, load: LoadContext) -> None:
    """Report the trained parameters with no state, if one of several ranks saved alone.

    Some optimizers, such as distributed Muon, keep each parameter's state on one rank.
    """
    contents = load.manifest.contents
    one_saved_alone = len(contents.ranks) == 1 and contents.world > 1
    if not one_saved_alone or not any(plan.state.values()):
        return
    lacking = [
        plan.names[position][0]
        for position, parameter in enumerate(parameters(plan.optimizer))
        if parameter.requires_grad and not plan.state.get(position)
    ]
    if lacking:
        load.report.unrestored += [f"{plan.label}.{name}" for name in lacking]
        load.report.inexact.append(
            f"Rank {contents.ranks[0].rank} saved alone, and its {plan.saved.class_name} had no "
            f"state for {join_first_few(lacking)}. Other ranks may have held that. To keep every "
            "rank's, call save_flat on all of them with group=."
        )
