"""`Run`: a directory of checkpoints, its mirror and its background work. This needs no torch."""

from mmweights.run.background import opening_step
from mmweights.run.run import Run

__all__ = ["Run", "opening_step"]
