"""Tell from a destination's name what to write there, and find what that would replace."""

import enum
import os
from dataclasses import dataclass
from pathlib import Path

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format.safetensors import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    INDEX_SUFFIX,
    MODEL_CONFIG,
    MODEL_FILE,
    is_shard_name,
)
from mmweights.run import Run
from mmweights.store import fs

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar")
# Whoever gives one of these wants a file, and would be surprised by a run directory.
_REFUSED_SUFFIXES = (".json", ".onnx", ".gguf", ".h5", ".npy", ".npz", ".pkl", ".safetensor")
_DEFAULT_SHARD_SIZE = 5 * 10**9
_CONFIG_OF = {MODEL_FILE: MODEL_CONFIG, ADAPTER_FILE: ADAPTER_CONFIG}


class Format(enum.Enum):
    """What `convert` can write. The values are the names that it reports."""

    RUN = "mmweights"
    SAFETENSORS = "safetensors"
    TORCH = "torch"


@dataclass(frozen=True)
class Destination:
    """Where a conversion goes, and in what form."""

    format: Format
    path: Path  # A run or a file. For shards, it is the one file that they stand in for.
    shard_size: int | None = None
    is_model_folder: bool = False  # Then `path` is the file of weights within the folder.


def from_name(target: Path, shard_size: int | None, is_model_folder: bool) -> Destination:
    """Return the destination that the command's DST, --shard-size and --pretrained describe."""
    if is_model_folder:
        _check_can_be_model_folder(target)
        return Destination(Format.SAFETENSORS, target / MODEL_FILE, shard_size, is_model_folder)
    name = target.name
    if name.endswith(".safetensors" + INDEX_SUFFIX):
        file = target.with_name(name.removesuffix(INDEX_SUFFIX))
        return Destination(Format.SAFETENSORS, file, shard_size or _DEFAULT_SHARD_SIZE)
    if name.lower().endswith(".safetensors"):
        return Destination(Format.SAFETENSORS, target, shard_size)
    if shard_size:
        raise CheckpointError(f"--shard-size needs a DST ending in .safetensors; found {name}")
    if name.lower().endswith(_TORCH_SUFFIXES):
        return Destination(Format.TORCH, target)
    if name.lower().endswith(_REFUSED_SUFFIXES):
        raise CheckpointError(
            f"cannot write {name}: DST is a run directory, or ends in .safetensors, "
            f"{join_first_few(_TORCH_SUFFIXES[:4])}"
        )
    return Destination(Format.RUN, target)


def _check_can_be_model_folder(target: Path) -> None:
    is_named_as_file = target.suffix.lower() in (".safetensors", ".json", *_TORCH_SUFFIXES)
    if is_named_as_file or target.is_file():
        raise CheckpointError(f"with --pretrained, DST is a folder; found {target}")
    if target.is_dir() and Run(target).checkpoints():
        raise CheckpointError(f"{target} holds mmweights checkpoints; name another folder")


def check_replaceable(destination: Destination, force: bool) -> list[Path]:
    """Return what a conversion would replace, or raise if it may not."""
    if destination.format is Format.RUN:
        checkpoints = Run(destination.path).checkpoints()
        # A file in the run's place is for the save to refuse, and --force would not help.
        existing = [each.path for each in checkpoints] if destination.path.is_dir() else []
        effect = "write this step and drop later ones"
    else:
        existing = _files_in_the_way(destination)
        effect = "replace it"
        if folders := [str(path) for path in existing if path.is_dir()]:
            raise CheckpointError(
                f"cannot write a file over the directory {join_first_few(folders)}"
            )
    if existing and not force:
        raise CheckpointError(f"{existing[0]} exists; pass --force to {effect}")
    return existing


def _files_in_the_way(destination: Destination) -> list[Path]:
    """Return the files that a reader would take for the model at a destination."""
    path = destination.path
    files = _existing_safetensors(path) if destination.format is Format.SAFETENSORS else []
    if os.path.lexists(path):
        files.append(path)
    if destination.is_model_folder:  # A model and an adapter replace each other.
        for weights, config in _CONFIG_OF.items():
            candidates = [*_existing_safetensors(path.with_name(weights)), path.with_name(config)]
            files += [candidate for candidate in candidates if candidate.exists()]
    return list(dict.fromkeys(files))


def _existing_safetensors(file: Path) -> list[Path]:
    """Return whichever are there of a file's index, the file itself and its shards."""
    names = fs.list_directory(file.parent)
    existing = [name for name in (file.name + INDEX_SUFFIX, file.name) if name in names]
    existing += [name for name in names if is_shard_name(name, file.name)]
    return [file.with_name(name) for name in existing]
