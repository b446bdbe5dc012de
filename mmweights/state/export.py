"""A checkpoint as ordinary state_dicts, with no live objects to load into."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from mmweights.format.records import Manifest, Node
from mmweights.state import merge, objects
from mmweights.state.optimizers import Saved

Decode = Callable[[Node], Any]


def tree(manifest: Manifest, decode: Decode, with_optimizer: bool = True) -> Any:
    """What `save` was given, or a run's state as its first rank saw it."""
    state = manifest.state
    if "tree" in state:
        return decode(state["tree"])
    view = merge.view(state, state["ranks"][0]["rank"] if state["ranks"] else 0, state["world"])
    # A file that was converted may have had no versions, and none must be made up for it.
    versions = state["metadata"] if state["metadata"] or not state["converted"] else None
    result = {
        "step": manifest.header.step,
        "model": _module(state["weights"], versions, "", decode),
    }
    if with_optimizer and view.optimizers:
        every = {name: _optimizer(record, decode) for name, record in view.optimizers.items()}
        result["optimizer"] = every.get("", every)
    result["extra"] = extra = {key: decode(node) for key, node in view.extra.items()}
    for key, record in view.objects.items():
        if record.get("kind") == "module":
            weights, metadata = objects.module_record(record)
            extra[key] = _module(weights, metadata or {}, f"extra.{key}.", decode)
        elif record.get("kind") != "optimizer":
            extra[key] = decode(record["state"])
        elif with_optimizer:
            extra[key] = _optimizer(record, decode)
    return result


def _module(
    weights: dict[str, Node], metadata: dict[str, Node] | None, prefix: str, decode: Decode
) -> Any:
    state: Any = OrderedDict((n.removeprefix(prefix), decode(v)) for n, v in weights.items())
    if metadata is not None:
        saved = {n.removeprefix(prefix)[:-1]: decode(v) for n, v in metadata.items()}
        # The manifest leaves version 1 unsaid, and a module that is told none takes it for older.
        paths = (name.split(".") for name in (*state, *saved))
        modules = dict.fromkeys(".".join(path[:n]) for path in paths for n in range(len(path)))
        state._metadata = OrderedDict({name: {"version": 1} for name in modules} | saved)
    return state


def _optimizer(record: dict[str, Node], decode: Decode) -> dict[str, Any]:
    saved = Saved.read(record, decode)
    numbers = iter(range(len(saved.state)))
    groups = [
        {**group, "params": [next(numbers) for _ in range(size)]}
        for group, size in zip(saved.groups, saved.sizes)
    ]
    state = {n: decode(node) for n, node in enumerate(saved.state) if node is not None}
    whole = {**saved.other, "state": {**saved.other_state, **state}, "param_groups": groups}
    if saved.outside:  # Parameters that are in no model. load_state_dict ignores the key.
        whole["outside"] = {name: decode(node) for name, node in saved.outside.items()}
    return whole
