"""Compare the sharing in a checkpoint with the sharing in the model."""

from collections import defaultdict
from collections.abc import Hashable
from operator import itemgetter

from torch import Tensor

from mmweights.errors import join_first_few
from mmweights.format.records import ITEM_SIZES
from mmweights.ranks import shards
from mmweights.state.plan import Load
from mmweights.tensors import layout
from mmweights.transfer import views


def check(load: Load) -> None:
    if _are_all_apart(load.weights.matched):
        return
    first: dict[Hashable, tuple[str, int, Tensor]] = {}
    by_row, trained_rows = defaultdict(list), set[int]()
    for name, row, live in load.weights.matched:
        other, other_row, _ = first.setdefault(layout.identity(live), (name, row, live))
        if other == name:
            by_row[row].append(name)
            trained_rows.update([row] if live.requires_grad else [])
        elif other_row != row and not load.loader.same_values(row, other_row):
            load.report.conflicts.append(_overwrites(other, name))
    for row, names in by_row.items():
        if len(names) > 1:
            told = load.report.inexact if row in trained_rows else load.report.warnings
            told.append(
                f"{join_first_few(names)} are tied in the checkpoint but separate in the model, "
                "so they "
                "would train apart. Tie them before you make the optimizer; to_empty() unties them."
            )
    targets = [t for t in first.values() if not t[2].is_meta and not shards.is_sharded(t[2])]
    for group in layout.overlaps([live for *_, live in targets]):
        (name, *lead), *others = (targets[n] for n in group)
        anchor = _anchor(load, *lead)  # type: ignore[arg-type]
        for other, row, live in others:
            if anchor is None or _anchor(load, row, live) != anchor:
                load.report.conflicts.append(_overwrites(name, other))


def _are_all_apart(matched: list[tuple[str, int, Tensor]]) -> bool:
    """Return True if no two weights share a row or memory. This is far quicker than the check."""
    rows, tensors = set(map(itemgetter(1), matched)), list(map(itemgetter(2), matched))
    addresses = {live.data_ptr() for live in tensors} - {0}
    if not len(rows) == len(addresses) == len(matched):
        return False
    return len({live.untyped_storage().data_ptr() for live in tensors}) == len(matched)


def _anchor(load: Load, row: int, live: Tensor) -> tuple[int, int] | None:
    """Where in the files a tensor's storage would start. Overlapping tensors must agree on it."""
    info = load.loader.info(row)
    if len(info.shards) != 1:
        return None
    shard = info.shards[0]
    if not views.same_layout(info.shape, shard.strides, live.stride()):
        return None
    return shard.file, shard.offset - int(live.storage_offset()) * ITEM_SIZES[info.dtype]


def _overwrites(first: str, second: str) -> str:
    return (
        f"{first} and {second}: tied in the model but different in the checkpoint, "
        "so one would overwrite the other"
    )
