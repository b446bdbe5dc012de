"""Report the state that belongs to other ranks: withheld from this one, or only borrowed."""

from typing import Any

import torch

from mmweights.errors import join_first_few
from mmweights.format import contents
from mmweights.format.contents import OtherRanks
from mmweights.format.records import Contents, Node
from mmweights.state.live import Live, optimizer_label
from mmweights.state.plan import Load


def report(live: Live, saved: Contents, others: OtherRanks, load: Load, with_rng: bool) -> None:
    needed, unasked = [], []  # A strict resume is refused for the first.
    for section, name in others.withheld:
        if section == "optimizers" and name in live.optimizers:
            needed.append(optimizer_label(name))
        elif section == "gradients" and load.resuming:
            needed.append(f"{name}.grad")
        elif name in {"objects": live.objects, "extra": live.plain}.get(section, ()):
            needed.append(f"extra.{name}")
        elif section == "extra" and load.resuming:
            unasked.append(f"extra.{name}")
        elif section == "rng" and with_rng:
            unasked.append("rng")
    load.report.unrestored += [*needed, *unasked]
    if needed:
        load.report.inexact.append(f"Not restored: {join_first_few(needed)}. {others.reason}")
    if unasked:
        load.report.warnings.append(f"Not restored: {join_first_few(unasked)}. {others.reason}")
    borrowed = [
        f"extra.{key}"
        for key, record in saved.objects.items()
        if others.is_borrowed and key in live.objects
        if _may_differ_by_rank(key, record, live, load)
    ]
    if borrowed:
        load.report.inexact.append(
            f"Restored as another rank had it: {join_first_few(borrowed)}. {others.reason}"
        )
    if others.differed and load.resuming:
        load.report.warnings.append(
            f"The ranks had different values for {join_first_few(others.differed)}; "
            f"the first rank's were loaded. {others.reason}"
        )


def _may_differ_by_rank(key: str, record: dict[str, Node], live: Live, load: Load) -> bool:
    """Return False for what follows the optimizer or the weights, which all ranks agree on."""
    if record.get("kind") != "object" or record.get("schedulers") or key in live.holders:
        return False
    return not (isinstance(live.objects[key], torch.amp.GradScaler) or _is_average(record, load))


def _is_average(record: dict[str, Any], load: Load) -> bool:
    """Return whether an object's tensors, but for its scalars, have the shapes of the weights."""
    shapes = {load.loader.info(row).shape for row in contents.rows(record["state"])} - {()}
    weights = {tuple(tensor.shape) for *_, tensor in load.weights.matched}
    return bool(shapes) and shapes <= weights and not record.get("iterable")
