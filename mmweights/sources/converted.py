"""Match what another format holds, which knows no classes and names things as its writer did."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmweights.format import values
from mmweights.format.records import Contents
from mmweights.state.live import Live
from mmweights.state.names import Rename
from mmweights.state.optimizers import nested
from mmweights.state.optimizers.record import as_state_dict, whole_optimizer
from mmweights.state.wrappers import DDP_PREFIX

OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "optimizer_state", "optim", "opt")


def renamer(saved: Contents, live: Live, rename: Rename) -> Rename:
    """Drop the prefixes that the model lacks: DDP's, and the key of a file's only model."""
    places = {name for tree in live.models.values() for name in tree.places}
    outer = {f"{part}.": f"{part}." for part in saved.parts} or {"": ""}
    if len(saved.parts) == 1 and "" in live.models and outer.keys().isdisjoint(places):
        outer = {old: "" for old in outer if rename(old) == old} or outer
    for old in [*outer] if DDP_PREFIX not in places else ():
        if all(n.startswith(old + DDP_PREFIX) for n in saved.weights if n.startswith(old)):
            outer = {old + DDP_PREFIX: outer[old], **outer}

    def new_name(name: str) -> str | None:
        old = next(filter(name.startswith, outer), "")
        return rename(outer.get(old, "") + name[len(old) :])

    return new_name


def with_optimizers(saved: Contents, live: Live) -> tuple[Contents, dict[str, str]]:
    """Give each optimizer its record. Also return the keys in `extra` that some came from."""
    records, keys = dict(saved.optimizers), dict[str, str]()
    is_lone = len(live.optimizers) == 1
    if is_lone and len(records) == 1:
        records = dict(zip(live.optimizers, records.values()))
    for name, optimizer in live.optimizers.items():
        if name in records and not nested.has_own_shape(optimizer):
            continue
        held = {key: dict(values.children(node)) for key, node in saved.extra.items()}
        usual = (name, *((*OPTIMIZER_KEYS, *keys_like(optimizer, held, live)) if is_lone else ()))
        if key := next((k for k in usual if values.children(saved.extra.get(k))), None):
            records[name], keys[name] = whole_optimizer(saved.extra[key]), key
        elif is_lone and len(records) > 1 and nested.has_own_shape(optimizer):
            states = {key: as_state_dict(record) for key, record in records.items()}
            records = {
                name: whole_optimizer(states if "0" not in states else ("list", *states.values()))
            }
    extra = {key: node for key, node in saved.extra.items() if key not in keys.values()}
    return replace(saved, optimizers=records, extra=extra), keys


def keys_like(optimizer: Any, tree: Mapping[Any, Any], live: Live) -> list[str]:
    """The one key, if there is only one, whose dict has the keys of a wrapper's state_dict."""
    own = nested.present_state(optimizer)
    if not isinstance(own, Mapping) or not own:
        return []
    alike = (k for k, v in tree.items() if isinstance(v, Mapping) and v.keys() == own.keys())
    found = [key for key in alike if key not in live.objects]
    return found if len(found) == 1 else []
