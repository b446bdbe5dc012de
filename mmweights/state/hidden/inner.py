"""Optimizers that an object in `extra` holds, and that its own state_dict leaves out."""

from functools import partial
from typing import Any

from mmweights.format.records import Node
from mmweights.state.live import Live
from mmweights.state.optimizers import nested
from mmweights.state.optimizers.capture import capture_standard
from mmweights.state.optimizers.load import OptimizerLoad
from mmweights.state.optimizers.record import inner_records
from mmweights.state.plan import Load, Phase, Step
from mmweights.state.wrappers import leaf_optimizers
from mmweights.tensors.table import Table


def _saved_elsewhere(holder: Any, live: Live) -> set[int]:
    """Return the ids of the optimizers that come before a holder among those that step."""
    found: set[int] = set()
    for other in live.stepping.values():
        if other is holder:
            break
        found.update(map(id, leaf_optimizers(other)))
    return found


def capture(holder: Any, label: str, live: Live, table: Table) -> dict[str, Node]:
    """Return the fields to add to a holder's record."""
    elsewhere, inner = _saved_elsewhere(holder, live), {}
    for number, core in nested.left_out(holder, *nested.state_and_sources(holder)):
        if id(core) not in elsewhere:
            path = f"{label}.inner{number}"
            record = capture_standard(core, core.state_dict(), path, live.names, table)
            inner[str(number)] = record
    return {"inner": inner} if inner else {}


def plan(holder: Any, label: str, record: dict[str, Node], live: Live, load: Load) -> list[Step]:
    inside = {str(number): core for number, core in enumerate(leaf_optimizers(holder))}
    saved = inner_records(record)
    if not saved.keys() <= inside.keys():
        kind = type(holder).__name__
        load.report.mismatched[label] = f"saved with more optimizers inside than this {kind} has"
        return []
    loads = [OptimizerLoad(inside[n], f"{label}.inner{n}", own, load) for n, own in saved.items()]
    steps = [Step(Phase.STATE, own.apply) for own in loads]
    if label in live.stepping:
        restored = _saved_elsewhere(holder, live) | {id(inside[number]) for number in saved}
        look = partial(nested.warn_of_left_out, holder, label, load, restored)
        steps.append(Step(Phase.CLOSED, look))
    return steps
