"""One conversion: check the destination, read, choose and cast, write, publish."""

import json
import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmweights.errors import CheckpointError, join_first_few
from mmweights.export import pretrained, safetensors, scratch, torch_file
from mmweights.format.lightning import VERSION_KEY
from mmweights.format.records import MANIFEST, Contents
from mmweights.run import Run
from mmweights.saving import save_step
from mmweights.sources import detect, foreign, index, native
from mmweights.sources.keys import split
from mmweights.state import decode, encode
from mmweights.store import fs, listing
from mmweights.store.manifests import has_optimizer
from mmweights.store.request import SaveRequest
from mmweights.store.url import Location, Url
from mmweights.store.windows import Progress
from mmweights.tensors import layout
from mmweights.tensors.writer import WriteOptions

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar")
_FOREIGN_SUFFIXES = (".json", ".onnx", ".gguf", ".h5", ".npy", ".npz", ".pkl", ".safetensor")
_SHARD_SIZE = 5 * 10**9


@dataclass(frozen=True)
class Conversion:
    source: Location
    target: Path
    model_keys: list[str] = field(default_factory=list)
    optimizer_keys: list[str] = field(default_factory=list)
    step: int | str | None = None
    weights_only: bool = False
    dtype: str | None = None
    shard_size: int | None = None
    force: bool = False
    pretrained: bool = False


def convert(job: Conversion, progress: Progress | None = None) -> dict[str, Any]:
    """Return what was written, as JSON data."""
    job, kind = _destination(job)
    file, notes = isinstance(job.source, Path) and detect.require(job.source), list[str]()
    source: Location
    _refuse_to_replace(job, kind)
    if kind == "mmweights" and isinstance(job.source, Url) and not job.weights_only:
        return _download(job, progress)
    if file:
        source, contents = file, foreign.read(file, notes)
    else:
        wants_optimizer = not job.weights_only and kind != "safetensors"
        source, contents = native.read(Run(job.source), job.step, wants_optimizer, True, progress)
        labels = contents.extra.get(encode.LABELS)
        if isinstance(labels, dict) and all(type(s) is str for s in (*labels, *labels.values())):
            contents.labels.update(contents.extra.pop(encode.LABELS))
        if not contents.is_tree:
            job = replace(job, step=None)  # It has done its work, by choosing the checkpoint.
            is_local = isinstance(source, Path)
            if (
                not wants_optimizer
                and not job.weights_only
                and is_local
                and has_optimizer(Path(source, MANIFEST))
            ):
                notes.append("Left out the optimizer, as safetensors holds only weights.")
            if kind == "mmweights" and not job.weights_only:
                raise CheckpointError(
                    f"{source} is an mmweights checkpoint already. Copy the directory, pass "
                    "--weights-only, or end DST in .safetensors or .pt."
                )
    if kind != "torch" or job != Conversion(job.source, job.target, force=job.force):
        contents = _choose(job, contents, notes)  # Otherwise even a tree goes across as it is.
    configs: dict[str, str] = {}
    if job.pretrained:
        contents, name, configs = pretrained.for_folder(contents, job.dtype, notes)
        config = detect.model_config(file) if file and not job.model_keys else None
        if config:
            configs = {"config.json": json.dumps(config, indent=2)}
            notes[:] = [note for note in notes if "no config" not in note]
        job = replace(job, target=job.target.with_name(name))
    elif kind == "safetensors" and not file and pretrained.is_adapted(contents):
        notes.append("from_pretrained cannot read a PEFT model's names: use --pretrained.")
    if kind == "mmweights":
        contents = replace(contents, step=contents.step or 0)
        request = SaveRequest(contents.step, overwrite=job.force)
        snapshot = encode.of_decoded(contents)
        target = save_step(Run(job.target), snapshot, request, WriteOptions(progress=progress)).path
        files = sorted(target.iterdir())
    else:
        if kind == "safetensors":
            if left := [*["the optimizer"] * bool(contents.optimizers), *contents.extra]:
                notes.append(
                    f"Left out, as safetensors holds only weights: {join_first_few(left)}."
                )
            contents = replace(contents, optimizers={})
        files = _write_files(job, kind, contents, configs, progress, notes)
        target = job.target.parent if job.pretrained else files[-1]
    return {
        "source": str(source),
        "target": str(target),
        "format": kind,
        "step": contents.step,
        "weights": None if contents.is_tree else len(contents.weights),
        "optimizers": None if contents.is_tree else len(contents.optimizers),
        "files": list(map(str, files)),
        "bytes": sum(path.stat().st_size for path in files),
        "notes": notes,
    }


def _download(job: Conversion, progress: Progress | None) -> dict[str, Any]:
    if job != Conversion(job.source, job.target, step=job.step, force=job.force):
        raise CheckpointError(
            f"{job.source} is an mmweights checkpoint already; pass --weights-only"
        )
    source, run = Run(job.source), Run(job.target)
    with source.open(job.step, lambda _: None).reader as reader:
        saved = reader.manifest
    if saved.header.step is None:
        raise CheckpointError(f"{job.source} has no step, so it cannot go into a run")
    found = next(c for c in source.checkpoints() if c.id == saved.header.id)
    target = run.download(found, progress)
    if run.checkpoints()[0].step > saved.header.step:
        run.roll_back(saved.header.step)
    return {
        **{"source": str(reader.path), "target": str(target), "format": "mmweights"},
        **{"step": saved.header.step, "weights": len(saved.contents.weights)},
        **{"optimizers": len(saved.contents.optimizers), "bytes": saved.size, "notes": []},
        "files": [str(target / file.stored) for file in saved.files],
    }


def _destination(job: Conversion) -> tuple[Conversion, str]:
    """Tell the format from the name. For shards, the target is the name of the unsharded file."""
    if job.pretrained:
        if (
            job.target.suffix.lower() in (".safetensors", ".json", *_TORCH_SUFFIXES)
            or job.target.is_file()
        ):
            raise CheckpointError(f"with --pretrained, DST is a folder; found {job.target}")
        if job.target.is_dir() and listing.locate(job.target):
            raise CheckpointError(f"{job.target} holds mmweights checkpoints; name another folder")
        return replace(job, target=job.target / "model.safetensors"), "safetensors"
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
            f"{join_first_few(_TORCH_SUFFIXES[:4])}"
        )
    return job, "torch" if name.lower().endswith(_TORCH_SUFFIXES) else "mmweights"


def _refuse_to_replace(job: Conversion, kind: str) -> list[Path]:
    """Return what is in the way, if the job may replace it."""
    if kind == "mmweights":
        found = [c.path for c in listing.locate(job.target) if job.target.is_dir()]
    else:
        found = safetensors.existing(job.target) if kind == "safetensors" else []
        found += [job.target] if os.path.lexists(job.target) and job.target not in found else []
        for other in ("model", "adapter_model") if job.pretrained else ():
            more = safetensors.existing(job.target.with_name(f"{other}.safetensors"))
            configs = [job.target.with_name(other.replace("model", "config.json"))]
            found += [p for p in (*more, *configs) if p not in found and p.exists()]
        if folders := [str(path) for path in found if path.is_dir()]:
            raise CheckpointError(
                f"cannot write a file over the directory {join_first_few(folders)}"
            )
    if found and not job.force:
        effect = "write this step and drop later ones" if kind == "mmweights" else "replace it"
        raise CheckpointError(f"{found[0]} exists; pass --force to {effect}")
    return found


def _choose(job: Conversion, found: Contents, notes: list[str]) -> Contents:
    if job.step == "best":
        raise CheckpointError(f"--step best needs a run, and {job.source} is not one")
    try:
        if found.is_tree:
            contents = split(found.tree, job.model_keys, job.optimizer_keys, notes)
        elif job.model_keys or job.optimizer_keys:
            contents = _part_of(found, job, notes)
        else:
            contents = found
    except CheckpointError as error:
        raise CheckpointError(f"{job.source}: {error}") from None
    if isinstance(job.step, int):
        contents = replace(contents, step=job.step)
    if job.weights_only:
        # Lightning needs its version and hyperparameters even to load weights.
        is_lightning = VERSION_KEY in contents.extra and job.target.suffix == ".ckpt"
        kept = contents.extra.items() if is_lightning else ()
        extra = {key: v for key, v in kept if key not in ("callbacks", "lr_schedulers")}
        contents = replace(contents, optimizers={}, extra=extra)
    if job.dtype:
        dtype, beside = layout.dtype_of(job.dtype), _existing_parent(job.target)
        contents = replace(contents, weights=scratch.cast(contents.weights, dtype, beside))
    return contents


def _part_of(found: Contents, job: Conversion, notes: list[str]) -> Contents:
    """Keys into a run or safetensors are prefixes of weights, or names in `extra` such as "ema"."""
    optimizers = found.optimizers
    if unknown := [key for key in job.optimizer_keys if key not in optimizers]:
        names = join_first_few(filter(None, optimizers)) or "none by name"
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
    tree = found.extra if in_extra else decode.state_dict(found)
    part = split(tree, job.model_keys, (), [])
    extra = part.extra if in_extra else found.extra
    return replace(part, optimizers=optimizers, step=found.step, extra=extra, labels=found.labels)


def _existing_parent(path: Path) -> Path:
    """Temporary data goes on the destination's disk: the system's own folder may be memory."""
    return next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())


def _write_files(
    job: Conversion,
    kind: str,
    contents: Contents,
    configs: dict[str, str],
    progress: Progress | None,
    notes: list[str],
) -> list[Path]:
    """Write under a hidden name, and rename once everything is durable. An index comes last."""
    folder = job.target.parent
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".convert-", dir=folder) as hidden:
        draft = Path(hidden, job.target.name)
        if kind == "safetensors":
            drafts = safetensors.write(contents, draft, job.shard_size, progress, notes)
        else:
            drafts = torch_file.write(contents, draft, progress, notes)
        for name, text in configs.items():
            drafts.insert(0, Path(hidden, name))
            drafts[0].write_text(text, encoding="utf-8")
        for draft in drafts:
            fs.sync_path(draft)
        old = _refuse_to_replace(job, kind)  # Again, as the writing may have taken minutes.
        files = [folder / draft.name for draft in drafts]
        for draft, path in zip(drafts, files):
            # A shard with a new name stands in for the file or the shards that were there.
            modes = map(fs.mode_of, (path, *old))
            if (mode := next((m for m in modes if m is not None), None)) is not None:
                fs.set_mode(draft, mode)
        if len(files) > 1 and files[-1] in old:
            fs.unlink(files[-1])  # Or a crash would leave an index over old and new shards mixed.
        for draft, path in zip(drafts, files):
            fs.rename(draft, path)
        fs.sync_directory(folder)
    for path in old:
        if path not in files:
            fs.unlink(path)
    return files
