"""Save and restore optimizers that an object in `extra` holds, and its state_dict leaves out."""

from functools import partial
from typing import Any

from mmweights.format.records import Node
from mmweights.state.live import Live, object_label
from mmweights.state.optimizers import nested
from mmweights.state.optimizers.capture import capture_left_out
from mmweights.state.optimizers.load import load_optimizer
from mmweights.state.optimizers.match import match_optimizer
from mmweights.state.optimizers.record import inner_records
from mmweights.state.plan import Action, LoadContext, Phase
from mmweights.tensors.table import Table


def capture(holder: Any, label: str, live: Live, table: Table) -> dict[str, Node]:
    """Return the fields to add to a holder's record."""
    state_dict, sources = nested.state_and_sources(holder)
    not_saved_elsewhere = {
        number: optimizer
        for number, optimizer in nested.left_out(holder, state_dict, sources).items()
        if live.saved_under.get(id(optimizer), label) == label
    }
    records = capture_left_out(not_saved_elsewhere, label, live.names, table)
    return {"inner": records} if records else {}


def plan(key: str, record: dict[str, Node], live: Live, load: LoadContext) -> list[Action]:
    """Return the actions that load the optimizers inside one object. Most objects have none."""
    if key in live.optimizers_in_extra:
        return []  # An optimizer's own plan covers those inside it.
    if key not in live.holders and "inner" not in record:
        return []
    holder = live.objects[key]
    label = object_label(key)
    inside = nested.inner_optimizers(holder)
    records = inner_records(record)
    if not records.keys() <= inside.keys():
        problem = f"saved with more optimizers inside than this {type(holder).__name__} has"
        load.report.mismatched[label] = problem
        return []
    actions = []
    for number, inner_record in records.items():
        inner_label = nested.inner_label(label, number)
        inner_plan = match_optimizer(inside[number], inner_label, inner_record, load)
        actions.append(Action(Phase.STATE, partial(load_optimizer, inner_plan, load)))
    if label in live.stepping:
        restored = {
            id(optimizer)
            for number, optimizer in inside.items()
            if number in records or live.saved_under.get(id(optimizer), label) != label
        }
        warn = partial(nested.warn_of_left_out, holder, label, load, restored)
        actions.append(Action(Phase.CLOSED, warn))
    return actions
