"""Read a file in another format: as a checkpoint for a load, or as decoded contents."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from mmweights.errors import CheckpointError, join_first_few, warn
from mmweights.group import ALONE, Group
from mmweights.run import Run
from mmweights.run.choosing import require_shared
from mmweights.run.opened import Opened, open_and_check
from mmweights.sources import as_checkpoint, chunks, dcp_tree, detect, keys, readers, selection
from mmweights.sources.gaps import Gaps
from mmweights.sources.storages import Storages, require_intact
from mmweights.state.decode import Decoded
from mmweights.state.live import Live
from mmweights.store.reader import Reader

T = TypeVar("T")


@dataclass(frozen=True)
class ForeignFile:
    """A file or a folder in another format, which opens as a `Run` does."""

    path: Path
    io: str
    live: Live | None  # Helps to tell what is what in somebody's dict.
    weights_only: bool
    key: str | None  # Where in it the weights are, if the caller has said.
    is_step_of_run: bool  # Then the caller's step has done its work, by choosing the folder.

    def open(
        self,
        step: int | str | None,
        check: Callable[[Reader], T],
        group: Group = ALONE,
        takes_nan: bool = False,
    ) -> Opened[T]:
        """Open the file and have the caller check it. Naming a file is enough to read its NaN."""
        gaps = Gaps()

        def check_and_explain(reader: Reader) -> T:
            try:
                return check(reader)
            except CheckpointError as error:
                error.args += tuple(gaps.missing)
                raise

        open_reader = partial(self._open_reader, None if self.is_step_of_run else step, gaps)
        opened = open_and_check(self.path, open_reader, check_and_explain, group)
        with ExitStack() as unless_returned:
            unless_returned.enter_context(opened.reader)
            for message in gaps.warnings:
                warn(message)
            unless_returned.pop_all()
        return opened

    def _open_reader(self, step: int | str | None, gaps: Gaps) -> Reader:
        with ExitStack() as unless_returned:
            storages = unless_returned.enter_context(closing(Storages(self.io)))
            as_read = readers.read(self.path, storages, self.weights_only)
            contents = self._find_the_model(as_read)
            if step not in (None, contents.step):
                raise CheckpointError(f"{self.path} is one checkpoint, and has no step {step!r}")
            if self.live and contents.folder:
                gaps.find(self.path, contents, self.live)
            if self.live and contents.folder and as_read.is_tree:
                contents = dcp_tree.shaped_like_live(contents, self.live)
            reader = as_checkpoint.reader_of(self.path, contents, storages)
            _warn_of_placeholders(self.path, as_read)
            unless_returned.pop_all()
        return reader

    def _find_the_model(self, contents: Decoded) -> Decoded:
        """Split up a tree. If nothing is asked of one that shows no model, it stays a tree."""
        model_keys = [self.key] if self.key else []
        try:
            if contents.is_tree:
                return keys.split_contents(contents, model_keys, live=self.live)
            return selection.select(contents, model_keys, [])
        except CheckpointError as error:
            if self.live or self.key:
                raise CheckpointError(f"{self.path}: {error}") from None
            return contents


def file_or_run(
    run: Run,
    step: int | str | None,
    live: Live | None = None,
    group: Group = ALONE,
    takes_folders: bool = True,
    weights_only: bool = False,
    key: str | None = None,
) -> Run | ForeignFile:
    """Return what a run's path stands for in another format, as `detect.find` does, or the run."""
    path = run.path
    if not isinstance(path, Path):
        return run

    def compare_ranks(files: list[Path | None]) -> list[Path | None]:
        require_shared(path, [file is not None for file in files])
        return files

    look = partial(detect.find, run, step, takes_folders, resumes=bool(live and live.optimizers))
    found = group.reduce_scatter("look for another format", look, compare_ranks)
    if not found:
        return run
    return ForeignFile(
        found, run.io, live, weights_only and not key, key, detect.is_step_of(found, path)
    )


@contextmanager
def reading(
    path: Path, *, verify: bool = True, mapped: bool = True
) -> Iterator[tuple[Decoded, Storages]]:
    """Yield the contents at a path, with tensors that are mapped or have memory of their own.

    A tensor that was saved in chunks is a stand-in. `chunks.py` reads its values within the block.
    """
    with closing(Storages(mapped=mapped)) as storages:
        contents = readers.read(path, storages)
        if verify:
            require_intact(storages.ranges())
        _warn_of_placeholders(path, contents)
        yield replace(contents, converted=True), storages


def read(path: Path, verify: bool) -> Decoded:
    """Return the contents at a path, with tensors that have memory of their own."""
    with reading(path, verify=verify, mapped=False) as (contents, storages):
        return chunks.join_in_memory(contents, storages, verify)


def _warn_of_placeholders(path: Path, contents: Decoded) -> None:
    if names := dict.fromkeys(contents.placeholders):
        warn(
            f"{path} holds what cannot be rebuilt without running it, and placeholders stand for "
            f"these: {join_first_few(names)}. To have a class that you trust rebuilt, pass it to "
            "torch.serialization.add_safe_globals."
        )
