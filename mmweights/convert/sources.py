"""Tell what a path holds by its contents, since names such as .bin and .ckpt say little."""

from __future__ import annotations

import errno
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmweights.convert import index, pickles, safe
from mmweights.convert.training import Training, split
from mmweights.errors import CheckpointError, some
from mmweights.format.manifest import identify
from mmweights.format.records import MANIFEST
from mmweights.store import fs, run

# In the order in which transformers looks for them.
_IN_FOLDER = ("model.safetensors", "pytorch_model.bin")


def find(path: Path) -> Path | None:
    """The file in another format that `path` stands for; None if it is for mmweights to read."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if not path.is_dir():
        if not path.is_file():
            raise CheckpointError(f"{path} is not a regular file")
        return None if path.name == MANIFEST else path
    if run.locate(path):
        return None
    names = fs.list_directory(path)
    for name in (base + suffix for base in _IN_FOLDER for suffix in ("", index.SUFFIX)):
        if name in names:
            return path / name
    others = [
        n for n in names if n.endswith((index.SUFFIX, ".safetensors", ".pt", ".pth", ".ckpt"))
    ]
    advice = f"; name one of {some(others)}" if others else ""
    raise CheckpointError(f"{path} is not a run, a checkpoint or a model's folder{advice}")


def read(path: Path, notes: list[str]) -> Any:
    """A Training from safetensors or an index, or whatever torch.save was given."""
    return _read_shards(path, notes) if path.suffix.lower() == ".json" else _read_file(path)


def _read_file(path: Path) -> Any:
    with open(path, "rb") as file:
        head = file.read(64)
    if head[8:9] == b"{":  # Its header follows a length, which may look like any other magic.
        return safe.read(path)
    if head.startswith((pickles.ZIP, b"\x80")):
        return pickles.read(path)
    cause = identify(head) if b"git-lfs" in head else f"it starts with {head[:16]!r}"
    raise CheckpointError(
        f"{path} is neither safetensors nor from torch.save: {cause if head else 'it is empty'}"
    )


def _read_shards(path: Path, notes: list[str]) -> Training:
    files, shards = index.read(path), {}
    for file in dict.fromkeys(files.values()):
        found = _read_file(file)
        shards[file] = found if isinstance(found, Training) else split(found, (), (), notes)
    if absent := [f"{n} in {f.name}" for n, f in files.items() if n not in shards[f].weights]:
        raise CheckpointError(f"{path} lists weights that their files lack: {some(absent)}")
    weights = {name: shards[file].weights[name] for name, file in files.items()}
    listed = set(map(id, weights.values()))
    others = {n: t for s in shards.values() for n, t in s.weights.items() if n not in weights}
    # An index does not list the second name of a tie.
    if unlisted := [name for name, tensor in others.items() if id(tensor) not in listed]:
        notes.append(f"Kept, though the index does not list them: {some(unlisted)}.")
    versions = {n: v for shard in shards.values() for n, v in shard.versions.items()}
    return replace(next(iter(shards.values())), weights=weights | others, versions=versions)
