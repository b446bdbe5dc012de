"""`Run`: a directory of checkpoints, its mirror and its background work. This needs no torch."""

from mmweights.run.background import first_step
from mmweights.run.run import Run

__all__ = ["Run", "first_step"]
