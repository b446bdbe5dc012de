"""Find the file in another format that a path stands for, and the reader for it."""

import errno
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format import magic
from mmweights.format.records import MANIFEST, Contents
from mmweights.sources import index, safetensors, torch_file
from mmweights.sources.keys import split
from mmweights.sources.storages import Storages
from mmweights.store import fs, listing

_READERS = {"safetensors": safetensors.read, "torch": torch_file.read}  # By magic.sniff's names.
# In the order in which transformers looks for them.
_IN_FOLDER = [
    name + suffix
    for name in (
        *(
            "model.safetensors",
            "pytorch_model.bin",
            "adapter_model.safetensors",
            "adapter_model.bin",
        ),
        *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    )
    for suffix in ("", index.SUFFIX)
]


def find(path: Path) -> Path | None:
    """The file in another format that `path` stands for, if it stands for one."""
    if fs.is_file(path):
        return None if listing.is_ours(path.name) or not _kind(path) else path
    names = fs.list_directory(path)
    found = next((path / name for name in _IN_FOLDER if name in names), None)
    return None if not found or listing.locate(path, None) else found


def require(path: Path) -> Path | None:
    """The same, but None only if `path` has a checkpoint of ours."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if not path.is_dir():
        if not path.is_file():
            raise CheckpointError(f"{path} is not a regular file")
        return None if path.name == MANIFEST else path
    if (found := find(path)) or listing.locate(path):
        return found
    names = fs.list_directory(path)
    others = [name for name in names if name.endswith((index.SUFFIX, *magic.OTHER_SUFFIXES))]
    advice = f"; name one of {join_first_few(others)}" if others else ""
    raise CheckpointError(f"{path} is not a run, a checkpoint or a model's folder{advice}")


def model_config(file: Path) -> dict[str, Any] | None:
    """Return the config beside a file, if the two make a model's folder.

    Any other config.json may be the settings of a training job, with its secrets.
    """
    path = file.with_name("config.json")
    if file.name not in _IN_FOLDER or not path.exists():
        return None
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not JSON: {error}") from None
    # Transformers writes the first of these keys, and diffusers the second.
    is_a_models = isinstance(config, dict) and ("model_type" in config or "_class_name" in config)
    return config if is_a_models else None


def _head(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(64)


def _kind(path: Path) -> str | None:
    return magic.sniff(_head(path)) or ("index" if path.suffix.lower() == ".json" else None)


def read(path: Path, storages: Storages, notes: list[str]) -> Contents:
    """Decoded contents, whose tensors come from `storages`."""
    is_index = _kind(path) == "index"
    return _read_shards(path, storages, notes) if is_index else _read_file(path, storages)


def _read_file(path: Path, storages: Storages) -> Contents:
    if reader := _READERS.get(_kind(path) or ""):
        return reader(storages.open(path), storages)
    raise CheckpointError(
        f"{path} is neither safetensors nor from torch.save: {magic.describe(_head(path))}"
    )


def _read_shards(path: Path, storages: Storages, notes: list[str]) -> Contents:
    files, shards = index.read(path), {}
    for file in dict.fromkeys(files.values()):
        found = _read_file(file, storages)
        shards[file] = split(found.tree, (), (), notes) if found.is_tree else found
    if absent := [f"{n} in {f.name}" for n, f in files.items() if n not in shards[f].weights]:
        raise CheckpointError(
            f"{path} lists weights that their files lack: {join_first_few(absent)}"
        )
    weights = {name: shards[file].weights[name] for name, file in files.items()}
    listed = set(map(id, weights.values()))
    others = {n: t for s in shards.values() for n, t in s.weights.items() if n not in weights}
    # An index does not list the second name of a tie.
    if unlisted := [name for name, tensor in others.items() if id(tensor) not in listed]:
        notes.append(f"Kept, though the index does not list them: {join_first_few(unlisted)}.")
    versions = {n: v for shard in shards.values() for n, v in shard.metadata.items()}
    return replace(next(iter(shards.values())), weights=weights | others, metadata=versions)
