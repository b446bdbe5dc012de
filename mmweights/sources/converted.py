"""Fit a checkpoint that began in another format to the live objects.

It knows no classes, and names things as its writer did. It may have been converted long before
this load, when there were no live objects to help.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from mmweights.format import nodes
from mmweights.format.records import Contents, Node
from mmweights.sources.keys import keys_for_optimizer
from mmweights.sources.training_folder import OBJECT_KINDS
from mmweights.state import schedulers
from mmweights.state.live import Live
from mmweights.state.names import Rename
from mmweights.state.optimizers.nested import has_own_shape
from mmweights.state.optimizers.record import as_state_dict, whole_optimizer
from mmweights.state.wrappers import DDP_PREFIX

# The keys under which the files of Accelerate's and the Trainer's folders are read.
_USUAL_KEY = re.compile(rf"({OBJECT_KINDS})(_[0-9]+)?")
_SCALER_KEYS = {"scale", "growth_factor", "growth_interval"}


def renamer(saved: Contents, live: Live, rename: Rename) -> Rename:
    """Return a function that drops the prefixes which the model lacks, and then calls `rename`.

    Those are DDP's, and the key of a file's only model.
    """
    places: set[str] = set()  # The prefixes of the live models' layers.
    for tree in live.models.values():
        places.update(tree.places)
    new_prefixes = _model_prefixes(saved, live, places, rename)
    if DDP_PREFIX not in places:
        new_prefixes = _ddp_prefixes(saved, new_prefixes) | new_prefixes  # The longer go first.

    def new_name(name: str) -> str | None:
        for old, new in new_prefixes.items():
            if name.startswith(old):
                return rename(new + name.removeprefix(old))
        return rename(name)

    return new_name


def _model_prefixes(
    saved: Contents, live: Live, places: set[str], rename: Rename
) -> dict[str, str]:
    """Return the prefix of each saved model's weights, with what is to take its place."""
    if not saved.parts:
        return {"": ""}
    prefixes = [f"{part}." for part in saved.parts]
    if len(prefixes) == 1 and "" in live.models:
        prefix = prefixes[0]
        # It stays if the model has a layer of that name, or if the caller renames it.
        if prefix not in places and rename(prefix) == prefix:
            return {prefix: ""}
    return {prefix: prefix for prefix in prefixes}


def _ddp_prefixes(saved: Contents, model_prefixes: dict[str, str]) -> dict[str, str]:
    """Return the same with DDP's prefix added, for each model whose weights all have that."""
    prefixes = {}
    for old, new in model_prefixes.items():
        names = (name for name in saved.weights if name.startswith(old))
        if all(name.startswith(old + DDP_PREFIX) for name in names):
            prefixes[old + DDP_PREFIX] = new
    return prefixes


def with_optimizers(saved: Contents, live: Live) -> tuple[Contents, dict[str, str]]:
    """Return the contents with a record under each live optimizer's name, as far as there is one.

    Also return, by those names, the keys of `extra` that some records were taken from.
    """
    records = dict(saved.optimizers)
    is_lone = len(live.optimizers) == 1
    if is_lone and len(records) == 1:  # These two belong together, whatever their names.
        records = dict(zip(live.optimizers, records.values()))
    for name in live.optimizers.keys() - records.keys():
        # The key of one optimizer among a file's values has underscores for its dots.
        if name.replace(".", "_") in records.keys() - live.optimizers.keys():
            records[name] = records.pop(name.replace(".", "_"))
    unmatched = [
        name
        for name, optimizer in live.optimizers.items()
        if name not in records or has_own_shape(optimizer)
    ]
    keys = _keys_in_extra(unmatched, saved, live)
    for name in unmatched:
        if name in keys:
            records[name] = whole_optimizer(saved.extra[keys[name]])
        elif is_lone and len(records) > 1 and has_own_shape(live.optimizers[name]):
            records = {name: whole_optimizer(_as_one_state_dict(records))}
    taken = set(keys.values())
    extra = {key: node for key, node in saved.extra.items() if key not in taken}
    return replace(saved, optimizers=records, extra=extra), keys


def _keys_in_extra(names: list[str], saved: Contents, live: Live) -> dict[str, str]:
    """Return, for each of some live optimizers, the key of `extra` that has its state_dict."""
    if not names:
        return {}
    tree = {key: dict(nodes.children(node)) for key, node in saved.extra.items()}
    keys = {}
    for name in names:
        if filled := [key for key in keys_for_optimizer(name, tree, live) if tree.get(key)]:
            keys[name] = filled[0]
    return keys


def _as_one_state_dict(records: dict[str, dict[str, Node]]) -> Node:
    """Return the list or the dict of state_dicts that a wrapper saved, and that was split up."""
    state_dicts = {name: as_state_dict(record) for name, record in records.items()}
    was_list = "0" in state_dicts
    return nodes.list_of(state_dicts.values()) if was_list else state_dicts


def kind_of_key(key: str) -> str | None:
    """Return the kind of object that a folder's file holds, by the key that it was read under."""
    match = _USUAL_KEY.fullmatch(key)
    return match[1] if match else None


def kind_of_object(value: Any) -> str | None:
    if isinstance(value, torch.amp.GradScaler):
        return "scaler" if value.is_enabled() else None
    return "scheduler" if schedulers.describe(value) else None


def with_objects(saved: Contents, live: Live) -> Contents:
    """Return the contents with each scheduler and scaler under the key that the caller gave it.

    A folder has no keys of the caller's, so those that the caller did not name go by their order.
    """
    extra = dict(saved.extra)
    unclaimed = [key for key in extra if key not in live.objects]
    for key, value in live.objects.items():
        if nodes.at(saved.extra, key) is not None:
            continue
        kind = kind_of_object(value)
        source = next((other for other in unclaimed if kind and kind_of_key(other) == kind), None)
        # As in the "app" of DCP's tutorial, if that was converted with no live object at hand.
        nested = [dict(nodes.children(node)).get(key) for node in saved.extra.values()]
        nested = [node for node in nested if node is not None]
        if source:
            unclaimed.remove(source)
            extra[key] = extra.pop(source)
        elif len(nested) == 1:
            extra[key] = nested[0]
        elif isinstance(value, torch.amp.GradScaler) and not kind:
            extra[key] = {}  # One that is off has no state, and so no file.
    return replace(saved, extra=extra)


def objects_not_passed(saved: Contents, live: Live) -> list[str]:
    """Return the paths of the schedulers' and scalers' states that the caller has no key for."""
    passed = [*live.objects, *live.plain]
    paths = _paths_of_known_states(saved.extra)
    # A nested object may be passed under its last key, or as a part of what holds it.
    return [path for path in paths if not any(f".{key}." in f".{path}." for key in passed)]


def _paths_of_known_states(node: Node, prefix: str = "") -> Iterator[str]:
    for key, child in nodes.children(node):
        state = dict(nodes.children(child))
        if schedulers.is_schedule(state) or state.keys() >= _SCALER_KEYS:
            yield f"{prefix}{key}"
        elif state:
            yield from _paths_of_known_states(child, f"{prefix}{key}.")
