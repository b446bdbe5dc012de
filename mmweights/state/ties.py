"""Compare the sharing in a checkpoint with the sharing in the model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from torch import Tensor

from mmweights.errors import some
from mmweights.format.records import ITEM_SIZES
from mmweights.state.plan import Plan
from mmweights.tensors import layout
from mmweights.transfer import views


def check(plan: Plan) -> None:
    first: dict[Hashable, tuple[str, int, Tensor]] = {}
    by_row = defaultdict(list)
    for name, index, live in plan.targets:
        other, other_index, _ = first.setdefault(layout.identity(live), (name, index, live))
        if other == name:
            by_row[index].append(name)
        elif other_index != index and not plan.loader.same_values(index, other_index):
            plan.conflicts.append(_overwrites(other, name))
    for names in by_row.values():
        if len(names) > 1:
            plan.warnings.append(
                f"{some(names)} are tied in the checkpoint but separate in the model; "
                "each got the value, and they will train apart."
            )
    targets = [t for t in first.values() if not t[2].is_meta and not layout.is_sharded(t[2])]
    for group in layout.overlaps([live for *_, live in targets]):
        (name, *lead), *others = (targets[n] for n in group)
        anchor = _anchor(plan, *lead)  # type: ignore[arg-type]
        for other, index, live in others:
            if anchor is None or _anchor(plan, index, live) != anchor:
                plan.conflicts.append(_overwrites(name, other))


def _anchor(plan: Plan, index: int, live: Tensor) -> tuple[int, int] | None:
    """Where in the files a tensor's storage would start. Overlapping tensors must agree on it."""
    entry = plan.loader.entry(index)
    if len(entry.shards) != 1:
        return None
    shard = entry.shards[0]
    if not views.same_layout(entry.shape, shard.strides, live.stride()):
        return None
    return shard.file, shard.offset - int(live.storage_offset()) * ITEM_SIZES[entry.dtype]


def _overwrites(first: str, second: str) -> str:
    return (
        f"{first} and {second}: tied in the model but different in the checkpoint, "
        "so one would overwrite the other"
    )
