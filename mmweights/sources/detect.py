"""Find the file or the folder in another format that a path stands for."""

import errno
import os
from pathlib import Path

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format import magic
from mmweights.format.records import MANIFEST
from mmweights.format.safetensors import INDEX_SUFFIX
from mmweights.run import Run
from mmweights.sources import dcp, model_folder, stock, training_folder
from mmweights.store import fs, listing
from mmweights.store.checkpoint import STEP_NAME

INDEX = "index"  # The format of the JSON file that lists a model's shards.


def find(
    run: Run, step: int | str | None = None, takes_folders: bool = True, resumes: bool = False
) -> Path | None:
    """Return the file or folder in another format that a run's path stands for, if there is one.

    Unless it `takes_folders`, a directory is a run, though its step may be a stock Trainer's. So
    is a Trainer's output_dir with its final model at the top, for a step or a load that `resumes`.
    """
    path = run.path
    if not isinstance(path, Path):
        return None
    if fs.is_file(path):
        if dcp.is_folder([path.name]) and path.suffix != ".safetensors":
            return path.parent
        return path if not listing.is_ours(path.name) and format_of(path) else None
    own_weights = None
    wants_a_step = (resumes or step is not None) and bool(stock.by_step(path))
    if takes_folders and not wants_a_step:
        own_weights = path if is_training_folder(path) else model_folder.weights_in(path)
    # A checkpoint of ours may be a model's folder too, and so may a Trainer's whole run.
    if own_weights and (not listing.locate(path, None) or stock.is_written_over(path)):
        return own_weights
    return stock.wanted_in(run, step)


def is_step_of(found: Path, run: Path) -> bool:
    """Return whether `find` chose one of a run's steps, and not what the path itself holds."""
    return found.parent == run and found.is_dir()


def is_training_folder(folder: Path) -> bool:
    """Return whether a folder is one checkpoint of DCP, of Accelerate or of a stock Trainer."""
    names = fs.list_directory(folder)
    # A Trainer's output_dir may have its state at the top, and the weights only further down.
    is_whole_run = any(map(STEP_NAME.fullmatch, names)) and not model_folder.weights_in(folder)
    return (dcp.is_folder(names) or training_folder.is_folder(names)) and not is_whole_run


def require(run: Run, step: int | str | None) -> Path | None:
    """Return what `find` does, but raise where a path has nothing to read.

    So None means a run or a checkpoint of ours. A file of no known format is left to its reader.
    """
    path = run.path
    if not isinstance(path, Path):
        return None
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if not (path.is_dir() or path.is_file()):
        raise CheckpointError(f"{path} is not a regular file")
    found = find(run, step)
    if path.is_file():
        return None if path.name == MANIFEST else found or path
    if found or listing.locate(path):
        return found
    suffixes = (INDEX_SUFFIX, *magic.OTHER_SUFFIXES)
    candidates = [name for name in fs.list_directory(path) if name.endswith(suffixes)]
    advice = f"; name one of {join_first_few(candidates)}" if candidates else ""
    raise CheckpointError(f"{path} is not a run, a checkpoint or a model's folder{advice}")


def format_of(file: Path) -> str | None:
    """Return the name that `magic.sniff` has for a file's first bytes, or INDEX for a .json."""
    format_name = magic.sniff(first_bytes(file))
    if format_name is None and file.suffix.lower() == ".json":
        return INDEX
    return format_name


def first_bytes(file: Path) -> bytes:
    with open(file, "rb") as stream:
        return stream.read(magic.HEAD_BYTES)
