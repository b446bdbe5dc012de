"""The handler for anything else with a state_dict: schedulers, scalers, averages.

Handler describes its functions.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from mmweights.format import nodes
from mmweights.format.records import Node
from mmweights.state import generators, originals, pairing, private, schedulers, wrappers
from mmweights.state.hooks.deferred import DeferredCopies
from mmweights.state.names import Names
from mmweights.state.optimizers import nested, positions
from mmweights.state.originals import ObjectState, Originals
from mmweights.state.plan import Action, LoadContext, Phase
from mmweights.tensors import codec
from mmweights.tensors.table import Table

KINDS = ("object", "scheduler")


def matches(value: Any) -> bool:
    return originals.is_stateful(value)


def is_iterable(value: Any) -> bool:
    """Return whether an object may be or hold a data loader, which its state_dict() would start."""
    return hasattr(value, "__iter__")


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    if not wrappers.holds_optimizers(value):
        return record_of(value, value.state_dict(), label, table)
    state, sources = nested.state_and_sources(value)
    record = record_of(value, state, label, table)
    if sources:
        optimizers = {str(source.number): source.optimizer for source in sources}
        record |= positions.capture(value, state, optimizers, names)
    return record


def record_of(value: Any, state: Any, label: str, table: Table) -> dict[str, Node]:
    """Return the record of an object that has this state."""
    hook = originals.object_or_function_parts
    record = {
        "class": type(value).__name__,
        "kind": "scheduler" if isinstance(value, LRScheduler) else "object",
        "state": codec.encode(state, label, table, "extra", sharded=True, more=hook),
    }
    if schedulers.is_schedule(state):
        record["schedulers"] = schedulers.describe(value)
    if is_iterable(value):
        record["iterable"] = True  # Its position means nothing to another number of ranks.
    return record


def from_state_dict(state_dict: Node, label: str) -> dict[str, Node]:
    return {"class": "", "state": state_dict}


def export(record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
    # An object that is given this state_dict then keeps its own functions.
    return decode(nodes.without(record["state"], "placeholder"))


def plan(value: Any, label: str, record: dict[str, Node], load: LoadContext) -> list[Action]:
    node = record["state"]
    present_state = pairing.no_state if is_iterable(value) else value.state_dict
    sharded = pairing.sharded_targets(node, present_state(), load) if load.is_sharded else {}
    own_things = Originals(value.state_dict, label, load)
    homes = pairing.homes(node, present_state, load)
    state = load.loader.value(node, homes, own_things.builders, sharded)

    orders = positions.plan(value, record, load)
    if problem := _why_unfit(value, record, state, own_things.inner_objects, orders):
        load.report.mismatched[label] = problem
    if label in load.report.mismatched:  # Decoding may have found a problem too.
        return []

    actions = []
    if sharded:
        actions.append(Action(Phase.STATE, partial(load.loader.copy, list(sharded.items()))))
    for each in (*own_things.inner_objects, ObjectState(value, state)):
        actions.append(_action_for(each, orders or [], load))
    if is_iterable(value) and not isinstance(value, DataLoader):
        actions.append(Action(Phase.CLOSED, partial(start_without_drawing, value, load)))
    return actions


def _why_unfit(
    value: Any,
    record: dict[str, Node],
    state: Any,
    inner_objects: list[ObjectState],
    orders: positions.Orders | None,
) -> str | None:
    """Return the first reason why an object cannot take its saved state, or None if it can."""
    # Only for schedulers must the class be the same. Other classes may wrap one another.
    are_schedulers = isinstance(value, LRScheduler) and record.get("kind") == "scheduler"
    if are_schedulers and record["class"] != type(value).__name__:
        return f"saved {record['class']}, given {type(value).__name__}"
    for inner in inner_objects:
        if generators.is_generator(inner.value):
            problem = generators.why_unusable(inner.value, inner.state)
            if problem:
                return problem
    if problem := schedulers.why_another_schedule(value, record.get("schedulers"), state):
        return problem
    return positions.MOVED if orders is None else None


def _action_for(target: ObjectState, orders: positions.Orders, load: LoadContext) -> Action:
    if generators.is_generator(target.value):
        return Action(Phase.CLOSED, partial(generators.set_state, target.value, target.state))
    return Action(Phase.STATE, partial(_load_state_dict, target, orders, load))


def _load_state_dict(target: ObjectState, orders: positions.Orders, load: LoadContext) -> None:
    copies = DeferredCopies(load.loader)
    with positions.arranged(orders), copies:
        target.value.load_state_dict(target.state)
    copies.flush()


def start_without_drawing(value: Any, load: LoadContext) -> None:
    """See that the restored loaders in an object leave the generators as they are when they start.

    A loader draws a seed then, which the run that never stopped did not. It must not start yet if
    that can be helped, since the loop has still to call set_epoch.
    """
    attributes = getattr(value, "__dict__", {}).values()
    candidates = map(wrappers.inner_loader, (value, *attributes))
    loaders = [candidate for candidate in candidates if isinstance(candidate, DataLoader)]
    preserve_generators = partial(generators.preserve_rng_state, load.generators)
    for loader in loaders:
        if private.unstarted_state(loader):
            private.around_next_start(loader, preserve_generators)
    if not any(map(private.starts_lazily, loaders)):
        with preserve_generators():
            value.state_dict()  # This starts any loader that is out of sight.
