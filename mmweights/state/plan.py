"""What a load has found out and means to do, before anything live has changed."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmweights.format.records import TensorInfo
from mmweights.state.hooks.undo import Undo
from mmweights.state.names import Names, Rename
from mmweights.tensors.loader import Loader


class Phase(IntEnum):
    """The order in which live objects change."""

    REMEMBER = 0  # Note what load hooks may change.
    HOOKS = 1  # After these, the checkpoint may still be refused.
    WEIGHTS = 2
    STATE = 3
    CLOSED = 4  # After the files are closed, which a data loader's forked workers would inherit.
    GENERATORS = 5  # Last, as restoring a data loader draws from them.


class Step(NamedTuple):
    phase: Phase
    run: Callable[[], object]


@dataclass
class Report:
    """What does not fit, and what the caller is to be told."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)  # strict=False leaves these out.
    conflicts: list[str] = field(default_factory=list)  # Errors even with strict=False.
    inexact: list[str] = field(default_factory=list)  # Errors for a strict resume, else warnings.
    warnings: list[str] = field(default_factory=list)
    unrestored: list[str] = field(default_factory=list)  # Only listed as missing.

    def problems(self) -> list[str]:
        return [
            *(f"{name}: {problem}" for name, problem in self.mismatched.items()),
            *(f"{name}: not in the checkpoint" for name in self.missing),
            *(f"{name}: saved, but there is nothing to load it into" for name in self.unexpected),
        ]


@dataclass
class Weights:
    """Where the modules' tensors get their values. Only the module handler writes to this."""

    matched: list[tuple[str, int, Tensor]] = field(default_factory=list)  # Name, row and tensor.
    assigned: dict[Hashable, Tensor] = field(default_factory=dict)  # New memory, by identity.
    mapped_rows: set[int] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)  # The base model's, under an adapter's file.
    needs_hooks: bool = False  # Something does not fit, unless a load hook makes it.
    undo: Undo = field(default_factory=Undo)
    _moves: dict[tuple[str, int | None], torch.device] = field(default_factory=dict)
    _counted: int = 0  # How many of `matched` are in `_moves`.

    def moves(
        self, info: Callable[[int], TensorInfo]
    ) -> dict[tuple[str, int | None], torch.device]:
        """Return, by the kind and number of a saved device, where its first weight is now."""
        for _, row, live in self.matched[self._counted :]:
            if not live.is_meta:
                self._moves.setdefault((info(row).device, info(row).device_index), live.device)
        self._counted = len(self.matched)
        return self._moves


@dataclass(frozen=True)
class Load:
    """One call, as its handlers see it."""

    loader: Loader
    names: Names
    rename: Rename
    strict: bool
    assign: bool
    resuming: bool  # An optimizer is being loaded too.
    is_sharded: bool
    rename_weight: Rename  # As `rename`, after any prefix that another format adds is dropped.
    optimizer_keys: dict[str, str]  # For an optimizer that another format holds in `extra`.
    report: Report = field(default_factory=Report)
    weights: Weights = field(default_factory=Weights)
    filled: set[int] = field(default_factory=set)  # The ids of tensors in `extra` that get values.
    generators: list[Any] = field(default_factory=list)  # Those in `extra`.
