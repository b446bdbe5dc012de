"""The open files of a source in another format, and where in them each tensor's memory lies."""

import os
import tempfile
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from mmweights.errors import DamageError
from mmweights.format.records import WINDOW, pieces
from mmweights.store import fs, memory, windows
from mmweights.store.url import Location
from mmweights.store.windows import DataFile


class Stored(NamedTuple):
    file: DataFile
    offset: int
    size: int
    crc: int  # A zip file's CRC-32, or 0 if there is none.
    device: str  # As torch.save notes it, such as "cuda:1".


class Storages(ExitStack):
    """Hands out ranges of files as tensors: mapped, which reads nothing yet, or else `owned`."""

    def __init__(self, io: str = "auto", owned: bool = False) -> None:
        super().__init__()
        self._io, self._owned = io, owned
        self._mappings: dict[DataFile, memoryview | None] = {}
        self.by_address: dict[int, Stored] = {}
        self.placeholders: dict[str, None] = {}  # The names of what could not be rebuilt.
        self._handed_out: list[Tensor] = []  # So that no address is used twice.
        self.callback(self.release)

    def release(self) -> None:
        """Let each mapping go with the last tensor on it."""
        self._mappings, self._handed_out = {}, []

    def open(self, path: Path) -> DataFile:
        self.callback(fs.close, fd := fs.open_file(path))
        return DataFile(path, fd, self._io == "mmap" or (self._io == "auto" and fs.is_local(fd)))

    def scratch(self, path: Location) -> DataFile:
        """A file with no name, for bytes that `path` does not hold as they are in memory."""
        fd = self.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
        return DataFile(path, fd, self._io != "plain")

    @staticmethod
    def stream(file: DataFile, mode: str = "rb") -> BinaryIO:
        os.lseek(file.fd, 0, os.SEEK_SET)
        return open(file.fd, mode, closefd=False)  # type: ignore[return-value]

    @staticmethod
    def size(file: DataFile) -> int:
        return os.fstat(file.fd).st_size

    def add(
        self, file: DataFile, offset: int, size: int, crc: int = 0, device: str = "cpu"
    ) -> Tensor:
        if not size:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        if not 0 <= offset <= offset + size <= self.size(file):
            raise DamageError(f"{file.path} is cut short")
        if file not in self._mappings:
            mapping = None if self._owned else memory.map_private(file.fd, 0, self.size(file))
            self._mappings[file] = mapping.bytes() if mapping else None
        if data := self._mappings[file]:
            raw = torch.frombuffer(data[offset : offset + size], dtype=torch.uint8)
        else:
            raw = torch.empty(size, dtype=torch.uint8, device="cpu")
            fs.read(file.fd, raw.numpy().data, offset)
        self.by_address[raw.data_ptr()] = Stored(file, offset, size, crc, device)
        self._handed_out.append(raw)
        return raw


def damaged(ranges: Iterable[Stored]) -> list[Stored]:
    found = []

    def check(stored: Stored) -> None:
        crc, buffer = 0, memoryview(bytearray(min(stored.size, WINDOW // 4)))
        for start, stop in pieces(stored.offset, stored.size, WINDOW // 4):
            crc = zlib.crc32(buffer[: fs.read(stored.file.fd, buffer[: stop - start], start)], crc)
        if crc != stored.crc:
            found.append(stored)

    jobs = sorted((stored for stored in ranges if stored.crc), key=lambda stored: -stored.size)
    windows.in_parallel(check, jobs, windows.threads_for(sum(s.size for s in jobs), len(jobs)))
    return found
