"""What a save asks of a run."""

from dataclasses import dataclass, field
from typing import NamedTuple, SupportsFloat


class Rolling(NamedTuple):
    """How a Checkpointer thins out the saves that it makes of its own accord."""

    includes_this_save: bool
    keep: int = 3


@dataclass(frozen=True)
class Policy:
    """Which checkpoints a run is to keep. `retention.py` applies it."""

    keep: int | None = None
    keep_best: int = 1
    keep_every: int | None = None
    protected: int | None = None  # A step that the caller needs.
    rolling: Rolling | None = None
    keep_optimizer: int | None = None  # How many of the newest keep their optimizer's state.

    @property
    def retires(self) -> bool:
        """Whether anything may be deleted: whole checkpoints, or their optimizers."""
        return self.count is not None or self.keep_optimizer is not None

    @property
    def count(self) -> int | None:
        """How many of the newest stay: of the rolling checkpoints, or else of all."""
        return self.rolling.keep if self.rolling else self.keep

    def is_milestone(self, step: int) -> bool:
        return bool(self.keep_every and step % self.keep_every == 0)


@dataclass(frozen=True)
class RunStyle:
    """How a run differs from the usual one, when another program uses its directory too."""

    prefix: str = "step"  # Of each checkpoint's name.
    keeps_later: bool = False  # After `overwrite`, later steps stay on the disk. A load skips them.


class Provenance(NamedTuple):
    """What a save holds, and which earlier checkpoints its model has saved or loaded."""

    holds: frozenset[str] = frozenset()  # As `contents.held` names it.
    owned: frozenset[str] = frozenset()  # The ids of those that this model saved or loaded.
    related: frozenset[str] = frozenset()  # The same for any part of the model.
    model: int | None = None  # A hash of the parameters' names and shapes, if they are known.
    resumable: bool = False  # It has an optimizer.


@dataclass(frozen=True)
class SaveRequest:
    """The step that is to be added to a run, and what is to become of the others."""

    step: int | None = None  # By default, the newest checkpoint's plus one.
    metric: SupportsFloat | None = None  # Made a float only for the manifest, as that may wait.
    mode: str = "min"
    overwrite: bool = False
    goes_on_from: int | None = None  # With `overwrite`, all steps after this one are dropped.
    policy: Policy = field(default_factory=Policy)
    style: RunStyle = field(default_factory=RunStyle)
    provenance: Provenance = field(default_factory=Provenance)
    writer: tuple[str, int, int] | None = None  # Job, rank and call, if ranks save on their own.
