"""Lightning's checkpoints in mmweights' format: Trainer(plugins=FlatCheckpointIO())."""

import errno
import os
from collections.abc import Mapping, MutableSequence
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.errors import CheckpointError, some, warn
from mmweights.export.torch_file import as_tree
from mmweights.format.records import MANIFEST
from mmweights.saving import save_tree
from mmweights.sources import native
from mmweights.sources.keys import LIGHTNING
from mmweights.store import commit
from mmweights.tensors import codec
from mmweights.tensors.table import Table
from mmweights.tensors.writer import Options

__all__ = ["FlatCheckpointIO"]


class FlatCheckpointIO(CheckpointIO):
    """Makes each of a Trainer's checkpoints a directory of raw tensors, with no pickle.

    It still reads the files that Lightning wrote before, so a run can move over at any point.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: StrPath, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("FlatCheckpointIO takes no storage_options")
        # Saving through the link of save_last="link" would overwrite one of the top k.
        tree, target = _with_plain_hyperparameters(checkpoint), arguments.to_path(path).absolute()
        save_tree(tree, target, Options(), over_file=True)

    def load_checkpoint(
        self, path: StrPath, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """The tensors are on the CPU and own their memory, as optimizers keep what they get."""
        if map_location is not None and str(map_location) != "cpu":
            raise TypeError(f"FlatCheckpointIO loads to the CPU; found {map_location=}")
        source = arguments.to_path(path)
        if not source.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(source))
        if source.is_file() and source.name != MANIFEST:
            tree = torch.load(source, map_location="cpu", weights_only=weights_only is not False)
        else:
            contents = native.read(source, None, mapped=False)[1]
            # One that has a step may be what `mmweights convert` made of a file of Lightning's.
            if not contents.is_tree and LIGHTNING not in contents.extra:
                raise CheckpointError(
                    f"{source} was written by save_flat, not by a Trainer; read it with load_flat"
                )
            tree = as_tree(contents)
        return tree  # type: ignore[no-any-return]

    def remove_checkpoint(self, path: StrPath) -> None:
        """Remove a checkpoint all at once. What a link points to stays, as do others' files."""
        commit.remove(arguments.to_path(path))


def _with_plain_hyperparameters(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Leave out the hyperparameters that need pickle: classes, functions, whole modules.

    The Trainer never reads them back, so a resume is exact without them. Anything else that
    cannot be stored is state, and is refused.
    """
    changed: dict[str, Any] = {}
    left_out = []
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        if isinstance(given := checkpoint.get(key), Mapping):
            changed[key] = kept = dict[Any, Any]()
            for name in given:
                try:
                    codec.encode(value := _plain(given[name]), str(name), Table(), "extra")
                    kept[name] = value
                except Exception:  # A config object raises its own errors for unset values.
                    left_out.append(str(name))
    if left_out:
        warn(
            f"These hyperparameters cannot be stored without pickle, and were left out: "
            f"{some(left_out)}. Resuming does not need them; "
            "save_hyperparameters(ignore=[...]) silences this."
        )
    if not changed:
        return checkpoint
    classes = ("hparams_type", "datamodule_hparams_type")  # OmegaConf's, which are dicts now.
    return {key: changed.get(key, value) for key, value in checkpoint.items() if key not in classes}


def _plain(value: Any) -> Any:
    """AttributeDict, and OmegaConf's containers, as dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _plain(value[key]) for key in value}
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        return [_plain(item) for item in value]
    return tuple(map(_plain, value)) if type(value) is tuple else value
