"""What a load has found out so far, before anything live has changed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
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
    replacements: dict[int, Tensor] = field(default_factory=dict)  # For assign, by a weight's id.
    assigned: dict[Hashable, Tensor] = field(default_factory=dict)  # The same, by its identity.
    given_out: set[int] = field(default_factory=set)  # The rows that assign has mapped.
    doubtful: bool = False  # Something does not fit, unless a load hook makes it.
    steps: list[Callable[[], object]] = field(default_factory=list)  # For after the weights.
    # For after the files are closed, which a data loader's forked workers would inherit.
    last_steps: list[Callable[[], object]] = field(default_factory=list)

    def problems(self) -> list[str]:
        return [
            *(f"{name}: {problem}" for name, problem in self.mismatched.items()),
            *(f"{name}: not in the checkpoint" for name in self.missing),
            *(f"{name}: saved, but there is nothing to load it into" for name in self.unexpected),
        ]
