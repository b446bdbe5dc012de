"""Notice numbered training checkpoints in other formats, so that no run starts afresh on them."""

import re
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from mmweights.format import magic
from mmweights.format.records import MANIFEST
from mmweights.store import fs, listing

_COUNTER = r"checkpoint|ckpt|chkpt|snapshot|step|epoch|iter|iteration|update|episode|round|state"
# As in checkpoint-100, global_step100, epoch=3-step=400, ep12 and 000100.
_COUNTED = re.compile(rf"(({_COUNTER})s?|\b(ep|it))\W?[0-9]|^[0-9]+(\.|$)", re.IGNORECASE)
_SEPARATE_NUMBER = re.compile(r"(^|\W)[0-9]+(\W|$)")  # As in gpt-100, and not as in resnet50.
_WEIGHTS = re.compile(r"model|net|weights|params|policy|agent", re.IGNORECASE)
_SHARD = re.compile(r"[0-9]-of-[0-9]")
_OPTIMIZER_FILE = re.compile(r"optim|trainer_state|\.distcp$")
_TENSOR_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar", ".distcp")

_LONE_TENSOR = b"\x80\x02ctorch._utils\n_rebuild_tensor"  # How torch.save begins one.
_OPTIMIZER_KEY = b"param_groups"  # An optimizer's state_dict has this.
_BYTES_TO_SEARCH = 16 << 20  # Of a pickle.


def checkpoints_in(directory: Path) -> list[str]:
    """Return the names of the numbered checkpoints in a directory.

    Logs, a lone file of weights and a folder such as best/ do not count.
    """
    visible = [name for name in fs.list_directory(directory) if not name.startswith(".")]
    names = [name for name in visible if re.search("[0-9]", name)]
    files = {name for name in names if fs.is_file(directory / name) and not _SHARD.search(name)}
    series_lengths = Counter(map(_series_of, files))
    checkpoints = []
    for name in names:
        with suppress(PermissionError):
            if name in files:
                is_in_series = series_lengths[_series_of(name)] > 1
                is_checkpoint = _is_training_file(directory / name, is_in_series)
            else:
                is_checkpoint = _is_training_folder(directory / name)
            if is_checkpoint:
                checkpoints.append(name)
    return checkpoints


def _series_of(name: str) -> str:
    """Return a key that is equal for names that differ only in their numbers."""
    return re.sub("[0-9]+", "0", name)


def _counts_steps(name: str) -> bool:
    """Return whether a name has a number that counts steps, epochs or the like."""
    return bool(_COUNTED.search(name.replace("_", "-")))


def _has_separate_number(name: str) -> bool:
    return bool(_SEPARATE_NUMBER.search(name.replace("_", "-")))


def _is_tensor_file(name: str) -> bool:
    return name.lower().endswith(_TENSOR_SUFFIXES)


def _is_training_file(file: Path, is_in_series: bool) -> bool:
    """Return whether a numbered file has an optimizer, or is one of a series of weights."""
    counts_steps = _counts_steps(file.name)
    has_number = _has_separate_number(file.name)
    if not _is_tensor_file(file.name):  # As checkpoint_10 or checkpoint_10.pkl.
        return counts_steps and _OPTIMIZER_KEY in _start_of_pickle(file)
    if not (counts_steps or has_number or is_in_series):
        return False
    pickled = _start_of_pickle(file)
    is_named_as_weights = counts_steps or (has_number and bool(_WEIGHTS.search(file.name)))
    if is_named_as_weights and is_in_series and not pickled.startswith(_LONE_TENSOR):
        return True
    return _OPTIMIZER_KEY in pickled


def _is_training_folder(folder: Path) -> bool:
    """Return whether a folder that counts steps has tensors, or a numbered one an optimizer."""
    counts_steps = _counts_steps(folder.name)
    if not (counts_steps or _has_separate_number(folder.name)):
        return False
    names = fs.list_directory(folder)
    if listing.RETIRED in names and MANIFEST not in names:  # Ours, and half sent or half deleted.
        return False
    if not counts_steps:
        return any(_OPTIMIZER_FILE.search(name) for name in names if _is_tensor_file(name))
    if MANIFEST in names or any(map(_is_tensor_file, names)):
        return True
    # Some trainers, such as Megatron, put the files in a folder for each rank.
    return any(any(map(_is_tensor_file, fs.list_directory(folder / name))) for name in names)


def _start_of_pickle(file: Path) -> bytes:
    """Return the start of the pickle that a file is or holds, or nothing. Nothing is run."""
    with open(file, "rb") as stream:
        if stream.read(len(magic.PICKLE)) == magic.PICKLE:
            return magic.PICKLE + stream.read(_BYTES_TO_SEARCH)
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.endswith("/data.pkl"):
                return archive.open(name).read(_BYTES_TO_SEARCH)
    return b""
