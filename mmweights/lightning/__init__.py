"""Lightning's checkpoints in mmweights' format: Trainer(plugins=FlatCheckpointIO())."""

from mmweights.lightning.plugin import FlatCheckpointIO, load_from_checkpoint

__all__ = ["FlatCheckpointIO", "load_from_checkpoint"]
