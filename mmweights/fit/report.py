"""What will_it_fit returns."""

from dataclasses import dataclass

from mmweights.errors import size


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
        answers = [a for a in (self._fits_memory(), self._fits_disk()) if a is not None]
        return all(answers) if answers else None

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
        rows = [("Peak memory", size(self.peak), ", ".join(case))]
        for part in ("weights", "gradients", "optimizer", "activations"):
            rows.append((f"  {part}", size(getattr(self, part)), ""))
        if self.budget is not None:
            verdict = f"less a reserve of {size(self.reserve)}: {_verdict(self._fits_memory())}"
            rows.append(("Budget", size(self.budget), verdict))
        if self.largest_batch is not None:
            rows.append(("Largest batch", f"{self.largest_batch:,}", ""))
        rows.append(("Checkpoint", size(self.checkpoint), ""))
        rows.append(("Disk", size(self.disk), f"for {self.disk // self.checkpoint} checkpoints"))
        if self.disk_free is not None:
            rows.append(("Free disk", size(self.disk_free), _verdict(self._fits_disk())))
        lines = [f"{name:<14}{figure:>11}  {remark}".rstrip() for name, figure, remark in rows]
        return "\n".join([*lines, *self.caveats])


def _verdict(fits: bool | None) -> str:
    return "fits" if fits else "does not fit"
