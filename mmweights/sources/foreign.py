"""Read a file in another format: as a checkpoint for a load, or as decoded contents."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from mmweights.errors import CheckpointError, join_first_few, warn
from mmweights.group import ALONE, Group
from mmweights.run import Run
from mmweights.run.choosing import require_shared
from mmweights.run.opened import Opened, open_and_check
from mmweights.sources import as_checkpoint, detect, keys, model_folder, readers
from mmweights.sources.storages import Storages, require_intact
from mmweights.state.decode import Decoded
from mmweights.state.live import Live
from mmweights.store import fs
from mmweights.store.reader import Reader

T = TypeVar("T")


@dataclass(frozen=True)
class ForeignFile:
    """A file in another format, which opens as a `Run` does."""

    path: Path
    io: str
    live: Live | None  # Helps to tell what is what in somebody's dict.

    def open(
        self,
        step: int | str | None,
        check: Callable[[Reader], T],
        group: Group = ALONE,
        takes_nan: bool = False,
    ) -> Opened[T]:
        """Open the file and have the caller check it. Naming a file is enough to read its NaN."""
        return open_and_check(self.path, partial(self._open_reader, step), check, group)

    def _open_reader(self, step: int | str | None) -> Reader:
        with ExitStack() as unless_returned:
            storages = unless_returned.enter_context(closing(Storages(self.io)))
            as_read = readers.read(self.path, storages)
            contents = self._split(as_read) if as_read.is_tree else as_read
            if step not in (None, contents.step):
                raise CheckpointError(f"{self.path} is one checkpoint, and has no step {step!r}")
            reader = as_checkpoint.reader_of(self.path, contents, storages)
            _warn_of_placeholders(self.path, as_read)
            unless_returned.pop_all()
        return reader

    def _split(self, contents: Decoded) -> Decoded:
        """Find the model in a tree. With no live objects, one that shows none stays a tree."""
        try:
            return keys.split(contents.tree, live=self.live)
        except CheckpointError as error:
            if self.live:
                raise CheckpointError(f"{self.path}: {error}") from None
            return contents


def file_or_run(
    run: Run, live: Live | None = None, group: Group = ALONE, takes_folders: bool = True
) -> Run | ForeignFile:
    """Return the file in another format that a run's path stands for, or else the run.

    Unless it `takes_folders`, a directory is a run even if it looks like a model's folder.
    """
    path = run.path
    if not isinstance(path, Path):
        return run

    def look() -> Path | None:
        if not takes_folders and fs.is_directory(path):
            return None
        return detect.find(path)

    def compare_ranks(files: list[Path | None]) -> list[Path | None]:
        require_shared(path, [file is not None for file in files])
        return files

    file = group.reduce_scatter("look for another format", look, compare_ranks)
    return ForeignFile(file, run.io, live) if file else run


def read(
    path: Path, *, verify: bool = True, mapped: bool = True, with_config: bool = False
) -> Decoded:
    """Return a file's contents, with tensors that are mapped or have memory of their own.

    `with_config` also reads the config of the model's folder that the file is in, if it is in one.
    """
    with closing(Storages(mapped=mapped)) as storages:
        contents = readers.read(path, storages)
        if verify:
            require_intact(storages.ranges())
    _warn_of_placeholders(path, contents)
    pretrained = model_folder.config_beside(path) if with_config else None
    return replace(contents, pretrained=pretrained, converted=True)


def _warn_of_placeholders(path: Path, contents: Decoded) -> None:
    if names := dict.fromkeys(contents.placeholders):
        warn(
            f"{path} holds what cannot be rebuilt without running it, and placeholders stand for "
            f"these: {join_first_few(names)}. To have a class that you trust rebuilt, pass it to "
            "torch.serialization.add_safe_globals."
        )
