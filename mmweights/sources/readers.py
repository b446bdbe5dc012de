"""Read a file or a folder in another format with its own reader, or the shards of an index."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmweights.errors import CheckpointError, OtherFormatError, join_first_few
from mmweights.format import magic
from mmweights.sources import dcp, detect, index, keys, safetensors, torch_file, training_folder
from mmweights.sources.storages import Storages
from mmweights.state.decode import Decoded
from mmweights.store import fs
from mmweights.store.windows import DataFile

# By the names that `magic.sniff` returns. A reader takes all its tensors from the `Storages`.
_READERS: dict[str | None, Callable[[DataFile, Storages], Decoded]] = {
    "safetensors": safetensors.read,
    "torch": torch_file.read,
}


def read(path: Path, storages: Storages, weights_only: bool = False) -> Decoded:
    """Return the contents at a path that `detect` found, with tensors that come from `storages`.

    With `weights_only`, files that hold no weights may be left unread.
    """
    if path.is_dir():
        if dcp.is_folder(fs.list_directory(path)):
            return dcp.read(path, storages)
        return training_folder.read(path, lambda inner: read(inner, storages), weights_only)
    if detect.format_of(path) == detect.INDEX:
        return _read_shards(path, storages)
    return _read_file(path, storages)


def _read_file(path: Path, storages: Storages) -> Decoded:
    reader = _READERS.get(detect.format_of(path))
    if reader is None:
        looks = magic.describe(detect.first_bytes(path))
        raise OtherFormatError(f"{path} is neither safetensors nor from torch.save: {looks}")
    return reader(storages.open(path), storages)


def _read_shard(path: Path, storages: Storages) -> Decoded:
    contents = _read_file(path, storages)
    if not contents.is_tree:
        return contents
    return replace(keys.split(contents.tree), placeholders=contents.placeholders)


def _read_shards(path: Path, storages: Storages) -> Decoded:
    """Return the first shard's contents with the weights of all, in the order of their index."""
    file_of_weight = index.read(path)
    shards = {file: _read_shard(file, storages) for file in dict.fromkeys(file_of_weight.values())}
    absent = [
        f"{name} in {file.name}"
        for name, file in file_of_weight.items()
        if name not in shards[file].weights
    ]
    if absent:
        raise CheckpointError(
            f"{path} lists weights that their files lack: {join_first_few(absent)}"
        )
    listed = {name: shards[file].weights[name] for name, file in file_of_weight.items()}
    return _join(list(shards.values()), listed)


def _join(shards: list[Decoded], listed: dict[str, object]) -> Decoded:
    """Return the shards as one, with the weights that their index lists before any others."""
    unlisted: dict[str, object] = {}
    metadata: dict[str, Any] = {}
    placeholders: tuple[str, ...] = ()
    for shard in shards:
        unlisted |= {name: value for name, value in shard.weights.items() if name not in listed}
        metadata |= shard.metadata
        placeholders += shard.placeholders
    whole = replace(
        shards[0], weights=listed | unlisted, metadata=metadata, placeholders=placeholders
    )
    # An index does not list the second name of a tie, so that is worth no note.
    listed_ids = set(map(id, listed.values()))
    if strays := [name for name, value in unlisted.items() if id(value) not in listed_ids]:
        note = f"Kept, though the index does not list them: {join_first_few(strays)}."
        return whole.with_note(note)
    return whole
