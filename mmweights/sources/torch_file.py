"""Read the files of torch.save. Nothing that a file names is imported or run."""

import argparse
import pathlib
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmweights.errors import CheckpointError
from mmweights.format.magic import ZIP
from mmweights.format.records import Contents


class _Dtype:
    """Stands in for NumPy's own constructors, which can be made to build objects from bytes."""

    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[biufc][0-9]{1,2}", code):
            raise pickle.UnpicklingError(f"a NumPy array of dtype {code}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: Any) -> None:
        self.array: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, raw = state
        flat = np.frombuffer(bytearray(memoryview(raw)), dtype.dtype)
        self.array = flat.reshape(shape, order="F" if fortran else "C")


def _scalar(dtype: _Dtype, raw: bytes) -> Any:
    return np.frombuffer(raw, dtype.dtype)[0]


# Plain data that training loops save all the time, and that torch does not allow by itself.
_ALLOWED: list[Any] = [
    argparse.Namespace,
    (bytes, "builtins.bytes"),  # How an empty one is pickled.
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    *((_Array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *(
        (pathlib.Path, f"{module}.{kind}")
        for module in ("pathlib", "pathlib._local")
        for kind in ("PosixPath", "WindowsPath")
    ),
]


def _with_arrays(value: Any) -> Any:
    if type(value) is _Array:
        return value.array
    if type(value) is _Dtype:
        return value.dtype
    if type(value) in (list, tuple):
        return type(value)(map(_with_arrays, value))
    if type(value) in (dict, OrderedDict, argparse.Namespace):
        items = value if isinstance(value, dict) else vars(value)
        items.update({key: _with_arrays(item) for key, item in items.items()})
    return value


def read(path: Path) -> Contents:
    with open(path, "rb") as file:
        mappable = file.read(4) == ZIP  # Not so before torch 1.6.
    try:
        if mappable:  # Torch would map compressed records as if they were the values.
            with zipfile.ZipFile(path) as archive:
                mappable = not any(record.compress_type for record in archive.infolist())
        with torch.serialization.safe_globals(_ALLOWED), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About pickle protocols and TorchScript.
            tree = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
        return Contents(is_tree=True, tree=_with_arrays(tree))
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # Torch raises nearly anything for a file that is cut short.
        raise CheckpointError(f"cannot read {path}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    """Torch's own message is a page long, and recommends running the file."""
    text = str(error)
    if "TorchScript" in text:
        return "it is a TorchScript archive. Save torch.jit.load(path).state_dict() instead."
    if not isinstance(error, pickle.UnpicklingError):
        return f"it is damaged, cut short, or not from torch.save ({text.partition('. ')[0]!r})"
    found = re.search(r"WeightsUnpickler error:\s*(.+)", text)
    named = re.search(r"GLOBAL (\S+)", text)
    cause = f"it names {named[1]}" if named else found[1] if found else "it is not plain data"
    return (
        f"weights_only=True refuses it ({cause}). If you trust the file, load it in Python and "
        "save its state_dicts and plain values again."
    )
