"""Find the file in another format that a path stands for, and the reader for it."""

import errno
import os
from dataclasses import replace
from pathlib import Path

from mmweights.errors import CheckpointError, some
from mmweights.format import magic
from mmweights.format.records import MANIFEST, Contents
from mmweights.sources import index, safetensors, torch_file
from mmweights.sources.keys import split
from mmweights.store import fs, listing

_READERS = {"safetensors": safetensors.read, "torch": torch_file.read}  # By magic.sniff's names.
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
    if listing.locate(path):
        return None
    names = fs.list_directory(path)
    for name in (base + suffix for base in _IN_FOLDER for suffix in ("", index.SUFFIX)):
        if name in names:
            return path / name
    others = [name for name in names if name.endswith((index.SUFFIX, *magic.OTHER_SUFFIXES))]
    advice = f"; name one of {some(others)}" if others else ""
    raise CheckpointError(f"{path} is not a run, a checkpoint or a model's folder{advice}")


def read(path: Path, notes: list[str]) -> Contents:
    """Decoded contents, with their tensors mapped where the format allows."""
    return _read_shards(path, notes) if path.suffix.lower() == ".json" else _read_file(path)


def _read_file(path: Path) -> Contents:
    with open(path, "rb") as file:
        head = file.read(64)
    if reader := _READERS.get(magic.sniff(head) or ""):
        return reader(path)
    raise CheckpointError(
        f"{path} is neither safetensors nor from torch.save: {magic.describe(head)}"
    )


def _read_shards(path: Path, notes: list[str]) -> Contents:
    files, shards = index.read(path), {}
    for file in dict.fromkeys(files.values()):
        found = _read_file(file)
        shards[file] = split(found.tree, (), (), notes) if found.is_tree else found
    if absent := [f"{n} in {f.name}" for n, f in files.items() if n not in shards[f].weights]:
        raise CheckpointError(f"{path} lists weights that their files lack: {some(absent)}")
    weights = {name: shards[file].weights[name] for name, file in files.items()}
    listed = set(map(id, weights.values()))
    others = {n: t for s in shards.values() for n, t in s.weights.items() if n not in weights}
    # An index does not list the second name of a tie.
    if unlisted := [name for name, tensor in others.items() if id(tensor) not in listed]:
        notes.append(f"Kept, though the index does not list them: {some(unlisted)}.")
    versions = {n: v for shard in shards.values() for n, v in shard.metadata.items()}
    return replace(next(iter(shards.values())), weights=weights | others, metadata=versions)
