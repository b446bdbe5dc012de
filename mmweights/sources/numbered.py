"""Notice numbered training checkpoints in other formats, so that no run starts afresh on them."""

import re
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from mmweights.format.records import MANIFEST
from mmweights.store import fs, listing

_COUNTER = r"checkpoint|ckpt|chkpt|snapshot|step|epoch|iter|iteration|update|episode|round|state"
# As in checkpoint-100, global_step100, epoch=3-step=400, ep12 and 000100.
_COUNTED = re.compile(rf"(({_COUNTER})s?|\b(ep|it))\W?[0-9]|^[0-9]+(\.|$)", re.IGNORECASE)
_WEIGHTS = re.compile(r"model|net|weights|params|policy|agent", re.IGNORECASE)
_SET_OFF_NUMBER = re.compile(r"(^|\W)[0-9]+(\W|$)")  # Not as in resnet50.
_SHARD = re.compile(r"[0-9]-of-[0-9]")
_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar", ".distcp")
_OPTIMIZER = re.compile(r"optim|trainer_state|\.distcp$")
_ONE_TENSOR = b"\x80\x02ctorch._utils\n_rebuild_tensor"  # How torch.save begins a lone tensor.
_HEAD = 16 << 20  # How much of a pickle to search.


def checkpoints_in(directory: Path) -> list[str]:
    """Return their names. Logs, a lone file of weights and a folder such as best/ are not any."""
    names = [n for n in fs.list_directory(directory) if n[0] != "." and re.search("[0-9]", n)]
    files = [name for name in names if fs.is_file(directory / name) and not _SHARD.search(name)]
    series = Counter(map(_pattern, files))

    def is_checkpoint(name: str) -> bool:
        words = name.replace("_", "-")
        is_counted, is_numbered = bool(_COUNTED.search(words)), bool(_SET_OFF_NUMBER.search(words))
        if name not in files:
            return _is_training_folder(directory / name, is_counted, is_numbered)
        if not _is_tensor_file(name):  # As checkpoint_10 or checkpoint_10.pkl.
            return is_counted and b"param_groups" in _pickle_of(directory / name)
        is_in_series = series[_pattern(name)] > 1
        if not (is_counted or is_numbered or is_in_series):
            return False
        pickled = _pickle_of(directory / name)
        is_of_weights = is_counted or (is_numbered and bool(_WEIGHTS.search(name)))
        if is_of_weights and is_in_series and not pickled.startswith(_ONE_TENSOR):
            return True
        return b"param_groups" in pickled  # A key of an optimizer's state_dict.

    found = []
    for name in names:
        with suppress(PermissionError):
            if is_checkpoint(name):
                found.append(name)
    return found


def _is_tensor_file(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _pattern(name: str) -> str:
    return re.sub("[0-9]+", "0", name)


def _is_training_folder(folder: Path, is_counted: bool, is_numbered: bool) -> bool:
    """Some trainers, such as Megatron, put the files in a folder for each rank."""
    held = fs.list_directory(folder) if is_counted or is_numbered else []
    if listing.RETIRED in held and MANIFEST not in held:  # Ours, and half sent or half deleted.
        return False
    if not is_counted:
        return any(_OPTIMIZER.search(name) for name in held if _is_tensor_file(name))
    below = (name for inner in held for name in fs.list_directory(folder / inner))
    return MANIFEST in held or any(map(_is_tensor_file, (*held, *below)))


def _pickle_of(file: Path) -> bytes:
    """Return the head of the pickle that a file is or holds, or nothing. Nothing is run."""
    with open(file, "rb") as opened:
        if opened.read(1) == b"\x80":
            return b"\x80" + opened.read(_HEAD)
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.endswith("/data.pkl"):
                return archive.open(name).read(_HEAD)
    return b""
