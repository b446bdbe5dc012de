"""Report the casts of a load: those that overflow, and those that make a resume inexact."""

from torch import Tensor

from mmweights.errors import join_first_few
from mmweights.state.plan import Load
from mmweights.tensors import layout, overflow


def _cast_weights(load: Load) -> list[tuple[str, int, Tensor]]:
    info, names = load.loader.info, layout.DTYPE_NAMES
    matched = () if load.assign else load.weights.matched
    return [(n, row, live) for n, row, live in matched if names.get(live.dtype) != info(row).dtype]


def check(load: Load) -> None:
    """Call this once all that is to be loaded has been planned. It reads the rows at risk."""
    loader, weights = load.loader, _cast_weights(load)
    if weights and load.resuming:
        changed = join_first_few(name for name, *_ in weights)
        load.report.warnings.append(f"The resume is not exact, as these changed dtype: {changed}")
    targets = loader.narrowed | {row: live.dtype for _, row, live in weights}
    untrained = {row: live for _, row, live in weights if not live.requires_grad}
    for row, target in targets.items():
        info = loader.info(row)
        if not overflow.is_possible(layout.dtype_of(info.dtype), target):
            continue
        misfits = (overflow.first_misfit(part, target) for part in loader.parts(row))
        value = next((found for found in misfits if found is not None), None)
        # A mask that was built in the narrow dtype has its infinities already.
        is_mask = value is not None and row in untrained and bool(untrained[row].isinf().any())
        if value is not None and not is_mask:
            load.report.conflicts.append(
                f"{info.name}: saved as {info.dtype} with the value {value:g}, which {target} "
                "cannot hold"
            )
