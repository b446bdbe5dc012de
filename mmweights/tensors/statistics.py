"""Summarise and compare saved tensors, a few MiB at a time."""

from collections.abc import Iterator
from math import inf, sqrt

import torch
from torch import Tensor

from mmweights.store.reader import Reader
from mmweights.store.windows import Progress, counted
from mmweights.tensors.loader import Loader


def _numbers(part: Tensor) -> Tensor | None:
    try:
        return part.reshape(-1).to(torch.complex128 if part.is_complex() else torch.float64)
    except RuntimeError:
        return None  # A packed dtype, whose bytes torch cannot turn into numbers.


def of_each(
    reader: Reader, rows: list[int], progress: Progress | None
) -> Iterator[dict[str, float | None]]:
    """Min, max and mean are of the finite values; of their magnitudes, if complex."""
    loader = Loader(reader)
    for row, _ in zip(rows, counted([reader.info(i).nbytes for i in rows], progress)):
        low, high, total, count, nans, infs = inf, -inf, 0.0, 0, 0, 0
        for part in loader.parts(row):
            if (values := _numbers(part)) is None:
                break
            values = values.abs() if values.is_complex() else values
            nans, infs = nans + int(values.isnan().sum()), infs + int(values.isinf().sum())
            if len(values := values[values.isfinite()]):
                low, high = min(low, float(values.min())), max(high, float(values.max()))
                total, count = total + float(values.sum()), count + len(values)
        finite = (low, high, total / count) if count else (None, None, None)
        yield {**dict(zip(("min", "max", "mean"), finite)), "nan": nans, "inf": infs}


def changes(
    a: Reader, b: Reader, pairs: list[tuple[int, int]], progress: Progress | None
) -> Iterator[dict[str, float | None] | None]:
    """For each pair of rows, None if they are the same, and otherwise the size of the change."""
    first, second = Loader(a), Loader(b)
    for (i, j), _ in zip(pairs, counted([a.info(i).nbytes for i, _ in pairs], progress)):
        if a.info(i).shape != b.info(j).shape:
            yield {}
            continue
        same_dtype = a.info(i).dtype == b.info(j).dtype
        elements, largest, moved, norm = 0, torch.zeros((), dtype=torch.float64), 0.0, 0.0
        for old, new in zip(first.parts(i), second.parts(j)):
            x, y = _numbers(old), _numbers(new)
            if same_dtype:  # By bits: NaN is then itself, and large integers stay apart.
                raw = [t.reshape(-1).view(torch.uint8).view(t.numel(), -1) for t in (old, new)]
                differs = (raw[0] != raw[1]).any(dim=1)
            elif x is None or y is None:
                differs = torch.ones(old.numel(), dtype=torch.bool)
            else:
                differs = (x != y) & ~(x.isnan() & y.isnan())
            elements += int(differs.sum())
            if x is not None and y is not None:
                delta = torch.where(differs, (y - x).abs(), 0.0)
                largest = torch.maximum(largest, delta.max())
                moved += float(delta.square().sum())
                norm += float(x.abs().nan_to_num(0.0, 0.0).square().sum())
        relative = sqrt(moved / norm) if norm else None
        change = {"elements": elements, "max_abs": float(largest), "relative": relative}
        yield change if elements or not same_dtype else None
