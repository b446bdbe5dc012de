"""What will_it_fit returns."""

from dataclasses import dataclass
from typing import NamedTuple

from mmweights.errors import size


class _Row(NamedTuple):
    """One line of the printed report."""

    name: str
    figure: str
    remark: str = ""


@dataclass(frozen=True)
class Fit:
    """The memory and the disk that training needs, and whether there is enough of each.

    Sizes are in bytes. `weights`, `gradients`, `optimizer` and `activations` are what is held at
    the peak, and add up to it.
    """

    device: str
    batch_size: int | None
    peak: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    worst_sample: int | None  # The position of the sample that needed most.
    caveats: tuple[str, ...]  # Sentences on where the prediction may be wrong.
    budget: int | None
    reserve: int  # The part of the budget that is left for what is not a tensor.
    largest_batch: int | None
    checkpoint: int  # The size of one.
    disk: int  # For all checkpoints that the run holds at once.
    disk_free: int | None

    @property
    def fits(self) -> bool | None:
        """Whether memory and disk are both enough, of those given. None if neither was."""
        both = (self._fits_memory(), self._fits_disk())
        answers = [answer for answer in both if answer is not None]
        return all(answers) if answers else None

    def _fits_memory(self) -> bool | None:
        return None if self.budget is None else self.peak <= self.budget - self.reserve

    def _fits_disk(self) -> bool | None:
        return None if self.disk_free is None else self.disk <= self.disk_free

    def __bool__(self) -> bool:
        """Return `fits`, so that `if will_it_fit(...)` means what it says."""
        if self.fits is None:
            raise ValueError("will_it_fit needs a budget or a path to answer yes or no")
        return self.fits

    def __str__(self) -> str:
        rows = [*self._memory_rows(), *self._disk_rows()]
        lines = [f"{row.name:<14}{row.figure:>11}  {row.remark}".rstrip() for row in rows]
        return "\n".join([*lines, *self.caveats])

    def _memory_rows(self) -> list[_Row]:
        conditions = [f"on {self.device}"]
        if self.batch_size is not None:
            conditions.append(f"batch size {self.batch_size:,}")
        if self.worst_sample is not None:
            conditions.append(f"worst at sample {self.worst_sample}")
        rows = [
            _Row("Peak memory", size(self.peak), ", ".join(conditions)),
            _Row("  weights", size(self.weights)),
            _Row("  gradients", size(self.gradients)),
            _Row("  optimizer", size(self.optimizer)),
            _Row("  activations", size(self.activations)),
        ]
        if self.budget is not None:
            verdict = f"less a reserve of {size(self.reserve)}: {_verdict(self._fits_memory())}"
            rows.append(_Row("Budget", size(self.budget), verdict))
        if self.largest_batch is not None:
            rows.append(_Row("Largest batch", f"{self.largest_batch:,}"))
        return rows

    def _disk_rows(self) -> list[_Row]:
        rows = [
            _Row("Checkpoint", size(self.checkpoint)),
            _Row("Disk", size(self.disk), f"for {self.disk // self.checkpoint} checkpoints"),
        ]
        if self.disk_free is not None:
            rows.append(_Row("Free disk", size(self.disk_free), _verdict(self._fits_disk())))
        return rows


def _verdict(fits: bool | None) -> str:
    return "fits" if fits else "does not fit"
