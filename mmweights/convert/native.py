"""Read and write mmweights checkpoints, with no live model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmweights.convert.training import Training
from mmweights.errors import CheckpointError
from mmweights.format.records import Node
from mmweights.state import export, optimizers
from mmweights.state.capture import Snapshot, optimizer_label
from mmweights.state.write import Options, write
from mmweights.store import run
from mmweights.store.reader import Reader
from mmweights.store.slot import Request, RunSlot
from mmweights.store.windows import Progress
from mmweights.tensors import codec
from mmweights.tensors.loader import Loader
from mmweights.tensors.table import Table

_LABELS = "safetensors_metadata"
# No user gives a submodule these names, unlike DDP's "module", which is left for load_flat.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def read(
    path: Path, step: int | str | None, with_optimizer: bool, progress: Progress | None
) -> tuple[Path, Any]:
    """The checkpoint chosen, and mapped from it, a run's Training or the tree of `save`."""

    def attempt(reader: Reader) -> Any:
        loader = Loader(reader, True, progress)
        storages: dict[tuple[int, int], torch.UntypedStorage] = {}

        def mapped(index: int) -> Tensor:
            # torch.save sees that tensors overlap only if they have the same storage object.
            tensor: Any = loader.mapped(index)
            if tensor.numel():
                own = tensor.untyped_storage()
                storage = storages.setdefault((own.data_ptr(), own.nbytes()), own)
                tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            return tensor  # type: ignore[no-any-return]

        manifest = reader.manifest
        tree = export.tree(
            manifest, lambda n: codec.decode(n, mapped, loader.check), with_optimizer
        )
        loader.check()
        if "tree" in manifest.state:
            return tree
        return replace(training_of(tree), parts=manifest.state["parts"])

    found = run.locate(path)
    is_tree = bool(found and found[0].header and found[0].header.step is None)
    reader, contents = run.open_first(path, None if is_tree else step, attempt)
    reader.close()
    return reader.path, contents


def training_of(exported: dict[str, Any]) -> Training:
    """From what `load` returns for a checkpoint of a run."""
    model, extra = exported["model"], dict(exported["extra"])
    found = exported.get("optimizer", {})
    labels = extra.get(_LABELS)
    plain = isinstance(labels, dict) and all(type(s) is str for s in (*labels, *labels.values()))
    return Training(
        weights=dict(model),
        versions=getattr(model, "_metadata", {}),
        optimizers={"": found} if isinstance(found.get("param_groups"), list) else found,
        step=exported["step"],
        labels=extra.pop(_LABELS) if plain else {},
        extra=extra,
    )


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _snapshot(training: Training) -> Snapshot:
    table = Table()

    def weight(name: str, value: Any) -> Node:
        value = value.detach() if type(value) is torch.nn.Parameter else value
        return codec.encode(value, name, table, "model")

    def optimizer(name: str, whole: dict[str, Any]) -> Node:
        def encode(value: Any, path: str) -> Node:
            return codec.encode(value, f"{optimizer_label(name)}.{path}", table, "optimizer")

        rest = {key: value for key, value in whole.items() if key not in ("state", "param_groups")}
        groups, state = whole["param_groups"], whole["state"]
        return optimizers.describe("", None, [], groups, state, rest, encode, {})

    weights = {_bare(n): weight(_bare(n), value) for n, value in training.weights.items()}
    if len(weights) < len(training.weights):
        raise CheckpointError("some weights have the same name but for torch.compile's prefix")
    # Every version is kept, even 1: in a converted checkpoint, none at all means unknown.
    versions = {f"{_bare(name)}.".lstrip("."): v for name, v in training.versions.items()}
    extra = {**training.extra, **({_LABELS: training.labels} if training.labels else {})}
    state = {
        "converted": True,
        "parts": training.parts,
        "weights": weights,
        "metadata": {name: weight(f"{name}_metadata", v) for name, v in versions.items()},
        "optimizers": {n: optimizer(n, whole) for n, whole in training.optimizers.items()},
        "objects": {},
        "extra": {k: codec.encode(v, f"extra.{k}", table, "extra") for k, v in extra.items()},
        "rng": {},
    }
    return Snapshot(state, table)


def add(training: Training, directory: Path, force: bool, progress: Progress | None) -> Path:
    """Add a checkpoint to a run, and return its directory."""
    request, where = Request(step=training.step or 0, overwrite=force), directory.absolute()
    options = Options(progress=progress)
    name, *_ = write(where, lambda: _snapshot(training), lambda _: RunSlot(where, request), options)
    return directory / name
