"""Report the casts of a load: those that overflow, and those that make a resume inexact."""

import torch

from mmweights.errors import join_first_few
from mmweights.state.plan import LoadContext, Matched
from mmweights.tensors import layout, overflow


def check(load: LoadContext) -> None:
    """Add the problems with casts to the report. This reads the rows that could overflow.

    Call it once all that is to be loaded has been planned.
    """
    weights = _cast_weights(load)
    if weights and load.resuming:
        names = join_first_few(weight.name for weight in weights)
        load.report.warnings.append(f"The resume is not exact, as these changed dtype: {names}")
    target_dtypes = load.loader.narrowed | {row: tensor.dtype for _, row, tensor in weights}
    untrained = {row: tensor for _, row, tensor in weights if not tensor.requires_grad}
    for row, dtype in target_dtypes.items():
        value = _first_overflowing_value(row, dtype, load)
        if value is None:
            continue
        if row in untrained and untrained[row].isinf().any():
            continue  # A mask that was built in the narrow dtype has its infinities already.
        info = load.loader.info(row)
        load.report.conflicts.append(
            f"{info.name}: saved as {info.dtype} with the value {value:g}, "
            f"which {dtype} cannot hold"
        )


def _cast_weights(load: LoadContext) -> list[Matched]:
    """Return the weights that are copied into another dtype than they were saved in."""
    if load.assign:
        return []
    info_of = load.loader.info
    return [
        weight
        for weight in load.weights.matched
        if layout.DTYPE_NAMES.get(weight.tensor.dtype) != info_of(weight.row).dtype
    ]


def _first_overflowing_value(row: int, dtype: torch.dtype, load: LoadContext) -> float | None:
    if overflow.is_possible(layout.dtype_of(load.loader.info(row).dtype), dtype):
        for part in load.loader.parts(row):
            value = overflow.first_misfit(part, dtype)
            if value is not None:
                return value
    return None
