"""Summarise and compare saved tensors, a few MiB at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, sqrt

import torch
from torch import Tensor

from mmweights.store.reader import Reader
from mmweights.store.windows import Progress, counted
from mmweights.tensors.loader import Loader

Figures = dict[str, float | None]


def of_each(reader: Reader, rows: list[int], progress: Progress | None) -> Iterator[Figures]:
    """Yield each row's "min", "max" and "mean", and its counts of "nan" and "inf".

    The first three are of the finite values, or of their magnitudes if they are complex.
    """
    loader = Loader(reader)
    sizes = [reader.info(row).nbytes for row in rows]
    for row, _ in zip(rows, counted(sizes, progress)):
        summary = _Summary()
        for part in loader.parts(row):
            values = _as_numbers(part)
            if values is None:
                break
            summary.add(values)
        yield summary.figures()


def changes(
    old: Reader, new: Reader, pairs: list[tuple[int, int]], progress: Progress | None
) -> Iterator[Figures | None]:
    """Yield how far each (old row, new row) differs: "elements", "max_abs" and "relative".

    Yield None for tensors that are the same, and no figures for those whose shapes differ.
    """
    old_loader = Loader(old)
    new_loader = Loader(new)
    sizes = [old.info(old_row).nbytes for old_row, _ in pairs]
    for (old_row, new_row), _ in zip(pairs, counted(sizes, progress)):
        old_info = old.info(old_row)
        new_info = new.info(new_row)
        if old_info.shape != new_info.shape:
            yield {}
            continue
        change = _Change()
        for old_part, new_part in zip(old_loader.parts(old_row), new_loader.parts(new_row)):
            change.add(old_part, new_part)
        is_same = not change.elements and old_info.dtype == new_info.dtype
        yield None if is_same else change.figures()


@dataclass
class _Summary:
    """Running figures for the parts of one tensor."""

    least: float = inf
    greatest: float = -inf
    total: float = 0.0
    finite_count: int = 0
    nan_count: int = 0
    inf_count: int = 0

    def add(self, values: Tensor) -> None:
        if values.is_complex():
            values = values.abs()
        self.nan_count += int(values.isnan().sum())
        self.inf_count += int(values.isinf().sum())
        finite = values[values.isfinite()]
        if len(finite):
            self.least = min(self.least, float(finite.min()))
            self.greatest = max(self.greatest, float(finite.max()))
            self.total += float(finite.sum())
            self.finite_count += len(finite)

    def figures(self) -> Figures:
        counts = {"nan": self.nan_count, "inf": self.inf_count}
        if not self.finite_count:
            return {"min": None, "max": None, "mean": None, **counts}
        mean = self.total / self.finite_count
        return {"min": self.least, "max": self.greatest, "mean": mean, **counts}


class _Change:
    """Running figures for the difference between the parts of two tensors."""

    def __init__(self) -> None:
        self.elements = 0  # How many differ.
        # A tensor, because torch's maximum passes a NaN on and Python's does not.
        self._largest = torch.zeros((), dtype=torch.float64)
        self._squared_change = 0.0
        self._squared_old = 0.0

    def add(self, old: Tensor, new: Tensor) -> None:
        old_values = _as_numbers(old)
        new_values = _as_numbers(new)
        if old.dtype == new.dtype:  # By bits: NaN is then itself, and large integers stay apart.
            differs = (_bytes_by_element(old) != _bytes_by_element(new)).any(dim=1)
        elif old_values is None or new_values is None:
            differs = torch.ones(old.numel(), dtype=torch.bool)
        else:
            differs = (old_values != new_values) & ~(old_values.isnan() & new_values.isnan())
        self.elements += int(differs.sum())
        if old_values is None or new_values is None:
            return
        distances = torch.where(differs, (new_values - old_values).abs(), 0.0)
        self._largest = torch.maximum(self._largest, distances.max())
        self._squared_change += float(distances.square().sum())
        self._squared_old += float(old_values.abs().nan_to_num(0.0, 0.0).square().sum())

    def figures(self) -> Figures:
        relative = sqrt(self._squared_change / self._squared_old) if self._squared_old else None
        return {"elements": self.elements, "max_abs": float(self._largest), "relative": relative}


def _as_numbers(part: Tensor) -> Tensor | None:
    """Return a tensor's values as a vector in double precision, if it has any."""
    try:
        return part.reshape(-1).to(torch.complex128 if part.is_complex() else torch.float64)
    except RuntimeError:
        return None  # A packed dtype, whose bytes torch cannot turn into numbers.


def _bytes_by_element(part: Tensor) -> Tensor:
    return part.reshape(-1).view(torch.uint8).view(part.numel(), -1)
