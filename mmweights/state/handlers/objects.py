"""The handler for anything else with a state_dict: schedulers, scalers, averages."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from mmweights.errors import join_first_few
from mmweights.format import contents
from mmweights.format.records import Node
from mmweights.state import generators, pairing, private
from mmweights.state.hooks.deferred import DeferredCopies
from mmweights.state.names import Names
from mmweights.state.optimizers import nested, positions
from mmweights.state.originals import Originals, inner_object, is_stateful
from mmweights.state.plan import Load, Phase, Step
from mmweights.state.wrappers import inner_loader, leaf_optimizers, wraps_scheduler
from mmweights.tensors import codec
from mmweights.tensors.table import Table

KINDS = ("object", "scheduler")
_DEPTH = 8  # How far into one another to look for schedulers.

matches = is_stateful


def holds_optimizers(value: Any) -> bool:
    """Return whether an object has optimizers inside, and is not one or their scheduler."""
    if isinstance(value, LRScheduler | Optimizer | nn.Module) or wraps_scheduler(value):
        return False
    return bool(leaf_optimizers(value))


def export(record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
    return decode(contents.without(record["state"], "placeholder"))  # Its own functions stay.


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    if not holds_optimizers(value):
        return record_of(value, value.state_dict(), label, table)
    state, shown = nested.state_and_sources(value)
    held = {str(number): core for number, core, _ in shown}
    order = positions.capture(value, state, held, names) if held else {}
    return record_of(value, state, label, table) | order


def record_of(value: Any, state: Any, label: str, table: Table) -> dict[str, Node]:
    node = codec.encode(state, label, table, "extra", sharded=True, more=inner_object)
    kind = "scheduler" if isinstance(value, LRScheduler) else "object"
    record = {"class": type(value).__name__, "kind": kind, "state": node}
    if _is_schedule(state):
        record["schedulers"] = _schedulers(value)
    if hasattr(value, "__iter__"):
        record["iterable"] = True  # Its position means nothing to another number of ranks.
    return record


def plan(value: Any, label: str, record: dict[str, Node], load: Load) -> list[Step]:
    originals, name = Originals(value.state_dict, label, load), type(value).__name__
    # Asking a loader for its state would start it.
    shown = dict if hasattr(value, "__iter__") else value.state_dict
    node = record["state"]
    sharded = pairing.sharded_targets(node, shown(), load) if load.is_sharded else {}
    state = load.loader.value(node, pairing.homes(node, shown, load), originals.builders, sharded)
    problems = [generators.rejects(*p) for p in originals.inner if generators.is_generator(p[0])]
    problems.append(_other_schedule(value, record, state))
    orders = positions.plan(value, record, load)
    problems.append(positions.MOVED if orders is None else None)
    are_schedulers = isinstance(value, LRScheduler) and record.get("kind") == "scheduler"
    if are_schedulers and record["class"] != name:  # Other classes may wrap one another.
        problems = [f"saved {record['class']}, given {name}"]
    if problem := next(filter(None, problems), load.report.mismatched.get(label)):
        load.report.mismatched[label] = problem
        return []
    steps = [Step(Phase.STATE, partial(load.loader.copy, [*sharded.items()]))] if sharded else []
    steps += [
        Step(Phase.CLOSED, partial(generators.set_state, item, own))
        if generators.is_generator(item)
        else Step(Phase.STATE, partial(_load, item, own, load, orders or []))
        for item, own in (*originals.inner, (value, state))
    ]
    if hasattr(value, "__iter__") and not isinstance(value, DataLoader):
        steps.append(Step(Phase.CLOSED, partial(start_unnoticed, value, load)))
    return steps


def start_unnoticed(value: Any, load: Load) -> None:
    """A restored loader draws a seed when it starts, which the run that never stopped did not.

    It must not start yet if that can be helped, since the loop has still to call set_epoch.
    """
    held = (inner_loader(item) for item in (value, *getattr(value, "__dict__", {}).values()))
    loaders = [item for item in held if isinstance(item, DataLoader)]
    for loader in loaders:
        if private.unstarted_state(loader):
            private.around_next_start(
                loader, partial(generators.preserve_rng_state, load.generators)
            )
    if not any(hasattr(loader, "next_iter_state") for loader in loaders):
        with generators.preserve_rng_state(load.generators):
            value.state_dict()  # Starts any loader that is out of sight.


def _is_schedule(state: Any) -> bool:
    return isinstance(state, dict) and ("last_epoch" in state or "_schedulers" in state)


def _schedulers(value: Any, depth: int = 0) -> str:
    """The classes of the schedulers that an object is, wraps or chains, as "A(B, C)"."""
    held = getattr(value, "__dict__", {}).values() if depth < _DEPTH else ()
    items = (i for item in held for i in (item if type(item) in (list, tuple) else [item]))
    inner = ", ".join(_schedulers(i, depth + 1) for i in items if isinstance(i, LRScheduler))
    if not isinstance(value, LRScheduler):
        return inner
    return f"{type(value).__name__}({inner})" if inner else type(value).__name__


def _other_schedule(value: Any, record: dict[str, Node], state: Any) -> str | None:
    """A scheduler takes any dict without a word, so it has to be told from another here."""
    if not _is_schedule(state) or not (given := _schedulers(value)):
        return None
    if saved := record.get("schedulers"):
        return None if saved == given else f"saved {saved}, given {given}"
    # Saved as a bare state_dict. Its settings give it away, though torch's versions add some.
    theirs, ours = (
        {key for key in map(str, keys) if not key.startswith("_") and key != "verbose"}
        for keys in (state, value.state_dict())
    )
    if theirs - ours and ours - theirs:
        return f"saved with {join_first_few(sorted(theirs - ours))}, unknown to {given}"
    return None


def _load(value: Any, state: Any, load: Load, orders: positions.Orders) -> None:
    copies = DeferredCopies(load.loader, [])
    with positions.arranged(orders), copies:
        value.load_state_dict(state)
    copies.flush()
