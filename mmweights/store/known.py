"""The checkpoints that this process wrote or checked, so that a save need not read them again."""

from __future__ import annotations

import os
from pathlib import Path

from mmweights.store import fs

_stamps: dict[str, list[tuple[object, ...]]] = {}
_MOST = 1024


def _stamp(directory: Path) -> list[tuple[object, ...]]:
    files = [(name, fs.stat(directory / name)) for name in fs.list_directory(directory)]
    ours = [(name, s) for name, s in files if s and name.endswith((".bin", ".msgpack"))]
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns) for name, s in ours]


def remember(directory: Path) -> None:
    if len(_stamps) >= _MOST:
        _stamps.pop(next(iter(_stamps)), None)
    _stamps[os.path.realpath(directory)] = _stamp(directory)


def forget(directory: Path) -> None:
    _stamps.pop(os.path.realpath(directory), None)


def doubt_all() -> None:
    """Damage was found: it leaves no trace in a stamp, and checkpoints may share the file."""
    _stamps.clear()


def is_unchanged(directory: Path) -> bool:
    stamp = _stamps.get(os.path.realpath(directory))
    return stamp is not None and stamp == _stamp(directory)
