"""Report the state that belongs to other ranks: withheld from this one, or only borrowed."""

import torch

from mmweights.errors import join_first_few
from mmweights.format import nodes
from mmweights.format.contents import OtherRanks
from mmweights.format.records import Contents, Node
from mmweights.state.live import Live, object_label, optimizer_label
from mmweights.state.plan import LoadContext


def report(
    live: Live, saved: Contents, others: OtherRanks, load: LoadContext, with_rng: bool
) -> None:
    """Add to the load's report what this rank does not get as it had it."""
    _report_withheld(live, others, load, with_rng)
    if others.is_borrowed:
        _report_borrowed(live, saved, others, load)
    if others.differed and load.resuming:
        load.report.warnings.append(
            f"The ranks had different values for {join_first_few(others.differed)}; "
            f"the first rank's were loaded. {others.reason}"
        )


def _report_withheld(live: Live, others: OtherRanks, load: LoadContext, with_rng: bool) -> None:
    needed = []  # A strict resume is refused for these.
    dispensable = []
    passed = {"objects": live.objects, "extra": live.plain}
    for section, name in others.withheld:
        if section == "optimizers" and name in live.optimizers:
            needed.append(optimizer_label(name))
        elif section == "gradients" and load.resuming:
            needed.append(f"{name}.grad")
        elif name in passed.get(section, ()):
            needed.append(object_label(name))
        elif section == "extra" and load.resuming:
            dispensable.append(object_label(name))
        elif section == "rng" and with_rng:
            dispensable.append("rng")
    load.report.unrestored += needed + dispensable
    if needed:
        load.report.inexact.append(f"Not restored: {join_first_few(needed)}. {others.reason}")
    if dispensable:
        load.report.warnings.append(f"Not restored: {join_first_few(dispensable)}. {others.reason}")


def _report_borrowed(live: Live, saved: Contents, others: OtherRanks, load: LoadContext) -> None:
    """Report the objects that get the state of a rank that saved alone, and may need another."""
    labels = [
        object_label(key)
        for key, record in saved.objects.items()
        if key in live.objects and _may_differ_by_rank(key, record, live, load)
    ]
    if labels:
        load.report.inexact.append(
            f"Restored as another rank had it: {join_first_few(labels)}. {others.reason}"
        )


def _may_differ_by_rank(key: str, record: dict[str, Node], live: Live, load: LoadContext) -> bool:
    """Return False for what follows the optimizer or the weights, which all ranks agree on."""
    if record.get("kind") != "object" or record.get("schedulers") or key in live.holders:
        return False
    return not (isinstance(live.objects[key], torch.amp.GradScaler) or _is_average(record, load))


def _is_average(record: dict[str, Node], load: LoadContext) -> bool:
    """Return whether an object's tensors, but for its scalars, have the shapes of the weights."""
    shapes = {load.loader.info(row).shape for row in nodes.rows(record["state"])} - {()}
    return bool(shapes) and shapes <= load.weights.by_shape.keys() and not record.get("iterable")
