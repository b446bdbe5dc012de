"""What a load has found out so far, before anything live has changed."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor

from mmweights.tensors.loader import Loader


@dataclass
class Plan:
    loader: Loader
    strict: bool
    assign: bool
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)  # strict=False leaves these out.
    conflicts: list[str] = field(default_factory=list)  # Errors even with strict=False.
    warnings: list[str] = field(default_factory=list)
    targets: list[tuple[str, int, Tensor]] = field(default_factory=list)  # Weights by name and row.
    replacements: dict[int, Tensor] = field(
        default_factory=dict
    )  # What assign puts in their place.

    def problems(self) -> list[str]:
        return [
            *(f"{name}: {problem}" for name, problem in self.mismatched.items()),
            *(f"{name}: not in the checkpoint" for name in self.missing),
            *(f"{name}: saved, but there is nothing to load it into" for name in self.unexpected),
        ]
