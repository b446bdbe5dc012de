"""The records in which a load keeps what it has found out and what it means to do."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmweights.format.records import Manifest, Shape, TensorInfo
from mmweights.state.hooks.undo import Undo
from mmweights.state.names import Names, Rename
from mmweights.tensors import layout
from mmweights.tensors.loader import Loader

Copy = tuple[int, Tensor]  # A row, and the live tensor that is to get its values.
SavedDevice = tuple[str, int | None]  # The kind and the number of a device, as a row gives them.


class Phase(IntEnum):
    """The order in which live objects change."""

    REMEMBER = 0  # Note what load hooks may change.
    HOOKS = 1  # After these, the checkpoint may still be refused.
    WEIGHTS = 2
    STATE = 3
    CLOSED = 4  # After the files are closed, which a data loader's forked workers would inherit.
    GENERATORS = 5  # Last, as restoring a data loader draws from them.


class Action(NamedTuple):
    """One change to live objects, and when to make it."""

    phase: Phase
    run: Callable[[], object]


@dataclass
class Report:
    """What does not fit, and what the caller is to be told."""

    missing: list[str] = field(default_factory=list)  # Live, and not in the checkpoint.
    unexpected: list[str] = field(default_factory=list)  # Saved, with nothing to load it into.
    mismatched: dict[str, str] = field(default_factory=dict)  # strict=False leaves these out.
    conflicts: list[str] = field(default_factory=list)  # Errors even with strict=False.
    inexact: list[str] = field(default_factory=list)  # Errors for a strict resume, else warnings.
    warnings: list[str] = field(default_factory=list)
    unrestored: list[str] = field(default_factory=list)  # Only listed as missing.
    left_out: list[str] = field(default_factory=list)  # Only listed as unexpected.
    not_passed: list[str] = field(default_factory=list)  # The keys of saved objects.

    def problems(self) -> list[str]:
        """Return a line for each thing that only a strict load refuses."""
        return [
            *(f"{name}: {problem}" for name, problem in self.mismatched.items()),
            *(f"{name}: not in the checkpoint" for name in self.missing),
            *(f"{name}: saved, but there is nothing to load it into" for name in self.unexpected),
        ]

    def add(self, other: "Report") -> None:
        """Take in all that another report says."""
        self.missing += other.missing
        self.unexpected += other.unexpected
        self.mismatched |= other.mismatched
        self.conflicts += other.conflicts
        self.inexact += other.inexact
        self.warnings += other.warnings
        self.unrestored += other.unrestored
        self.left_out += other.left_out
        self.not_passed += other.not_passed


class Matched(NamedTuple):
    """A module's tensor, and the row that it gets its values from."""

    name: str
    row: int
    tensor: Tensor


@dataclass
class Weights:
    """Where the modules' tensors get their values.

    All modules are matched before anything else is. The cached properties are for that later time,
    when each of thousands of optimizers may ask for them.
    """

    offered: list[str] = field(default_factory=list)  # The models' saved weights, once renamed.
    matched: list[Matched] = field(default_factory=list)
    assigned: dict[Hashable, Tensor] = field(default_factory=dict)  # New memory, by identity.
    mapped_rows: set[int] = field(default_factory=set)  # Their mappings have been assigned.
    kept: set[str] = field(default_factory=set)  # The base model's, under an adapter's file.
    needs_hooks: bool = False  # Something does not fit, unless a load hook makes it.
    undo: Undo = field(default_factory=Undo)
    _moves: dict[SavedDevice, torch.device] = field(default_factory=dict)
    _counted: int = 0  # How many of `matched` are in `_moves`.

    def moves(self, info_of: Callable[[int], TensorInfo]) -> dict[SavedDevice, torch.device]:
        """Return, for each saved device, where the first weight that was on it is now."""
        for _, row, tensor in self.matched[self._counted :]:
            if not tensor.is_meta:
                info = info_of(row)
                self._moves.setdefault((info.device, info.device_index), tensor.device)
        self._counted = len(self.matched)
        return self._moves

    @cached_property
    def rows(self) -> dict[int, int]:
        """The row of each matched tensor, by its id."""
        return {id(tensor): row for _, row, tensor in self.matched}

    @cached_property
    def storages(self) -> set[int]:
        """The matched tensors' storages. Other state may share them, and must not write to them."""
        return {layout.storage_of(tensor) for _, _, tensor in self.matched}

    @cached_property
    def by_shape(self) -> dict[Shape, Tensor]:
        """The first matched tensor of each shape."""
        return {tuple(tensor.shape): tensor for _, _, tensor in reversed(self.matched)}


@dataclass(frozen=True)
class LoadContext:
    """One call's options, its open checkpoint, and what matching has found so far."""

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

    @property
    def manifest(self) -> Manifest:
        """The whole checkpoint, with what belongs to other ranks."""
        return self.loader.reader.manifest

    @cached_property
    def tied_names(self) -> dict[str, list[str]]:
        """For each saved name of a tied tensor, all the saved names of that tensor."""
        return {name: tie for tie in self.manifest.ties for name in tie}
