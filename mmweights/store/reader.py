"""Open one checkpoint, and check its bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from mmweights.errors import DamageError, ManifestError, join_first_few
from mmweights.format.records import Manifest, Shard, TensorInfo
from mmweights.store import windows
from mmweights.store.files import Damage, DiskFiles, Elements, FileExtents, Files, damaged_tensors
from mmweights.store.manifests import read_manifest
from mmweights.store.windows import DataFile, Progress, Task


class Reader:
    """A checkpoint's manifest and its files, wherever those are. Closing it closes them."""

    def __init__(self, manifest: Manifest, files: Files) -> None:
        self.manifest = manifest
        self.path = files.path
        self.must_check = files.must_verify
        self._files = files
        self._before_close = ExitStack()

    @staticmethod
    def on_disk(manifest_path: Path, io: str = "auto") -> Reader:
        manifest = read_manifest(manifest_path)
        return Reader(manifest, DiskFiles(manifest, manifest_path.parent, io))

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def before_close(self, action: Callable[[], object]) -> None:
        """Have an action run just before the files are closed."""
        self._before_close.callback(action)

    def close(self) -> None:
        try:
            self._before_close.close()
        finally:
            self._files.close()

    def info(self, row: object) -> TensorInfo:
        """Return the tensor at a row, which may be any value that a manifest holds."""
        if type(row) is not int or not 0 <= row < len(self.manifest.tensors):
            raise ManifestError("the manifest refers to a tensor that it does not list")
        return self.manifest.tensors[row]

    def add_row(self, info: TensorInfo) -> int:
        """List another arrangement of the bytes that are there, and return its row."""
        self.manifest = replace(self.manifest, tensors=(*self.manifest.tensors, info))
        return len(self.manifest.tensors) - 1

    def file(self, index: int) -> DataFile:
        return self._files.open(index)

    def locate(self, shard: Shard) -> Elements:
        return self._files.locate(shard)

    def read_as_it_is(self, index: int) -> bytes | None:
        """Return all of a file with no check, or None if it is not there."""
        return self._files.read_as_it_is(self.manifest.files[index].stored)

    def files_without_checksums(self) -> list[str]:
        """Return the names of the files of which only the sizes can be checked."""
        return self._files.without_checksums()

    def checks(self, extents: FileExtents, damage: Damage) -> Iterator[Task]:
        """Yield tasks that add each extent with a wrong checksum to `damage`."""
        return self._files.verify(extents, damage)

    def fetch(
        self, tasks: Iterable[Task], progress: Progress | None, keep: bool = True
    ) -> list[Task]:
        """Run the tasks whose bytes have to be brought here first, and return the others."""
        return self._files.fetch(tasks, progress, keep)

    def names(self, damage: Damage) -> list[str]:
        """Return the names of the tensors that lie in damaged extents."""
        return damaged_tensors(self.manifest, damage)

    def damage(self, damage: Damage) -> DamageError:
        """Return the error that names the damaged files and tensors."""
        problems = []
        for index in sorted({index for index, _ in damage})[:8]:
            in_this_file = {(file, offset) for file, offset in damage if file == index}
            names = join_first_few(self.names(in_this_file)) or "its text"
            problems.append(f"{self.file(index).path} is damaged: wrong checksum in {names}")
        return DamageError("; ".join(problems))

    def find_damage(
        self, indexes: Iterable[int] | None = None, progress: Progress | None = None
    ) -> Damage:
        """Check every byte of some files, padding included. By default, all but the side files."""
        if indexes is None:
            indexes = [n for n, file in enumerate(self.manifest.files) if not file.is_side_file]
        damage: Damage = set()
        tasks: list[Task] = []
        for index in indexes:
            extents = self.manifest.files[index].extents
            tasks += self.checks(((index, extent) for extent in extents), damage)
            if self._files.has_zeros_between_extents:
                tasks += self._padding_checks(index, damage)
        local_tasks = self.fetch(tasks, progress, keep=False)
        windows.run(local_tasks, self.manifest.window, progress=progress)
        return damage

    def require_intact(self) -> None:
        """Check every byte, and raise DamageError if any is wrong."""
        if damage := self.find_damage():
            raise self.damage(damage)

    def _padding_checks(self, index: int, damage: Damage) -> Iterator[Task]:
        """Yield tasks that count an extent as damaged unless the gap after it holds zeros."""

        def check(data: memoryview, offset: int) -> None:
            if any(data):
                damage.add((index, offset))

        for extent, following in pairwise(self.manifest.files[index].extents):
            end = extent.offset + extent.size
            if following.offset != end:
                yield Task(self.file(index), end, following.offset, check, (extent.offset,))
