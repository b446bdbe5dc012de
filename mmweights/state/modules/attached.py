"""State that hangs on a module, and that its own load_state_dict does not restore."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmweights.errors import join_first_few
from mmweights.format.records import Node
from mmweights.state import private
from mmweights.state.names import Tree, under
from mmweights.state.plan import Load
from mmweights.tensors.layout import tensors_in

METRIC = "metric_state"  # The key in a module's metadata.


def _is_metric(module: nn.Module) -> bool:
    return hasattr(type(module), METRIC) and hasattr(type(module), "update_count")


def _gathered(metric: Any) -> dict[str, Any]:
    return {**private.undeclared_state(metric), **metric.metric_state}


def metric_state(module: Any) -> dict[str, Any]:
    """What a metric of torchmetrics has gathered, which by default is not in its state_dict."""
    if not _is_metric(module) or any(t.is_meta for t in tensors_in(_gathered(module))):
        return {}
    return {METRIC: {"updates": module.update_count, "values": _gathered(module)}}


def plan_metric(module: Any, saved: Any, label: str, load: Load) -> list[Callable[[], None]]:
    if not _is_metric(module):
        return []
    if not isinstance(saved, dict) or saved.get("values", {}).keys() != _gathered(module).keys():
        load.report.warnings.append(
            f"The metric {label} is not in the checkpoint, and is as it was."
        )
        return []
    return [partial(_set_metric, module, saved)]


def warn_of_unplaced(metadata: dict[str, Any], tree: Tree, prefix: str, load: Load) -> None:
    """A metric has no weights, so nothing else notices one that is gone."""
    if load.loader.reader.manifest.contents.world > 1:
        return  # It may be another stage's.
    gone = (name for name, own in metadata.items() if METRIC in own and name not in tree.places)
    if labels := [(prefix + name)[:-1] for name in gone]:
        load.report.warnings.append(
            f"Not restored, as there is no such metric: {join_first_few(labels)}."
        )


def _set_metric(module: Any, saved: dict[str, Any]) -> None:
    def own(value: Any) -> Any:
        # A collection lets its metrics share tensors, and finds out for itself which may.
        if isinstance(value, Tensor):
            return value.to(module.device, copy=True)
        return list(map(own, value)) if isinstance(value, list) else value

    for name, value in saved["values"].items():
        setattr(module, name, own(value))
    private.set_update_count(module, saved["updates"])


def plan_quantized(
    module: nn.Module, prefix: str, left: dict[str, Node], label: str, load: Load
) -> list[Callable[[], None]]:
    """Take from `left` the scales that bitsandbytes saves below a 4-bit weight, and never loads."""
    steps: list[Callable[[], None]] = []
    for leaf, weight in private.own_parameters(module).items():
        live = None if type(weight) is nn.Parameter else getattr(weight, "quant_state", None)
        if not hasattr(live, "from_dict") or prefix + leaf not in left:
            continue
        module.state_dict()  # Undoes the packing that inference on a CPU gives the weight.
        below = f"{prefix}{leaf}."
        saved = {key: load.loader.value(left.pop(below + key)) for key in under(below, left)}
        if any(key.startswith("quant_state.") for key in saved):
            steps.append(partial(_set_scales, weight, saved))
        else:
            load.report.conflicts.append(f"{label}{leaf}: saved without its 4-bit scales")
    return steps


@torch.no_grad()
def _set_scales(weight: Any, saved: dict[str, Any]) -> None:
    live = weight.quant_state  # The module holds this object too.
    vars(live).update(vars(type(live).from_dict(saved, weight.device)))
