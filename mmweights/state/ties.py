"""Compare the weights that share memory in a checkpoint with those that do in the model."""

from collections import defaultdict
from collections.abc import Hashable

from mmweights.errors import join_first_few
from mmweights.format.records import ITEM_SIZES
from mmweights.ranks import shards
from mmweights.state.plan import LoadContext, Matched
from mmweights.tensors import layout
from mmweights.transfer import views


def check(load: LoadContext) -> None:
    """Add to the report where the checkpoint and the model disagree on ties and overlaps."""
    if _are_all_apart(load.weights.matched):
        return
    distinct = _check_live_ties(load)
    _check_saved_ties(distinct, load)
    _check_live_overlaps(distinct, load)


def _are_all_apart(matched: list[Matched]) -> bool:
    """Return True if no two weights share a row or memory. This is far quicker than the checks."""
    rows = {weight.row for weight in matched}
    tensors = [weight.tensor for weight in matched]
    addresses = {tensor.data_ptr() for tensor in tensors} - {0}
    if not len(rows) == len(addresses) == len(matched):
        return False
    return len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(matched)


def _check_live_ties(load: LoadContext) -> list[Matched]:
    """Report weights that are tied in the model and differ in the checkpoint.

    Return the weights, with only the first of each tie.
    """
    distinct: dict[Hashable, Matched] = {}
    for weight in load.weights.matched:
        first = distinct.setdefault(layout.identity(weight.tensor), weight)
        if first.name == weight.name or first.row == weight.row:
            continue
        if not load.loader.same_values(weight.row, first.row, weight.tensor):
            load.report.conflicts.append(_overwriting(first, weight))
    return list(distinct.values())


def _check_saved_ties(distinct: list[Matched], load: LoadContext) -> None:
    """Report weights that are tied in the checkpoint and separate in the model."""
    by_row = defaultdict(list)
    for weight in distinct:
        by_row[weight.row].append(weight)
    for weights in by_row.values():
        if len(weights) == 1:
            continue
        message = (
            f"{join_first_few(weight.name for weight in weights)} are tied in the checkpoint but "
            "separate in the model, so they would train apart. Tie them before you make the "
            "optimizer; to_empty() unties them."
        )
        if any(weight.tensor.requires_grad for weight in weights):
            load.report.inexact.append(message)
        else:
            load.report.warnings.append(message)


def _check_live_overlaps(distinct: list[Matched], load: LoadContext) -> None:
    """Report weights that overlap in the model, and not in the same way in the checkpoint."""
    weights = [
        weight
        for weight in distinct
        if not weight.tensor.is_meta and not shards.is_sharded(weight.tensor)
    ]
    for positions in layout.overlaps([weight.tensor for weight in weights]):
        first, *others = (weights[position] for position in positions)
        start = _saved_storage_start(first, load)
        for other in others:
            if start is None or _saved_storage_start(other, load) != start:
                load.report.conflicts.append(_overwriting(first, other))


def _saved_storage_start(weight: Matched, load: LoadContext) -> tuple[int, int] | None:
    """Return the file and the offset at which a weight's storage would start, if it has its layout.

    Weights that overlap must agree on this.
    """
    info = load.loader.info(weight.row)
    if len(info.shards) != 1:
        return None
    shard = info.shards[0]
    if not views.same_layout(info.shape, shard.strides, weight.tensor.stride()):
        return None
    return shard.file, shard.offset - int(weight.tensor.storage_offset()) * ITEM_SIZES[info.dtype]


def _overwriting(first: Matched, second: Matched) -> str:
    return (
        f"{first.name} and {second.name}: tied in the model but different in the checkpoint, "
        "so one would overwrite the other"
    )
