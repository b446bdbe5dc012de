"""One conversion: check the destination, read, choose and cast, write, publish."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from mmweights.convert import index, native, pickles, safe, scratch, sources
from mmweights.convert.training import Training, join, split
from mmweights.errors import CheckpointError, some
from mmweights.format.records import MANIFEST
from mmweights.state.deferred import tensors_in
from mmweights.store import fs, run
from mmweights.store.reader import has_optimizer
from mmweights.store.windows import Progress
from mmweights.tensors import layout

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar")
_FOREIGN_SUFFIXES = (".json", ".onnx", ".gguf", ".h5", ".npy", ".npz", ".pkl", ".safetensor")
_SHARD_SIZE = 5 * 10**9


@dataclass(frozen=True)
class Job:
    source: Path
    target: Path
    model_keys: tuple[str, ...] = ()
    optimizer_keys: tuple[str, ...] = ()
    step: int | str | None = None
    weights_only: bool = False
    dtype: str | None = None
    shard_size: int | None = None
    force: bool = False


@dataclass(frozen=True)
class Report:
    source: str
    target: str
    format: str
    step: int | None
    weights: int | None  # None: a tree went across as it was, and was not looked into.
    optimizers: int | None
    files: list[str]
    bytes: int
    notes: list[str]


def convert(job: Job, progress: Progress | None = None) -> Report:
    job, kind = _destination(job)
    file, notes = sources.find(job.source), list[str]()
    _refuse_to_replace(job, kind)
    if file:
        source, found = file, sources.read(file, notes)
    else:
        wants_optimizer = not job.weights_only and kind != "safetensors"
        source, found = native.read(job.source, job.step, wants_optimizer, progress)
        if isinstance(found, Training):
            job = replace(job, step=None)  # It has done its work, by choosing the checkpoint.
            if not wants_optimizer and not job.weights_only and has_optimizer(source / MANIFEST):
                notes.append("Left out the optimizer, as safetensors holds only weights.")
            if kind == "mmweights" and not job.weights_only:
                raise CheckpointError(
                    f"{source} is an mmweights checkpoint already. Copy the directory, pass "
                    "--weights-only, or end DST in .safetensors or .pt."
                )
    as_it_is = job == Job(job.source, job.target, force=job.force) and kind == "torch"
    training = None if as_it_is and not isinstance(found, Training) else _choose(job, found, notes)
    if kind == "mmweights":
        assert training
        training = replace(training, step=training.step or 0)
        target = native.add(training, job.target, job.force, progress)
        files = sorted(target.iterdir())
    else:
        if training and kind == "safetensors":
            if left := [*["the optimizer"] * bool(training.optimizers), *training.extra]:
                notes.append(f"Left out, as safetensors holds only weights: {some(left)}.")
            training = replace(training, optimizers={})
        files = _write_files(job, kind, training or found, progress, notes)
        target = files[-1]
    return Report(
        source=str(source),
        target=str(target),
        format=kind,
        step=training.step if training else None,
        weights=len(training.weights) if training else None,
        optimizers=len(training.optimizers) if training else None,
        files=list(map(str, files)),
        bytes=sum(path.stat().st_size for path in files),
        notes=notes,
    )


def _destination(job: Job) -> tuple[Job, str]:
    """Tell the format from the name. For shards, the target is the name of the unsharded file."""
    name = job.target.name
    if name.endswith(".safetensors" + index.SUFFIX):
        file = job.target.with_name(name.removesuffix(index.SUFFIX))
        return replace(job, target=file, shard_size=job.shard_size or _SHARD_SIZE), "safetensors"
    if name.lower().endswith(".safetensors"):
        return job, "safetensors"
    if job.shard_size:
        raise CheckpointError(f"--shard-size needs a DST ending in .safetensors; found {name}")
    if name.lower().endswith(_FOREIGN_SUFFIXES):
        raise CheckpointError(
            f"cannot write {name}: DST is a run directory, or ends in .safetensors, "
            f"{some(_TORCH_SUFFIXES[:4])}"
        )
    return job, "torch" if name.lower().endswith(_TORCH_SUFFIXES) else "mmweights"


def _refuse_to_replace(job: Job, kind: str) -> list[Path]:
    """Return what is in the way, if the job may replace it."""
    if kind == "mmweights":
        found = [checkpoint.path for checkpoint in run.locate(job.target) if job.target.is_dir()]
    else:
        found = index.existing(job.target) if kind == "safetensors" else []
        found += [job.target] if os.path.lexists(job.target) and job.target not in found else []
        if folders := [str(path) for path in found if path.is_dir()]:
            raise CheckpointError(f"cannot write a file over the directory {some(folders)}")
    if found and not job.force:
        effect = "write this step and drop later ones" if kind == "mmweights" else "replace it"
        raise CheckpointError(f"{found[0]} exists; pass --force to {effect}")
    return found


def _choose(job: Job, found: Any, notes: list[str]) -> Training:
    if job.step == "best":
        raise CheckpointError(f"--step best needs a run, and {job.source} is not one")
    try:
        if not isinstance(found, Training):
            training = split(found, job.model_keys, job.optimizer_keys, notes)
        elif job.model_keys or job.optimizer_keys:
            training = _part_of(found, job, notes)
        else:
            training = found
    except CheckpointError as error:
        raise CheckpointError(f"{job.source}: {error}") from None
    if isinstance(job.step, int):
        training = replace(training, step=job.step)
    if job.weights_only:
        training = training.weights_only(training.is_lightning and job.target.suffix == ".ckpt")
    if job.dtype:
        dtype, beside = layout.dtype_of(job.dtype), _existing_parent(job.target)
        training = replace(training, weights=scratch.cast(training.weights, dtype, beside, notes))
    return training


def _part_of(found: Training, job: Job, notes: list[str]) -> Training:
    """Keys into a run or safetensors are prefixes of weights, or names in `extra` such as "ema"."""
    optimizers = found.optimizers
    if unknown := [key for key in job.optimizer_keys if key not in optimizers]:
        names = some(filter(None, optimizers)) or "none by name"
        raise CheckpointError(f"there is no optimizer {unknown[0]!r}; found {names}")
    if len(keys := job.optimizer_keys) == 1:
        optimizers = {"": optimizers[keys[0]]}
    elif keys or job.model_keys:
        # An optimizer that was not asked for counts the parameters of another model.
        optimizers = {key: optimizers[key] for key in keys}
    if not job.model_keys:
        return replace(found, optimizers=optimizers)
    if found.optimizers and not optimizers:
        notes.append("Left out the optimizer state; --optimizer-key keeps one by its name.")
    in_extra = all(key.partition(".")[0] in found.extra for key in job.model_keys)
    tree = found.extra if in_extra else join(Training(found.weights, found.versions))
    part = split(tree, job.model_keys, (), [])
    extra = part.extra if in_extra else found.extra
    return replace(part, optimizers=optimizers, step=found.step, extra=extra, labels=found.labels)


def _existing_parent(path: Path) -> Path:
    """Temporary data goes on the destination's disk: the system's own folder may be memory."""
    return next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())


def _write_files(
    job: Job, kind: str, contents: Any, progress: Progress | None, notes: list[str]
) -> list[Path]:
    """Write under a hidden name, and rename once everything is durable. An index comes last."""
    folder = job.target.parent
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".convert-", dir=folder) as hidden:
        draft = Path(hidden, job.target.name)
        if kind == "safetensors":
            drafts = _write_safetensors(contents, draft, job.shard_size, progress, notes)
        else:
            tree = join(contents) if isinstance(contents, Training) else contents
            pickles.write(tree, draft, _size(tree), progress, notes)
            drafts = [draft]
        for draft in drafts:
            with open(draft, "r+b") as file:
                fs.sync_file(file.fileno())
        old = _refuse_to_replace(job, kind)  # Again, as the writing may have taken minutes.
        files = [folder / draft.name for draft in drafts]
        if len(files) > 1 and files[-1] in old:
            fs.unlink(files[-1])  # Or a crash would leave an index over old and new shards mixed.
        for draft, path in zip(drafts, files):
            fs.rename(draft, path)
        fs.sync_directory(folder)
    for path in old:
        if path not in files:
            fs.unlink(path)
    return files


def _size(tree: Any) -> int:
    dense = (t for t in tensors_in(tree) if isinstance(t, Tensor) and layout.is_strided(t))
    return sum({layout.identity(tensor): tensor.nbytes for tensor in dense}.values())


def _write_safetensors(
    training: Training, file: Path, most: int | None, progress: Progress | None, notes: list[str]
) -> list[Path]:
    tensors, ties = safe.prepare(training.weights, file.parent, notes)
    shards = index.deal(tensors, file, most) if most else {file.name: tensors}
    done, total = 0, _size(tensors)
    for name, shard in shards.items():
        safe.write(shard, ties, training, file.with_name(name))
        done += _size(shard)
        if progress:
            progress(done, total)
    if not most:
        return [file]
    index.write(shards, listing := file.with_name(file.name + index.SUFFIX))
    return [*map(file.with_name, shards), listing]
