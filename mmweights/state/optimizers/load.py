"""Load a standard optimizer as its plan says."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from mmweights.state.hooks import uncast
from mmweights.state.optimizers import positions
from mmweights.state.optimizers.match import OptimizerPlan
from mmweights.state.optimizers.record import parameters
from mmweights.state.plan import LoadContext


def load_optimizer(plan: OptimizerPlan, load: LoadContext, in_saved_order: bool = False) -> None:
    """Give an optimizer its saved state.

    With `in_saved_order`, its parameters stand in their saved order meanwhile. A wrapper that
    keeps state by position needs that.
    """
    with loading(plan, load, in_saved_order):
        uncast.load_state_dict(plan.optimizer, state_dict_of(plan, load, in_saved_order))


def state_dict_of(plan: OptimizerPlan, load: LoadContext, in_saved_order: bool) -> dict[str, Any]:
    """Return the state_dict that a live optimizer is to be given."""
    live = parameters(plan.optimizer)
    saved_order = plan.pairing.saved_order if in_saved_order else None
    key_of = {position: key for key, position in enumerate(saved_order or range(len(live)))}
    keys = count()
    groups = [
        {**settings, "params": list(islice(keys, len(group["params"])))}
        for settings, group in zip(plan.settings, plan.optimizer.param_groups)
    ]
    state = dict(plan.saved.other_state)
    for position, parameter_state in plan.state.items():
        # Under load hooks, a weight's size is known to be wrong only now that they have run.
        if not (plan.is_left_out(position, load) or live[position].is_meta):
            state[key_of[position]] = parameter_state
    return {**plan.saved.other, "state": state, "param_groups": groups}


@contextmanager
def loading(plan: OptimizerPlan, load: LoadContext, in_saved_order: bool) -> Iterator[None]:
    """Do all that comes before and after an optimizer's load_state_dict, which the block calls."""
    load.loader.copy(plan.copies)
    optimizer = plan.optimizer
    old_groups = [dict(group) for group in optimizer.param_groups]
    orders = []
    if in_saved_order and plan.pairing.moved and plan.pairing.saved_order:
        live = parameters(optimizer)
        as_saved = [live[position] for position in plan.pairing.saved_order]
        orders.append(positions.Order(optimizer, as_saved))
    with positions.arranged(orders):
        yield
    _keep_tensor_settings(old_groups, optimizer.param_groups)


def _keep_tensor_settings(old_groups: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
    """Put the tensors that were settings back in their groups, with the loaded values.

    A compiled or captured step holds on to a tensor lr.
    """
    # Groups may share a tensor now that they did not when saved. Only the first can then keep it.
    taken_by: dict[int, Any] = {}
    for old_group, group in zip(old_groups, groups):
        for key, old in old_group.items():
            new = group.get(key)
            if _are_alike_tensors(old, new) and taken_by.setdefault(id(old), new) is new:
                with torch.no_grad():
                    group[key] = old.copy_(new)


def _are_alike_tensors(old: Any, new: Any) -> bool:
    return type(old) is type(new) is Tensor and old.shape == new.shape and old.dtype == new.dtype
