"""Save and restore state that is attached to a module, and that its load_state_dict ignores.

There are two kinds: what a metric of torchmetrics has gathered, and the scales of a 4-bit weight
of bitsandbytes. Neither library is imported.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmweights.errors import join_first_few
from mmweights.format import containers
from mmweights.format.records import Node
from mmweights.state import private
from mmweights.state.names import Tree, under
from mmweights.state.plan import LoadContext
from mmweights.tensors.layout import tensors_in

_METRIC_KEY = "metric_state"  # In a module's metadata.


def _is_metric(module: nn.Module) -> bool:
    return hasattr(type(module), "metric_state") and hasattr(type(module), "update_count")


def _gathered_by(metric: Any) -> dict[str, Any]:
    """Return the attributes in which a metric gathers its inputs, by name."""
    return {**private.undeclared_state(metric), **metric.metric_state}


def metric_state(module: Any) -> dict[str, Any]:
    """Return what to add to a module's metadata if it is a metric, whose state_dict is empty."""
    if not _is_metric(module):
        return {}
    gathered = _gathered_by(module)
    if any(tensor.is_meta for tensor in tensors_in(gathered)):
        return {}
    return {_METRIC_KEY: {"updates": module.update_count, "values": gathered}}


def plan_metrics(
    tree: Tree, prefix: str, metadata: dict[str, Any], load: LoadContext
) -> list[Callable[[], None]]:
    """Return functions that restore the metrics in a model, from its decoded metadata."""
    restorers: list[Callable[[], None]] = []
    for module_prefix, place in tree.places.items():
        if not _is_metric(place.module):
            continue
        saved = metadata.get(module_prefix, {}).get(_METRIC_KEY)
        attributes = _gathered_by(place.module).keys()
        if isinstance(saved, dict) and saved.get("values", {}).keys() == attributes:
            restorers.append(partial(_set_metric, place.module, saved))
        else:
            name = (prefix + module_prefix)[:-1]
            load.report.warnings.append(
                f"The metric {name} is not in the checkpoint, and is as it was."
            )
    _warn_of_removed_metrics(tree, prefix, metadata, load)
    return restorers


def _warn_of_removed_metrics(
    tree: Tree, prefix: str, metadata: dict[str, Any], load: LoadContext
) -> None:
    """Warn of saved metrics that the model lacks. They have no weights to be reported by."""
    if load.manifest.contents.world > 1:
        return  # They may be another stage's.
    names = [
        (prefix + module_prefix)[:-1]
        for module_prefix, fields in metadata.items()
        if _METRIC_KEY in fields and module_prefix not in tree.places
    ]
    if names:
        load.report.warnings.append(
            f"Not restored, as there is no such metric: {join_first_few(names)}."
        )


def _set_metric(metric: Any, saved: dict[str, Any]) -> None:
    def copy_to_device(value: Any) -> Any:
        # A collection lets its metrics share tensors, and finds out for itself which may.
        if isinstance(value, Tensor):
            return value.to(metric.device, copy=True)
        if containers.is_standard(value):
            return containers.map_children(value, copy_to_device)
        return value

    for name, value in saved["values"].items():
        setattr(metric, name, copy_to_device(value))
    private.set_update_count(metric, saved["updates"])


def plan_scales(
    module: nn.Module, prefix: str, unmatched: dict[str, Node], label: str, load: LoadContext
) -> list[Callable[[], None]]:
    """Return functions that restore the scales of a module's 4-bit weights.

    bitsandbytes saves them under names that start with the weight's, and never loads them. They
    are taken out of `unmatched`. `label` is the module's prefix in messages.
    """
    restorers: list[Callable[[], None]] = []
    for attribute, weight in private.own_parameters(module).items():
        if type(weight) is nn.Parameter or prefix + attribute not in unmatched:
            continue
        if not hasattr(getattr(weight, "quant_state", None), "from_dict"):
            continue
        module.state_dict()  # This undoes the packing that inference on a CPU gives the weight.
        below = f"{prefix}{attribute}."
        keys = under(below, unmatched)
        saved = {key: load.loader.value(unmatched.pop(below + key)) for key in keys}
        if any(key.startswith("quant_state.") for key in saved):
            restorers.append(partial(_set_scales, weight, saved))
        else:
            load.report.conflicts.append(f"{label}{attribute}: saved without its 4-bit scales")
    return restorers


@torch.no_grad()
def _set_scales(weight: Any, saved: dict[str, Any]) -> None:
    live = weight.quant_state  # The module holds this object too, so it is changed in place.
    loaded = type(live).from_dict(saved, weight.device)
    vars(live).update(vars(loaded))
