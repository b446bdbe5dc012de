"""Fast, atomic and exact PyTorch checkpoints in memory-mapped files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmweights.errors import CheckpointError, CheckpointWarning

if TYPE_CHECKING:
    from mmweights.fit import will_it_fit
    from mmweights.history import checkpoints
    from mmweights.loading import load_flat
    from mmweights.loop.checkpointer import Checkpointer
    from mmweights.reading import load, open_flat
    from mmweights.saving import save, save_flat

__version__ = "0.3.0"
__all__ = [
    "CheckpointError",
    "CheckpointWarning",
    "Checkpointer",
    "checkpoints",
    "load",
    "load_flat",
    "open_flat",
    "save",
    "save_flat",
    "will_it_fit",
]

# Imported on first use: these need torch, and the command line must start without it.
_HOMES = {
    "Checkpointer": "loop.checkpointer",
    "checkpoints": "history",
    "load": "reading",
    "load_flat": "loading",
    "open_flat": "reading",
    "save": "saving",
    "save_flat": "saving",
    "will_it_fit": "fit",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mmweights' has no attribute {name!r}")
    try:
        module = import_module(f"mmweights.{_HOMES[name]}")
    except AttributeError as error:  # Python would drop it, and say only that the name is missing.
        raise ImportError(f"cannot import mmweights.{name}: {error}") from error
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
