"""Find the file in another format that a path stands for, and tell which format it has."""

import errno
import os
from pathlib import Path

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format import magic
from mmweights.format.records import MANIFEST
from mmweights.format.safetensors import INDEX_SUFFIX
from mmweights.sources import model_folder
from mmweights.store import fs, listing

INDEX = "index"  # The format of the JSON file that lists a model's shards.


def find(path: Path) -> Path | None:
    """Return the file in another format that a path stands for, if it stands for one."""
    if fs.is_file(path):
        is_foreign = not listing.is_ours(path.name) and format_of(path)
        return path if is_foreign else None
    file = model_folder.weights_in(path)
    if file and listing.locate(path, None):  # A checkpoint of ours may be a model's folder too.
        return None
    return file


def require(path: Path) -> Path | None:
    """Return what `find` does, but raise where a path has nothing to read.

    So None means a run or a checkpoint of ours. A file of no known format is left to its reader.
    """
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if path.is_file():
        return None if path.name == MANIFEST else path
    if not path.is_dir():
        raise CheckpointError(f"{path} is not a regular file")
    file = find(path)
    if file or listing.locate(path):
        return file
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
        return stream.read(64)
