"""What will_it_fit returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Fit:
    """Sizes are in bytes. The four parts are those held at the peak, and add up to it."""

    device: str
    batch_size: int | None
    peak: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    worst_sample: int | None
    caveats: tuple[str, ...]
    budget: int | None
    reserve: int
    largest_batch: int | None
    checkpoint: int
    disk: int
    disk_free: int | None

    @property
    def fits(self) -> bool | None:
        """Whether memory and disk are both enough, of those given. None if neither was."""
        verdicts = [v for v in (self._fits_memory(), self._fits_disk()) if v is not None]
        return all(verdicts) if verdicts else None

    def _fits_memory(self) -> bool | None:
        return None if self.budget is None else self.peak <= self.budget - self.reserve

    def _fits_disk(self) -> bool | None:
        return None if self.disk_free is None else self.disk <= self.disk_free

    def __bool__(self) -> bool:
        """So that `if will_it_fit(...)` means what it says."""
        if self.fits is None:
            raise ValueError("will_it_fit needs a budget or a path to answer yes or no")
        return self.fits

    def __str__(self) -> str:
        case = [f"on {self.device}"]
        if self.batch_size is not None:
            case.append(f"batch size {self.batch_size:,}")
        if self.worst_sample is not None:
            case.append(f"worst at sample {self.worst_sample}")
        rows = [("Peak memory", _size(self.peak), ", ".join(case))]
        for part in ("weights", "gradients", "optimizer", "activations"):
            rows.append((f"  {part}", _size(getattr(self, part)), ""))
        if self.budget is not None:
            verdict = f"less a reserve of {_size(self.reserve)}: {_verdict(self._fits_memory())}"
            rows.append(("Budget", _size(self.budget), verdict))
        if self.largest_batch is not None:
            rows.append(("Largest batch", f"{self.largest_batch:,}", ""))
        rows.append(("Checkpoint", _size(self.checkpoint), ""))
        rows.append(("Disk", _size(self.disk), f"for {self.disk // self.checkpoint} checkpoints"))
        if self.disk_free is not None:
            rows.append(("Free disk", _size(self.disk_free), _verdict(self._fits_disk())))
        lines = [f"{name:<14}{figure:>11}  {remark}".rstrip() for name, figure, remark in rows]
        return "\n".join([*lines, *self.caveats])


def _verdict(fits: bool | None) -> str:
    return "fits" if fits else "does not fit"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"
