"""The plugin that saves, loads and removes a Trainer's checkpoints."""

import errno
import inspect
import os
import tempfile
from pathlib import Path
from typing import Any, TypeVar, cast
from weakref import WeakSet

import torch
from lightning.pytorch.plugins.io import CheckpointIO

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.errors import CheckpointError
from mmweights.export.torch_file import as_tree
from mmweights.format import containers
from mmweights.format.lightning import VERSION_KEY, role_of
from mmweights.format.records import MANIFEST
from mmweights.lightning import hyperparameters, start
from mmweights.run import Run
from mmweights.saving import save_tree
from mmweights.sources import native
from mmweights.state import schedulers
from mmweights.tensors.writer import Timing, WriteOptions

T = TypeVar("T")
_STATES = {"lr_schedulers", "callbacks"}
_plugins: WeakSet[CheckpointIO] = WeakSet()


class FlatCheckpointIO(CheckpointIO):
    """Makes each of a Trainer's checkpoints a directory of raw tensors, with no pickle.

    It still reads the files that Lightning wrote before, so a run can move over at any point.
    With `blocking=False`, a save returns once the bytes are copied.
    """

    def __init__(self, *, blocking: bool = True) -> None:
        super().__init__()
        self._timing = (
            Timing.BLOCKING if arguments.flag(blocking, "blocking") else Timing.BACKGROUND
        )
        self._folders: set[Path] = set()  # Paths and not runs, as a plugin must be picklable.
        _plugins.add(self)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: StrPath, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("FlatCheckpointIO takes no storage_options")
        # A link is replaced, not followed: that of save_last="link" leads to one of the top k.
        target = arguments.to_path(path).absolute()
        tree = hyperparameters.for_saving(checkpoint)
        tree = tree | {key: _without_schedule_functions(tree[key]) for key in tree.keys() & _STATES}
        start.check_the_calling_trainer()
        Run(target.parent).join_checkpoint(target.name)
        earlier_failures = [
            (folder, folder.failures.for_a_save()) for folder in self._busy_folders()
        ]
        self._folders.add(target.parent)
        options = WriteOptions(timing=self._timing)
        save_tree(tree, target, options, replaces_file=True, role_of=role_of)
        for folder, errors in earlier_failures:
            folder.failures.report_first_of(errors)

    def load_checkpoint(
        self, path: StrPath, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Return a checkpoint. Its tensors are on the CPU, in memory that optimizers may keep."""
        if map_location is not None and str(map_location) != "cpu":
            raise TypeError(f"FlatCheckpointIO loads to the CPU; found {map_location=}")
        source = arguments.to_path(path)
        Run(source).wait_before_reading()
        if not source.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(source))
        if _is_lightnings_own_file(source):
            tree = torch.load(source, map_location="cpu", weights_only=weights_only is not False)
            return cast(dict[str, Any], tree)
        contents = native.read(Run(source), None, mapped=False).contents
        # One that has a step may be what `mmweights convert` made of a file of Lightning's.
        if not contents.is_tree and VERSION_KEY not in contents.extra:
            raise CheckpointError(
                f"{source} was written by save_flat, not by a Trainer; read it with load_flat"
            )
        return cast(dict[str, Any], as_tree(contents))

    def remove_checkpoint(self, path: StrPath) -> None:
        """Remove a checkpoint all at once. What a link points to stays, as do others' files."""
        target = arguments.to_path(path).absolute()
        # Its successor may be in another folder, as a filename with a slash in it gives each one.
        folders = self._busy_folders()
        saves = [job for folder in folders for job in folder.running_jobs()]
        Run(target.parent).join_checkpoint(target.name)
        for folder in folders:
            folder.failures.report_oldest()
        self._folders.add(target.parent)
        Run(target.parent).remove(target.name, saves)

    def teardown(self) -> None:
        for folder in self._busy_folders():
            folder.wait()

    def _busy_folders(self) -> list[Run]:
        """Return the folders that have work in flight or a failure, and forget the others."""
        runs = [Run(folder) for folder in self._folders]
        busy = [run for run in runs if run.running_jobs() or run.failures.unreported()]
        self._folders = {run.directory for run in busy}
        return busy


def callbacks() -> list[start.StartCheck]:
    """Return the callback that checks a new Trainer, if there is a plugin that it may have."""
    return [start.StartCheck(FlatCheckpointIO)] if _plugins else []


def load_from_checkpoint(cls: type[T], path: StrPath, **options: Any) -> T:
    """Do as cls.load_from_checkpoint(path, **options), which cannot open a directory."""
    source = arguments.to_path(path)
    load = cast(Any, cls).load_from_checkpoint
    if _is_lightnings_own_file(source):
        return cast(T, load(source, **options))
    tree = hyperparameters.for_loading(FlatCheckpointIO().load_checkpoint(source), cls, options)
    with tempfile.TemporaryFile() as file:  # Lightning takes nothing but a pickle.
        torch.save(tree, file)
        del tree
        file.seek(0)
        # It holds only what has just been built from a checkpoint with no pickle in it.
        return cast(T, load(file, **options | {"weights_only": False}))


def _is_lightnings_own_file(path: Path) -> bool:
    return path.is_file() and path.name != MANIFEST


def _without_schedule_functions(value: Any, depth: int = 3) -> Any:
    """Leave the functions out of each scheduler's state. On a load, a scheduler keeps its own."""
    if schedulers.is_schedule(value):
        return {key: item for key, item in value.items() if not inspect.isroutine(item)}
    if depth == 0 or type(value) not in (dict, list):
        return value
    return containers.map_children(value, lambda item: _without_schedule_functions(item, depth - 1))
