"""Refuse, as `fit` starts, a Trainer whose checkpoints the plugin could not serve."""

import traceback
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from mmweights.errors import CheckpointError

_OWN_LOADERS = (DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy)  # They bypass plugins.
_UPLOAD_SETTINGS = ("_log_model", "_log_model_checkpoints")  # Loggers have no public ones.


class StartCheck(Callback):
    """Checks a Trainer that has a certain plugin. `entry_points.py` hands it to Lightning."""

    def __init__(self, plugin: type[CheckpointIO]) -> None:
        self._plugin = plugin

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        plugin: Any = trainer.strategy.checkpoint_io
        plugin = getattr(plugin, "checkpoint_io", plugin)  # AsyncCheckpointIO wraps another.
        if stage == "fit" and isinstance(plugin, self._plugin):
            require_support(trainer)


def check_the_calling_trainer() -> None:
    """Check at a save, as Lightning finds no entry point in a package that is not installed.

    A plugin is not told its Trainer, but that is on the stack.
    """
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    trainer = next((caller for caller in callers if isinstance(caller, Trainer)), None)
    if trainer and trainer.state.fn == "fit" and trainer.state.status == "running":
        require_support(trainer)


def require_support(trainer: Trainer) -> None:
    if isinstance(trainer.strategy, _OWN_LOADERS):
        raise CheckpointError(
            f"{type(trainer.strategy).__name__} loads checkpoints without asking plugins, so it "
            "could not resume from those of FlatCheckpointIO. Leave the plugin out."
        )
    for logger in trainer.loggers:
        if any(getattr(logger, name, None) for name in _UPLOAD_SETTINGS):
            raise CheckpointError(
                f"{type(logger).__name__} with log_model skips directories, so it would upload "
                "none of FlatCheckpointIO's checkpoints. Turn log_model off, or drop the plugin."
            )
