"""Match and load any optimizer together with those inside it.

Each inner optimizer that has a record is matched by parameter name. It then gets its state either
straight from us, or within its wrapper's state_dict if that is where it was saved from.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from mmweights.format import nodes
from mmweights.format.records import Node
from mmweights.state import pairing, wrappers
from mmweights.state.hooks import uncast
from mmweights.state.hooks.deferred import DeferredCopies
from mmweights.state.optimizers import nested, positions
from mmweights.state.optimizers.load import load_optimizer, loading, state_dict_of
from mmweights.state.optimizers.match import OptimizerPlan, match_optimizer
from mmweights.state.optimizers.record import inner_records, is_wrapped, referred_number
from mmweights.state.originals import Originals
from mmweights.state.plan import Action, LoadContext, Phase


@dataclass(frozen=True)
class _WrapperPlan:
    """How a wrapper whose state_dict has a layout of its own is to get its saved state."""

    wrapper: Any
    state_dict: Any
    sharded: dict[int, Tensor]  # The DTensors in that state_dict, which have yet to get their rows.
    orders: positions.Orders
    contained: dict[str, OptimizerPlan]  # The inner optimizers whose state is in it, by number.
    is_converted: bool  # It came from another format.


def plan_optimizer(
    optimizer: Any, label: str, record: dict[str, Node], load: LoadContext
) -> list[Action]:
    """Return the actions that load an optimizer, and add what does not fit to the load's report."""
    inside = nested.inner_optimizers(optimizer)
    if problem := _why_another_kind(optimizer, record, inside):
        load.report.conflicts.append(f"{label}: {problem}; pass opt=None for weights alone")
        return []
    inner_plans = _match_inner(inside, label, record, load)
    if not is_wrapped(record):
        plan = match_optimizer(optimizer, label, record, load)
        in_saved_order = _needs_saved_order(plan, record, load)
        load_outer = partial(load_optimizer, plan, load, in_saved_order)
        separate = list(inner_plans.values())
    elif load.report.conflicts:
        return []  # The load is going to be refused.
    else:
        wrapper_plan = _match_wrapper(optimizer, label, record, inner_plans, load)
        load_outer = partial(_load_wrapper, wrapper_plan, load)
        separate = [
            inner for number, inner in inner_plans.items() if number not in wrapper_plan.contained
        ]

    actions = [Action(Phase.STATE, partial(_load_all, optimizer, separate, load_outer, load))]
    if not record["class"] and any(inner is not optimizer for inner in inside.values()):
        warn = partial(nested.warn_of_left_out, optimizer, label, load, restored=())
        actions.append(Action(Phase.STATE, warn))
    return actions


def _why_another_kind(
    optimizer: Any, record: dict[str, Node], inside: dict[str, Any]
) -> str | None:
    """Return why a record is not that of this kind of wrapper, or None if it may be."""
    saved_class = record["class"]
    live_class = wrappers.optimizer_class_name(optimizer)
    if is_wrapped(record):
        is_another = saved_class not in ("", live_class)
    else:
        is_another = nested.has_own_shape(optimizer)
    if is_another:
        return f"saved {saved_class or 'a plain optimizer'}, given {live_class}"
    if not inner_records(record).keys() <= inside.keys():
        return f"saved with more optimizers inside than this {live_class} has"
    return None


def _match_inner(
    inside: dict[str, Any], label: str, record: dict[str, Node], load: LoadContext
) -> dict[str, OptimizerPlan]:
    """Return the plan of each inner optimizer that has a record, by number."""
    labels = {}  # Of those that have a place in the wrapper's state_dict.
    if is_wrapped(record):
        for path, reference in nodes.find(record["state"], ("optimizer",)):
            labels[referred_number(reference)] = label + path
    plans = {}
    for number, inner_record in inner_records(record).items():
        inner_label = labels.get(number) or nested.inner_label(label, number)
        plans[number] = match_optimizer(inside[number], inner_label, inner_record, load)
    return plans


def _needs_saved_order(plan: OptimizerPlan, record: dict[str, Node], load: LoadContext) -> bool:
    """Return whether a standard wrapper has state by position, and its parameters have moved.

    A Lookahead keeps such tensors beside its state. Report a conflict if they cannot follow.
    """
    optimizer = plan.optimizer
    if not plan.pairing.moved or not nested.has_inner_optimizers(optimizer):
        return False
    if not any(load.loader.info(row).shape for row in nodes.rows(record.get("other"))):
        return False
    all_share_groups = _sharing_groups(optimizer) == wrappers.leaf_optimizers(optimizer)
    if not (_can_follow(plan, record) and all_share_groups):
        load.report.conflicts.append(f"{plan.label}: {positions.MOVED}")
    return True


def _can_follow(plan: OptimizerPlan, wrapper_record: dict[str, Node]) -> bool:
    """Return whether a wrapper's state comes right if these parameters stand in saved order."""
    return bool(wrapper_record.get("by_parameter") and plan.pairing.saved_order)


def _match_wrapper(
    wrapper: Any,
    label: str,
    record: dict[str, Node],
    inner_plans: dict[str, OptimizerPlan],
    load: LoadContext,
) -> _WrapperPlan:
    node = record["state"]
    orders = positions.plan(wrapper, record, load)
    moved_plans = (plan for plan in inner_plans.values() if plan.pairing.moved)
    can_follow = orders is not None and all(_can_follow(plan, record) for plan in moved_plans)
    if not can_follow and nodes.rows(node):
        load.report.conflicts.append(f"{label}: {positions.MOVED}")

    contained = {}

    def build_inner_state_dict(number: str) -> Any:
        contained[number] = inner_plans[number]
        return state_dict_of(contained[number], load, in_saved_order=True)

    builders = {
        **Originals(wrapper.state_dict, label, load).builders,
        "optimizer": build_inner_state_dict,
    }
    sharded = {}
    if load.is_sharded:
        sharded = pairing.sharded_targets(node, nested.present_state(wrapper), load)
    homes = pairing.homes(node, wrapper.state_dict, load)
    state_dict = load.loader.value(node, homes, builders, sharded)
    is_converted = not record["class"]
    return _WrapperPlan(wrapper, state_dict, sharded, orders or [], contained, is_converted)


def _load_all(
    optimizer: Any, separate: list[OptimizerPlan], load_outer: Callable[[], None], load: LoadContext
) -> None:
    """Load the inner optimizers that get their state from us, and then the outer one."""
    sharing_groups = _sharing_groups(optimizer)
    for plan in separate:
        load_optimizer(plan, load)
    load_outer()
    # A load makes new groups. Those that were shared must stay so, for a scheduler's sake.
    for inner in sharing_groups:
        if _group_ids(inner) != _group_ids(optimizer):
            inner.param_groups = optimizer.param_groups


def _load_wrapper(plan: _WrapperPlan, load: LoadContext) -> None:
    load.loader.copy(list(plan.sharded.items()))
    with positions.arranged(plan.orders), ExitStack() as inner_loads:
        for inner in plan.contained.values():
            inner_loads.enter_context(loading(inner, load, in_saved_order=True))
        copies = DeferredCopies(load.loader)
        with copies:
            if plan.is_converted:  # Torch then moves the state to its parameters' devices.
                plan.wrapper.load_state_dict(plan.state_dict)
            else:
                uncast.load_state_dict(plan.wrapper, plan.state_dict)
        copies.flush()


def _sharing_groups(optimizer: Any) -> list[Any]:
    """Return the leaf optimizers in an optimizer that have its very own dicts for groups."""
    outer_ids = _group_ids(optimizer)
    return [leaf for leaf in wrappers.leaf_optimizers(optimizer) if _group_ids(leaf) == outer_ids]


def _group_ids(optimizer: Any) -> list[int]:
    return list(map(id, getattr(optimizer, "param_groups", ())))
