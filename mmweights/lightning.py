"""Lightning's checkpoints in mmweights' format: Trainer(plugins=FlatCheckpointIO())."""

import errno
import inspect
import os
import tempfile
import traceback
from collections.abc import Mapping, MutableSequence
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import utilities as logger_utilities
from lightning.pytorch.plugins.io import CheckpointIO

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.errors import CheckpointError, join_first_few, warn
from mmweights.export.torch_file import as_tree
from mmweights.format.lightning import CONFIGS_KEY, VERSION_KEY, role_of
from mmweights.format.records import MANIFEST
from mmweights.saving import save_tree
from mmweights.sources import native
from mmweights.store import commit
from mmweights.store.run import Job, Run, wait_for_saves
from mmweights.tensors import codec
from mmweights.tensors.table import Table
from mmweights.tensors.writer import Options

__all__ = ["FlatCheckpointIO", "load_from_checkpoint"]

T = TypeVar("T")
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_NOT_UPLOADED = (
    "A logger with log_model skips directories, so it uploads none of FlatCheckpointIO's "
    "checkpoints. Upload them yourself, or convert one: mmweights convert last.ckpt plain.ckpt"
)


class FlatCheckpointIO(CheckpointIO):
    """Makes each of a Trainer's checkpoints a directory of raw tensors, with no pickle.

    It still reads the files that Lightning wrote before, so a run can move over at any point.
    With `blocking=False`, a save returns once the bytes are copied.
    """

    _blocking = True  # For a subclass that calls no __init__.

    def __init__(self, *, blocking: bool = True) -> None:
        super().__init__()
        (self._blocking,) = arguments.flags(blocking=blocking)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: StrPath, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("FlatCheckpointIO takes no storage_options")
        # Saving through the link of save_last="link" would overwrite one of the top k.
        tree, target = _with_plain_hyperparameters(checkpoint), arguments.to_path(path).absolute()
        _warn_if_uploading()
        _wait(target)
        if job := save_tree(tree, target, Options(blocking=self._blocking), True, role_of):
            _jobs[target] = job

    def load_checkpoint(
        self, path: StrPath, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """The tensors are on the CPU and own their memory, as optimizers keep what they get."""
        if map_location is not None and str(map_location) != "cpu":
            raise TypeError(f"FlatCheckpointIO loads to the CPU; found {map_location=}")
        wait_for_saves(source := arguments.to_path(path))
        if not source.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(source))
        if source.is_file() and source.name != MANIFEST:
            tree = torch.load(source, map_location="cpu", weights_only=weights_only is not False)
        else:
            contents = native.read(source, None, mapped=False)[1]
            # One that has a step may be what `mmweights convert` made of a file of Lightning's.
            if not contents.is_tree and VERSION_KEY not in contents.extra:
                raise CheckpointError(
                    f"{source} was written by save_flat, not by a Trainer; read it with load_flat"
                )
            tree = as_tree(contents)
        return tree  # type: ignore[no-any-return]

    def remove_checkpoint(self, path: StrPath) -> None:
        """Remove a checkpoint all at once. What a link points to stays, as do others' files."""
        _wait(target := arguments.to_path(path).absolute())
        saves = list(_jobs.values())  # Also one that has failed just now.

        def remove() -> None:
            for job in saves:  # Not before its successor is durable.
                job.done.wait()
            if not any(job.has_failed for job in saves):
                commit.remove(target)

        if removal := Run.at(target.parent).do(remove, now=not saves):
            _jobs[target] = removal

    def teardown(self) -> None:
        for path in _jobs.copy():
            _wait(path)


_jobs: dict[Path, Job] = {}  # Not the plugin's own, which must be picklable.


def _wait(target: Path) -> None:
    """For the work on one checkpoint. Raise the failure of any other that has ended."""
    for path, job in _jobs.copy().items():
        if path == target or job.done.is_set():
            del _jobs[path]
            job.wait()


def load_from_checkpoint(cls: type[T], path: StrPath, **options: Any) -> T:
    """As cls.load_from_checkpoint(path, **options), which cannot open a directory."""
    source, load = arguments.to_path(path), cast(Any, cls).load_from_checkpoint
    if source.is_file() and source.name != MANIFEST:
        return cast(T, load(source, **options))
    tree = FlatCheckpointIO().load_checkpoint(source)
    for key in _HYPERPARAMETERS:
        if isinstance(given := tree.get(key), dict):
            tree[key] = {name: _by_attribute(value) for name, value in given.items()}
    with tempfile.TemporaryFile() as file:  # Lightning takes nothing but a pickle.
        torch.save(tree, file)
        del tree
        file.seek(0)
        # It holds only what has just been built from a checkpoint with no pickle in it.
        trusted = (
            {"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {}
        )
        return cast(T, load(file, **options | trusted))


def _by_attribute(value: Any) -> Any:
    """For the mappings whose types were not recorded."""
    if type(value) is dict and all(type(key) is str for key in value):
        return AttributeDict({key: _by_attribute(item) for key, item in value.items()})
    return list(map(_by_attribute, value)) if type(value) is list else value


def _warn_if_uploading() -> None:
    """A plugin is not told its Trainer, which is somewhere among its callers."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    loggers = next((caller.loggers for caller in callers if isinstance(caller, Trainer)), ())
    if any(
        getattr(own, "_log_model", None) or getattr(own, "_log_model_checkpoints", None)
        for own in loggers
    ):
        warn(_NOT_UPLOADED)


class _Scanned(type(Path())):  # type: ignore[misc]
    """Stands in where a logger looks for files to upload, whatever its settings are called."""

    def is_file(self) -> bool:
        if os.path.isfile(self / MANIFEST):
            warn(_NOT_UPLOADED)
        return os.path.isfile(self)


vars(logger_utilities)["Path"] = _Scanned


def _with_plain_hyperparameters(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Leave out the hyperparameters that need pickle: classes, functions, whole modules.

    The Trainer never reads them back, so a resume is exact without them. Anything else that
    cannot be stored is state, and is refused.
    """
    changed: dict[str, Any] = {}
    left_out = []
    configs: dict[str, list[Any] | None] = {}
    for key in _HYPERPARAMETERS:
        if isinstance(given := checkpoint.get(key), Mapping):
            changed[key] = kept = dict[Any, Any]()
            for name in given:
                try:
                    codec.encode(value := _plain(given[name]), str(name), Table(), "extra")
                    kept[name] = value
                except Exception:  # A config object raises its own errors for unset values.
                    left_out.append(str(name))
            names = [name for name in kept if _is_omegaconf(given[name])]
            if names or _is_omegaconf(given):
                configs[key] = None if _is_omegaconf(given) else names
    if left_out:
        warn(
            f"These hyperparameters cannot be stored without pickle, and were left out: "
            f"{join_first_few(left_out)}. Resuming does not need them; "
            "save_hyperparameters(ignore=[...]) silences this."
        )
    if not changed:
        return checkpoint
    classes = ("hparams_type", "datamodule_hparams_type")  # OmegaConf's, which are dicts now.
    whole = {
        key: changed.get(key, value) for key, value in checkpoint.items() if key not in classes
    }
    return whole | ({CONFIGS_KEY: configs} if configs else {})


def _is_omegaconf(value: Any) -> bool:
    return type(value).__module__.startswith("omegaconf.")


def _plain(value: Any) -> Any:
    """AttributeDict, and OmegaConf's containers, as dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _plain(value[key]) for key in value}
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        return [_plain(item) for item in value]
    return tuple(map(_plain, value)) if type(value) is tuple else value
