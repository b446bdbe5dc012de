"""The things in `extra` that are restored in place: schedulers, scalers, loaders, generators."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from mmweights.errors import DamageError, some
from mmweights.format.records import Node
from mmweights.format.values import refuse
from mmweights.state import dataloaders, rng
from mmweights.state.deferred import DeferredCopies
from mmweights.state.originals import Originals, inner_object, is_stateful, state_of
from mmweights.state.plan import Plan
from mmweights.tensors import codec
from mmweights.tensors.table import Table

_DEPTH = 8  # How far into lists and dicts to look for objects.


def split(extra: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the plain values, and the objects by key path. A nested object leaves None behind."""
    if extra is None:
        return {}, {}
    if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
        raise TypeError("extra must be a dict with string keys")
    found: dict[str, Any] = {}
    plain = {key: _strip(value, key, 0, found) for key, value in extra.items()}
    return {key: value for key, value in plain.items() if not is_stateful(extra[key])}, found


def _strip(value: Any, path: str, depth: int, found: dict[str, Any]) -> Any:
    # Not a closure: one that calls itself would keep the objects alive until a collection.
    if type(value) in (dict, OrderedDict, list, tuple):
        items = value.values() if isinstance(value, dict) else value
        if depth >= _DEPTH or set(map(type, items)) <= {int, float, str}:
            return value
        if isinstance(value, dict):
            stripped = copy.copy(value)  # With a state_dict's _metadata.
            stripped.update(
                {k: _strip(v, f"{path}.{k}", depth + 1, found) for k, v in value.items()}
            )
            return stripped
        return type(value)(_strip(v, f"{path}.{n}", depth + 1, found) for n, v in enumerate(value))
    if not is_stateful(value):
        return value
    if found.setdefault(path, value) is not value:
        raise refuse(f"extra.{path}", "two objects have this key path")
    return None


def kind_of(value: Any) -> str:
    if isinstance(value, nn.Module):
        return "module"
    if isinstance(value, Optimizer):
        return "optimizer"
    if isinstance(value, rng.GENERATORS):
        return "generator"
    return "scheduler" if isinstance(value, LRScheduler) else "object"


def capture(value: Any, label: str, table: Table) -> Node:
    if dataloaders.is_stateless(value):
        raise refuse(label, "this loader has no state; use torchdata's StatefulDataLoader")
    state = state_of(value)
    node = codec.encode(state, label, table, "extra", more=inner_object)
    record = {"class": type(value).__name__, "kind": kind_of(value), "state": node}
    if _is_schedule(state):
        record["schedulers"] = _schedulers(value)
    if hasattr(value, "__iter__"):
        record["iterable"] = True  # Its position means nothing to another number of ranks.
    if isinstance(value, DataLoader):
        record["loader"] = codec.encode(dataloaders.capture(value, label), label, table, "extra")
    return record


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
        return f"saved with {some(sorted(theirs - ours))}, unknown to {given}"
    return None


def prepare(value: Any, label: str, record: dict[str, Node], plan: Plan) -> None:
    """Check an object's saved state, and add what restores it to the plan."""
    kind, saved_kind, name = kind_of(value), record.get("kind"), type(value).__name__
    originals = Originals(partial(state_of, value), label, plan)
    state = plan.loader.value(record["state"], lend=True, more=originals.builders)
    every = [*originals.inner, (value, state)]
    problems = [rng.rejects(*pair) for pair in every if kind_of(pair[0]) == "generator"]
    problems.append(_other_schedule(value, record, state))
    # Other classes may be wrappers of one another.
    if kind == saved_kind == "scheduler" and record["class"] != name:
        problems = [f"saved {record['class']}, given {name}"]
    elif kind != "generator" and saved_kind in ("generator", "module", "optimizer"):
        problems = [f"saved a {saved_kind} ({record['class']}), given {name}"]
    if problem := next(filter(None, problems), plan.mismatched.get(label)):
        plan.mismatched[label] = problem
        return
    for item, own in every:
        if kind_of(item) == "generator":
            plan.last_steps.append(partial(rng.set_state, item, own))
        else:
            plan.steps.append(partial(_load, item, own, plan))
    if isinstance(value, DataLoader):
        left_out = plan.loader.value(record.get("loader", {}))
        plan.last_steps.append(partial(dataloaders.finish, value, left_out))
    elif hasattr(value, "__iter__"):
        plan.last_steps.append(value.state_dict)  # It may wrap a loader, which this starts.


def _load(value: Any, state: Any, plan: Plan) -> None:
    copies = DeferredCopies(plan.loader, [])
    with copies:
        value.load_state_dict(state)
    copies.flush()


def module_record(record: dict[str, Node]) -> tuple[dict[str, Node], dict[str, Node] | None]:
    weights, metadata = record["state"], record.get("metadata")
    if type(weights) is not dict or not (metadata is None or type(metadata) is dict):
        raise DamageError("the manifest holds a malformed module")
    if not all(type(name) is str for name in (*weights, *(metadata or ()))):
        raise DamageError("the manifest holds a malformed module")
    return weights, metadata
