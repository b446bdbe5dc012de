"""Check the arguments that the public calls have in common."""

from __future__ import annotations

import gc
import operator
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from mmweights.format.records import MAX_STEP
from mmweights.state import names
from mmweights.state.team import Team
from mmweights.store.windows import Progress
from mmweights.tensors import layout

StrPath = str | os.PathLike[str]
Models = nn.Module | Mapping[Any, nn.Module] | list[Any] | tuple[nn.Module, ...]


def to_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a PathLike; found {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "://" in text:
        raise ValueError(f"path must name a directory on a mounted filesystem; found {text!r}")
    return Path(os.path.expanduser(text))


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer; found {value!r}")
    if not least <= (number := operator.index(value)) <= MAX_STEP:
        raise ValueError(f"{name} must be from {least} to 2**63 - 1; found {number}")
    return number


def wanted_step(step: Any) -> int | str | None:
    if isinstance(step, str) and step != "best":
        raise ValueError(f"step must be a number, 'best' or None; found {step!r}")
    return step if step is None or isinstance(step, str) else whole_number(step, "step", 0)


def one_of(value: str, name: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; found {value!r}")
    return value


def flag(value: Any, name: str) -> bool:
    if isinstance(value, str):  # From a command line or a config file, where "False" is true.
        raise TypeError(f"{name} must be True or False; found the string {value!r}")
    return bool(value)


def reporter(progress: Progress | None) -> Progress | None:
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function of (done, total); found {progress!r}")
    return progress


def io_mode(io: str) -> str:
    return one_of(io, "io", "auto", "mmap", "plain")


def team_for(model: Any, group: Any) -> Team:
    """Sharded state makes a call collective by itself."""
    if group is None and dist.is_available() and dist.is_initialized():
        parts = [m for m in names.named(model, "model").values() if isinstance(m, nn.Module)]
        if any(map(_is_sharded, parts)):
            group = dist.group.WORLD
    return Team(group)


def _is_sharded(model: nn.Module) -> bool:
    # After a forward pass, FSDP2 may be showing whole copies in place of its DTensors.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and any(isinstance(module, fsdp.FSDPModule) for module in model.modules()):
        return True
    return any(map(layout.is_sharded, (*model.parameters(), *model.buffers())))


@contextmanager
def collector_paused() -> Iterator[None]:
    """Records come by the thousand and form no cycles; each full collection walks all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
