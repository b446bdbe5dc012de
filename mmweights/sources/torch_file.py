"""Read the files of torch.save. Nothing that a file names is imported or run."""

import io
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmweights.errors import CheckpointError
from mmweights.format.magic import ZIP
from mmweights.format.records import Contents
from mmweights.sources import rebuild
from mmweights.sources.pickles import Description
from mmweights.sources.storages import Storages
from mmweights.store import fs
from mmweights.store.windows import DataFile

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "storage.Untyped": torch.uint8,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "BFloat16": torch.bfloat16,
    "Half": torch.float16,
    "Float": torch.float32,
    "Double": torch.float64,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "QUInt8": torch.uint8,
    "QInt8": torch.int8,
    "QInt32": torch.int32,
}
# The pickle's description, the file with the values, and each storage's offset, size and CRC-32.
_Layout = tuple[Any, DataFile, Callable[[Any], tuple[int, int, int]]]


def read(file: DataFile, storages: Storages) -> Contents:
    def storage(kind: Any, key: Any, device: str, count: int, view: Any = None) -> Tensor:
        offset, size, crc = place(key)
        if size != count * (dtype := _dtype(kind)).itemsize or view is not None:
            raise CheckpointError(f"its storage {key} does not have the size that it claims")
        return storages.add(values, offset, size, crc, device).view(dtype)

    try:
        with storages.stream(file) as stream:
            is_zip = stream.read(4) == ZIP  # Not so before torch 1.6.
        described, values, place = (_zipped if is_zip else _legacy)(file, storages)
        with torch.device("cpu"):
            tree = rebuild.Builder(storage).build(described)
    except (PermissionError, MemoryError):
        raise
    except CheckpointError as error:
        raise CheckpointError(f"cannot read {file.path}: {error}") from None
    except Exception as error:  # A pickle that is cut short raises nearly anything.
        raise CheckpointError(
            f"cannot read {file.path}: it is damaged, cut short, or not from torch.save "
            f"({type(error).__name__}: {str(error)[:200]})"
        ) from None
    storages.placeholders.update(dict.fromkeys(rebuild.placeholders_in(tree)))
    return Contents(is_tree=True, tree=tree)


def _dtype(kind: Any) -> torch.dtype:
    name = kind.name.removeprefix("torch.").removeprefix("cuda.").removesuffix("Storage")
    if name not in _DTYPES:
        raise CheckpointError(f"{kind.name} is not supported")
    return _DTYPES[name]


def _zipped(file: DataFile, storages: Storages) -> _Layout:
    with storages.stream(file) as stream, zipfile.ZipFile(stream) as archive:
        if any(record.compress_type for record in archive.infolist()):
            return _zipped(_unpacked(archive, file, storages), storages)
        pickles = (n for n in archive.namelist() if f"/{n}".endswith("/data.pkl"))
        folder = min(pickles, key=len).removesuffix("data.pkl")
        records = {r.filename.removeprefix(folder): r for r in archive.infolist()}
        if "constants.pkl" in records:
            raise CheckpointError(
                "it is a TorchScript archive. Save torch.jit.load(path).state_dict() instead."
            )

        def place(name: str) -> tuple[int, int, int]:
            record, header = records[name], memoryview(bytearray(4))
            fs.read(file.fd, header, record.header_offset + 26)
            skip = 30 + sum(struct.unpack("<HH", header))  # Its name and its padding.
            return record.header_offset + skip, record.file_size, record.CRC

        def whole(name: str) -> bytes:
            offset, size, crc = place(name)
            stream.seek(offset)
            # Not archive.read: torch can be told to leave every CRC at 0.
            if crc not in (zlib.crc32(data := stream.read(size)), 0):
                raise CheckpointError(f"it is damaged: wrong checksum in {name}")
            return data

        if "byteorder" in records and whole("byteorder") != b"little":
            raise CheckpointError("it was written on a big-endian machine")
        described = Description(io.BytesIO(whole("data.pkl"))).load()
    return described, file, lambda key: place(f"data/{key}")


def _unpacked(archive: zipfile.ZipFile, file: DataFile, storages: Storages) -> DataFile:
    """The same archive with no compression, so that its values can be mapped."""
    scratch = storages.scratch(file.path)
    with storages.stream(scratch, "wb") as stream, zipfile.ZipFile(stream, "w") as stored:
        for name in archive.namelist():
            with archive.open(name) as source, stored.open(name, "w", force_zip64=True) as target:
                shutil.copyfileobj(source, target)
    return scratch


def _legacy(file: DataFile, storages: Storages) -> _Layout:
    """Five pickles, and then each storage after its length."""
    with storages.stream(file) as stream:
        if Description(stream).load() != _LEGACY_MAGIC:
            raise CheckpointError("it is a pickle, but not from torch.save")
        _, system = Description(stream).load(), Description(stream).load()
        if not system["little_endian"]:
            raise CheckpointError("it was written on a big-endian machine")
        described = (main := Description(stream)).load()
        keys, offset, places = Description(stream).load(), stream.tell(), {}
    for key in keys:
        kind, _, _, count, *_ = main.storages[key].args
        places[key] = offset + 8, count * _dtype(kind).itemsize, 0
        offset += 8 + places[key][1]
    if offset > storages.size(file):
        raise CheckpointError("it is cut short")
    return described, file, places.__getitem__
