"""The open files of a source in another format, and where in them each tensor's memory lies."""

import io
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from mmweights.errors import DamageError
from mmweights.format.records import WINDOW, Shape, pieces
from mmweights.store import fs, memory, windows
from mmweights.store.url import Location
from mmweights.store.windows import DataFile

try:  # Several times as fast. The standard library's takes a third of a resume.
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

_CRC_BUFFER_BYTES = WINDOW // 8


class Stored(NamedTuple):
    """The range of a file that holds one storage, which is the memory of one or more tensors."""

    file: DataFile
    offset: int
    size: int
    crc: int  # A zip file's CRC-32, or 0 if there is none.
    device: str  # As torch.save notes it, such as "cuda:1".


class Place(NamedTuple):
    """Where a tensor's elements are."""

    stored: Stored
    skip: int  # The bytes of the storage before the first.
    strides: Shape


class Chunk(NamedTuple):
    """A box of a tensor that was saved in several."""

    start: Shape
    shape: Shape
    listed_as: Stored  # Its range in a manifest. Its elements may lie further on.
    find: Callable[[], Place]  # This reads from its file, so it is called only when needed.


class Storages:
    """Hands out ranges of files as tensors, and remembers where each came from.

    They are `mapped`, which reads nothing yet, or else read into memory of their own. Closing
    closes the files. The tensors stay valid.
    """

    def __init__(self, io: str = "auto", mapped: bool = True) -> None:
        self._io = io
        self._mapped = mapped
        self._open_files = ExitStack()
        self._scratch_fds: set[int] = set()
        self._mappings: dict[DataFile, memoryview | None] = {}
        self._by_address: dict[int, Stored] = {}
        self._chunks: dict[int, list[Chunk]] = {}  # By the address of their tensor's stand-in.
        self._handed_out: list[Tensor] = []  # Kept alive, so that no address is used twice.

    def close(self) -> None:
        self.release()
        self._open_files.close()

    def release(self) -> None:
        """Let each mapping go with the last tensor on it. After this, `find` cannot be trusted."""
        self._mappings = {}
        self._handed_out = []

    def open(self, path: Path) -> DataFile:
        """Open a file for reading, until `close`."""
        fd = fs.open_file(path)
        self._open_files.callback(fs.close, fd)
        is_mapped = self._io == "mmap" or (self._io == "auto" and fs.is_local(fd))
        return DataFile(path, fd, is_mapped)

    def scratch(self, path: Location, directory: Path | None = None) -> DataFile:
        """Return a file with no name, for bytes that `path` does not hold as they are in memory."""
        file = self._open_files.enter_context(tempfile.TemporaryFile(dir=directory))  # noqa: SIM115
        self._scratch_fds.add(file.fileno())
        return DataFile(path, file.fileno(), self._io != "plain")

    def is_scratch(self, file: DataFile) -> bool:
        return file.fd in self._scratch_fds

    def add(
        self, file: DataFile, offset: int, size: int, crc: int = 0, device: str = "cpu"
    ) -> Tensor:
        """Return a range of a file as a vector of bytes."""
        if not size:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        if not 0 <= offset <= offset + size <= size_of(file):
            raise DamageError(f"{file.path} is cut short")
        if mapping := self._mapping_of(file):
            data = torch.frombuffer(mapping[offset : offset + size], dtype=torch.uint8)
        else:
            data = torch.empty(size, dtype=torch.uint8, device="cpu")
            fs.read(file.fd, data.numpy().data, offset)
        self._by_address[data.data_ptr()] = Stored(file, offset, size, crc, device)
        self._handed_out.append(data)
        return data

    def add_chunked(self, shape: Shape, dtype: torch.dtype, chunks: list[Chunk]) -> Tensor:
        """Return a stand-in for a tensor in chunks. It has no values: `chunks.py` reads those."""
        stand_in = torch.empty((), dtype=dtype, device="cpu").expand(shape)
        self._chunks[stand_in.data_ptr()] = chunks
        self._handed_out.append(stand_in)
        return stand_in

    def chunks_of(self, value: Any) -> list[Chunk] | None:
        """Return the chunks that a value stands in for, if it does."""
        is_dense = type(value) is Tensor and value.layout is torch.strided
        return self._chunks.get(value.data_ptr()) if is_dense and self._chunks else None

    @property
    def has_chunks(self) -> bool:
        return bool(self._chunks)

    def _mapping_of(self, file: DataFile) -> memoryview | None:
        """Return a whole file's copy-on-write mapping, unless it is not to be or cannot be."""
        if file not in self._mappings:
            mapping = memory.map_private(file.fd, 0, size_of(file)) if self._mapped else None
            self._mappings[file] = mapping.bytes() if mapping else None
        return self._mappings[file]

    def find(self, tensor: Tensor) -> Stored | None:
        """Return the range that a tensor is a view of, or None if it has been computed."""
        return self._by_address.get(tensor.untyped_storage().data_ptr())

    def ranges(self) -> list[Stored]:
        """Return all the ranges that have been handed out."""
        return list(self._by_address.values())


def size_of(file: DataFile) -> int:
    return os.fstat(file.fd).st_size


def stream_of(file: DataFile, mode: str = "rb") -> BinaryIO:
    """Return a Python file at the start of an open file. Closing it leaves that open."""
    os.lseek(file.fd, 0, os.SEEK_SET)
    return open(file.fd, mode, closefd=False)  # type: ignore[return-value]


class Section(io.RawIOBase):
    """A range of an open file, as a Python file of its own."""

    def __init__(self, file: DataFile, offset: int, size: int) -> None:
        self.file = file
        self.offset = offset
        self.size = size
        self._position = 0

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        position += (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("a position before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(self.size - self._position, 0)]
        count = fs.read(self.file.fd, wanted, self.offset + self._position)
        self._position += count
        return count


def find_damaged(ranges: Iterable[Stored]) -> list[Stored]:
    """Return the ranges that have a CRC-32 and do not match it."""
    damaged = []

    def check(stored: Stored) -> None:
        if _crc_of(stored) != stored.crc:
            damaged.append(stored)

    jobs = [stored for stored in ranges if stored.crc]
    jobs.sort(key=lambda stored: -stored.size)  # So that the threads finish together.
    threads = windows.threads_for(sum(stored.size for stored in jobs), len(jobs))
    windows.in_parallel(check, jobs, threads)
    return damaged


def require_intact(ranges: Iterable[Stored]) -> None:
    """Raise DamageError if any of some ranges does not match its CRC-32."""
    if damaged := find_damaged(ranges):
        raise DamageError(f"{damaged[0].file.path} is damaged: a tensor has the wrong checksum")


def _crc_of(stored: Stored) -> int:
    buffer = memoryview(bytearray(min(stored.size, _CRC_BUFFER_BYTES)))
    crc = 0
    for start, stop in pieces(stored.offset, stored.size, _CRC_BUFFER_BYTES):
        count = fs.read(stored.file.fd, buffer[: stop - start], start)
        crc = crc32(buffer[:count], crc)
    return crc
