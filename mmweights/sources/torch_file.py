"""Read the files of torch.save. Nothing that a file names is imported or run.

Such a file is a pickle, and apart from it the storages that the pickle refers to by key. Since
torch 1.6 all those are records of a zip archive. Before that, they followed one another.
"""

import io
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmweights.errors import CheckpointError, DamageError, OtherFormatError, join_first_few
from mmweights.format.magic import ZIP
from mmweights.format.records import MANIFEST, Shape, span
from mmweights.sources import rebuild
from mmweights.sources.pickles import Describer
from mmweights.sources.storages import Place, Section, Storages, Stored, size_of, stream_of
from mmweights.state.decode import Decoded
from mmweights.store import fs
from mmweights.store.windows import DataFile

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_LENGTH_BYTES = 8  # These stand before each storage.
# The fixed part of a zip record's header. It ends with the lengths of the name and of the padding.
_RECORD_HEADER = struct.Struct("<26xHH")
_REBUILDS_DENSE_TENSOR = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_DTYPES = {  # By the name of a storage's class, less "torch." and "Storage".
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


class _Range(NamedTuple):
    """Some bytes of a file."""

    offset: int
    size: int
    crc: int  # Their CRC-32, or 0 if there is none.


class _Layout(NamedTuple):
    """What a file's pickle describes, and where the storages are."""

    description: Any
    file: DataFile  # The file itself, or else an unpacked copy.
    range_of_storage: Callable[[Any], _Range]  # Takes its key.


def read(file: DataFile, storages: Storages) -> Decoded:
    """Return the tree that torch.save was given."""
    return read_section(Section(file, 0, size_of(file)), storages)


def read_section(section: Section, storages: Storages) -> Decoded:
    """Do the same for what torch.save wrote in a part of a file."""
    with _explaining_errors(section.file):
        is_zip = section.read(len(ZIP)) == ZIP
        layout = _read_zip(section, storages) if is_zip else _read_legacy(section.file)
        builder = rebuild.Builder(partial(_storage, layout, storages))
        with torch.device("cpu"):
            tree = builder.build(layout.description)
    return Decoded(is_tree=True, tree=tree, placeholders=rebuild.placeholders_in(tree))


def find_tensor(section: Section, shape: Shape, dtype: torch.dtype, storages: Storages) -> Place:
    """Return where the values are of a lone tensor that torch.save wrote. Nothing is built."""
    with _explaining_errors(section.file):
        layout = _read_zip(section, storages, _describe_chunk)
        call = layout.description
        if call.name.startswith("torch._utils._rebuild_parameter"):
            call = call.args[0]
        if call.name not in _REBUILDS_DENSE_TENSOR:
            raise CheckpointError(f"it holds a tensor that is not dense, from {call.name}")
        storage, first, saved_shape, strides, _, _, *rest = call.args
        _, key, device, *_ = storage.args
        offset, size, crc = layout.range_of_storage(key)
        last = first + span(shape, strides)
        is_inside = min((first, *strides)) >= 0 and last * dtype.itemsize <= size
        is_conjugate_or_negated = any(type(flags) is dict and any(flags.values()) for flags in rest)
        if tuple(saved_shape) != shape or len(strides) != len(shape) or not is_inside:
            raise CheckpointError("a chunk does not have the shape that the metadata gives it")
        if is_conjugate_or_negated:
            raise CheckpointError("it holds a conjugate or negated view, which is not supported")
        stored = Stored(layout.file, offset, size, crc, str(device))
        return Place(stored, first * dtype.itemsize, tuple(strides))


@contextmanager
def _explaining_errors(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (PermissionError, MemoryError):
        raise
    except CheckpointError as error:
        raise type(error)(f"cannot read {file.path}: {error}") from None
    except Exception as error:  # A pickle that is cut short raises nearly anything.
        raise DamageError(
            f"cannot read {file.path}: it is damaged, cut short, or not from torch.save "
            f"({type(error).__name__}: {str(error)[:200]})"
        ) from None


def _storage(
    layout: _Layout,
    storages: Storages,
    storage_class: Any,
    key: Any,
    device: str,
    count: int,
    view: Any = None,
) -> Tensor:
    """Return a storage as a flat tensor. All but two arguments are the pickle's reference to it."""
    offset, size, crc = layout.range_of_storage(key)
    dtype = _dtype_of(storage_class)
    if size != count * dtype.itemsize or view is not None:
        raise CheckpointError(f"its storage {key} does not have the size that it claims")
    return storages.add(layout.file, offset, size, crc, device).view(dtype)


def _dtype_of(storage_class: Any) -> torch.dtype:
    name = storage_class.name.removeprefix("torch.").removeprefix("cuda.").removesuffix("Storage")
    if name not in _DTYPES:
        raise CheckpointError(f"{storage_class.name} is not supported")
    return _DTYPES[name]


# Since torch 1.6


def _describe(pickle: bytes) -> Any:
    return Describer(io.BytesIO(pickle)).load()


_describe_chunk = lru_cache(64)(_describe)  # All chunks of one shape have the same pickle.


def _read_zip(
    section: Section, storages: Storages, describe: Callable[[bytes], Any] = _describe
) -> _Layout:
    with zipfile.ZipFile(section) as archive:
        _require_torch_archive(archive.namelist())
        if any(record.compress_type for record in archive.infolist()):
            unpacked = _unpack(archive, storages.scratch(section.file.path))
            return _read_zip(Section(unpacked, 0, size_of(unpacked)), storages, describe)
        records = _records_by_name(archive)
    if "constants.pkl" in records:
        raise OtherFormatError(
            "it is a TorchScript archive. Save torch.jit.load(path).state_dict() instead."
        )
    if "byteorder" in records and _read_record(section, records, "byteorder") != b"little":
        raise CheckpointError("it was written on a big-endian machine")
    description = describe(_read_record(section, records, "data.pkl"))
    return _Layout(
        description, section.file, lambda key: _range_of(section, records[f"data/{key}"])
    )


def _require_torch_archive(names: list[str]) -> None:
    """Say what a sound zip archive is, unless torch.save wrote it."""
    last_parts = [name.rpartition("/")[2] for name in names]
    if "data.pkl" in last_parts:
        return
    if names and all(name.endswith(".npy") for name in names):
        raise OtherFormatError(
            "it is NumPy's .npz archive, not a checkpoint. Read it with numpy.load."
        )
    held = (
        "an mmweights checkpoint" if MANIFEST in last_parts else join_first_few(names) or "nothing"
    )
    raise OtherFormatError(
        f"it is a zip archive that holds {held}. Unzip it, and pass the path of what comes out."
    )


def _unpack(archive: zipfile.ZipFile, scratch: DataFile) -> DataFile:
    """Write an archive again with no compression, so that its values can be mapped."""
    with stream_of(scratch, "wb") as stream, zipfile.ZipFile(stream, "w") as copy:
        for name in archive.namelist():
            with archive.open(name) as source, copy.open(name, "w", force_zip64=True) as target:
                shutil.copyfileobj(source, target)
    return scratch


def _records_by_name(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Return an archive's records, by their names within the folder that has the pickle."""
    pickles = [name for name in archive.namelist() if name.rpartition("/")[2] == "data.pkl"]
    folder = min(pickles, key=len).removesuffix("data.pkl")
    return {record.filename.removeprefix(folder): record for record in archive.infolist()}


def _range_of(section: Section, record: zipfile.ZipInfo) -> _Range:
    """Return where a record's data is. Only the record's own header tells how it was padded."""
    section.seek(record.header_offset)
    name_length, padding_length = _RECORD_HEADER.unpack(section.read(_RECORD_HEADER.size))
    start = record.header_offset + _RECORD_HEADER.size + name_length + padding_length
    if start + record.file_size > section.size:
        raise DamageError("it is cut short")
    return _Range(section.offset + start, record.file_size, record.CRC)


def _read_record(section: Section, records: dict[str, zipfile.ZipInfo], name: str) -> bytes:
    """Return a record's data. ZipFile.read would refuse a file whose CRCs torch has left at 0."""
    offset, size, crc = _range_of(section, records[name])
    data = bytearray(size)
    fs.read(section.file.fd, memoryview(data), offset)
    if crc and crc != zlib.crc32(data):
        raise DamageError(f"it is damaged: wrong checksum in {name}")
    return bytes(data)


# Before torch 1.6


def _read_legacy(file: DataFile) -> _Layout:
    """Read five pickles, and work out where the storages are that follow them."""
    with stream_of(file) as stream:
        if Describer(stream).load() != _LEGACY_MAGIC:
            raise CheckpointError("it is a pickle, but not from torch.save")
        _protocol_version = Describer(stream).load()
        system = Describer(stream).load()
        if not system["little_endian"]:
            raise CheckpointError("it was written on a big-endian machine")
        describer = Describer(stream)
        description = describer.load()
        keys_in_order = Describer(stream).load()
        end = stream.tell()
    ranges = {}
    for key in keys_in_order:
        storage_class, _key, _device, count, *_ = describer.storages[key].args
        offset = end + _LEGACY_LENGTH_BYTES
        size = count * _dtype_of(storage_class).itemsize
        ranges[key] = _Range(offset, size, crc=0)
        end = offset + size
    if end > size_of(file):
        raise DamageError("it is cut short")
    return _Layout(description, file, ranges.__getitem__)
