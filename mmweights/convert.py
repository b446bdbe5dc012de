"""One conversion: check the destination, read the source, choose what to keep, and write it."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import CheckpointError, join_first_few
from mmweights.export import casts, drafts, pretrained, safetensors, torch_file
from mmweights.export.destination import Destination, Format, check_replaceable, from_name
from mmweights.export.output import Exported
from mmweights.format.lightning import LOST_KEY, VERSION_KEY
from mmweights.format.safetensors import ADAPTER_FILE
from mmweights.run import Run
from mmweights.saving import add_to_run
from mmweights.sources import chunks, detect, foreign, keys, model_folder, native, selection
from mmweights.sources.storages import Storages
from mmweights.state import decode, encode
from mmweights.state.decode import Decoded
from mmweights.store.request import SaveRequest
from mmweights.store.url import Location, Url
from mmweights.store.windows import Progress
from mmweights.tensors import layout
from mmweights.tensors.writer import WriteOptions


@dataclass(frozen=True)
class Conversion:
    """The arguments of `mmweights convert`."""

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

    @property
    def changes_contents(self) -> bool:
        """Whether it asks for only a part of the source, or for a cast."""
        return bool(self.model_keys or self.optimizer_keys or self.weights_only or self.dtype)


@dataclass(frozen=True)
class Report:
    """What a conversion wrote. The fields are those that --json prints."""

    source: str
    target: str
    format: str
    step: int | None
    weights: int | None  # This and the next are None for a tree that went across as it was.
    optimizers: int | None
    files: list[str]
    bytes: int
    notes: list[str]


class _Source(NamedTuple):
    """What was read, and from which file or checkpoint."""

    location: Location
    contents: Decoded
    is_step_of_run: bool  # Then --step has done its work, by choosing the checkpoint.
    storages: Storages  # Has the values of the tensors that were saved in chunks.
    companions: dict[str, bytes]  # For --pretrained: the configs and the tokenizer, by file name.


class _Written(NamedTuple):
    """What was written, and where."""

    contents: Decoded
    target: Path  # What to hand to a reader.
    exported: Exported


def convert(job: Conversion, progress: Progress | None = None) -> Report:
    """Write the source in the format that the target's name asks for."""
    destination = from_name(job.target, job.shard_size, job.pretrained)
    found = detect.require(Run(job.source), job.step)
    check_replaceable(destination, job.force)
    if destination.format is Format.RUN and isinstance(job.source, Url) and not job.weights_only:
        return _download(job, progress)

    with ExitStack() as cleanup:
        if found:
            source = _read_other_format(found, job, cleanup)
        else:
            source = _read_checkpoint(job, destination, progress)
        contents = _choose(source, job, destination)
        if destination.format is not Format.SAFETENSORS:  # Only that writer takes tensors in parts.
            contents = chunks.join_in_file(contents, source.storages, _nearest(destination.path))
        if destination.format is Format.RUN:
            written = _save_into_run(contents, job, destination, progress)
        elif destination.is_model_folder:
            written = _write_model_folder(source, contents, job, destination, progress)
        else:
            written = _write_files(source, contents, {}, job, destination, progress)
    return _report(source, written, destination)


# Reading


def _read_other_format(path: Path, job: Conversion, cleanup: ExitStack) -> _Source:
    contents, storages = cleanup.enter_context(foreign.reading(path))
    # A folder's config describes its whole model, and not a part that a key picks out.
    companions = model_folder.companions_of(path) if job.pretrained and not job.model_keys else {}
    is_step_of_run = isinstance(job.source, Path) and detect.is_step_of(path, job.source)
    return _Source(path, contents, is_step_of_run, storages, companions)


def _read_checkpoint(
    job: Conversion, destination: Destination, progress: Progress | None
) -> _Source:
    """Read a checkpoint of mmweights. Its optimizer's files are read only if they are needed."""
    is_safetensors = destination.format is Format.SAFETENSORS
    with_optimizer = not (job.weights_only or is_safetensors)
    with_files = job.pretrained and not job.model_keys
    saved = native.read(
        Run(job.source), job.step, with_optimizer, progress=progress, with_files=with_files
    )
    contents = decode.restore_labels(saved.contents)
    files = dict(saved.files)
    if ADAPTER_FILE in files:  # PEFT has written it itself, for a Trainer.
        adapter = _read_adapter(files.pop(ADAPTER_FILE))
        contents = replace(adapter, step=contents.step)
    source = _Source(saved.location, contents, not contents.is_tree, Storages(), files)
    if contents.is_tree:
        return source
    if destination.format is Format.RUN and not job.weights_only:
        raise CheckpointError(
            f"{saved.location} is an mmweights checkpoint already. Copy the directory, pass "
            "--weights-only, or end DST in .safetensors or .pt."
        )
    if is_safetensors and saved.has_optimizer and not job.weights_only:
        contents = contents.with_note("Left out the optimizer, as safetensors holds only weights.")
    return source._replace(contents=contents)


def _read_adapter(data: bytes) -> Decoded:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, ADAPTER_FILE).write_bytes(data)
        return foreign.read(Path(folder, ADAPTER_FILE), verify=False)


# Choosing


def _choose(source: _Source, job: Conversion, destination: Destination) -> Decoded:
    """Return the part of the source that is to be written, with the step to record."""
    step = None if source.is_step_of_run else job.step
    source = source._replace(contents=_with_note_of_lost_hyperparameters(source.contents))
    is_unchanged = not (job.changes_contents or source.contents.rng) and step is None
    if destination.format is Format.TORCH and is_unchanged:
        return keys.with_step_in_tree(source.contents)  # Even with no model, it goes as it is.
    if step == "best":
        raise CheckpointError(f"--step best needs a run, and {job.source} is not one")
    try:
        contents = selection.select(source.contents, job.model_keys, job.optimizer_keys)
    except CheckpointError as error:
        raise CheckpointError(f"{job.source}: {error}") from None
    if isinstance(step, int):
        contents = replace(contents, step=step)
    if job.weights_only:
        contents = _only_weights(contents, destination)
    is_plain_safetensors = destination.format is Format.SAFETENSORS and not job.pretrained
    if contents.rng and destination.format is not Format.RUN:
        contents = contents.with_note("Left out the generators' states, which only a run holds.")
    if is_plain_safetensors and source.is_step_of_run and pretrained.is_adapted(contents):
        contents = contents.with_note(
            "from_pretrained cannot read a PEFT model's names: use --pretrained."
        )
    return contents


def _with_note_of_lost_hyperparameters(contents: Decoded) -> Decoded:
    lost = contents.tree.get(LOST_KEY) if isinstance(contents.tree, dict) else None
    if not lost:
        return contents
    names = join_first_few(str(name) for by_name in lost.values() for name in by_name)
    return contents.with_note(
        f"Pass these to load_from_checkpoint, as they lack their types: {names}."
    )


def _only_weights(contents: Decoded, destination: Destination) -> Decoded:
    """Drop the optimizers and the rest of the loop's state."""
    extra = {}
    # Lightning needs its version and hyperparameters even to load weights.
    if VERSION_KEY in contents.extra and destination.path.suffix == ".ckpt":
        dropped = ("callbacks", "lr_schedulers")
        extra = {key: value for key, value in contents.extra.items() if key not in dropped}
    info = contents.info if destination.format is Format.RUN else {}
    return replace(contents, optimizers={}, extra=extra, rng={}, info=info)


# Writing


def _save_into_run(
    contents: Decoded, job: Conversion, destination: Destination, progress: Progress | None
) -> _Written:
    step = contents.step or 0
    contents = replace(_cast(contents, job.dtype, destination.path), step=step)
    request = SaveRequest(step, overwrite=job.force)
    snapshot = encode.of_decoded(contents)
    saved = add_to_run(Run(destination.path), snapshot, request, WriteOptions(progress=progress))
    return _Written(contents, saved.path, Exported(sorted(saved.path.iterdir()), notes=[]))


def _write_model_folder(
    source: _Source,
    contents: Decoded,
    job: Conversion,
    destination: Destination,
    progress: Progress | None,
) -> _Written:
    folder = pretrained.for_folder(contents, source.companions, job.dtype)
    destination = replace(destination, path=destination.path.with_name(folder.file_name))
    written = _write_files(source, folder.contents, folder.files, job, destination, progress)
    return written._replace(target=destination.path.parent)


def _write_files(
    source: _Source,
    contents: Decoded,
    companions: dict[str, bytes],
    job: Conversion,
    destination: Destination,
    progress: Progress | None,
) -> _Written:
    """Write the contents and some files beside them. Nothing appears until all is durable."""
    with drafts.hidden_folder(destination) as hidden:
        path = hidden / destination.path.name
        if destination.format is Format.SAFETENSORS:
            dtype = layout.dtype_of(job.dtype) if job.dtype else None
            parts_of = partial(chunks.parts_of, source.storages)
            shard_size = destination.shard_size
            exported = safetensors.write(contents, path, dtype, shard_size, progress, parts_of)
            contents = replace(contents, optimizers={})  # So that the report counts none.
        else:
            exported = torch_file.write(_cast(contents, job.dtype, path), path, progress)
        for name, data in companions.items():
            (hidden / name).parent.mkdir(exist_ok=True)
            (hidden / name).write_bytes(data)
        all_drafts = [*(hidden / name for name in companions), *exported.files]
        files = drafts.publish(hidden, all_drafts, destination, job.force)
    return _Written(contents, files[-1], Exported(files, exported.notes))


def _cast(contents: Decoded, dtype: str | None, target: Path) -> Decoded:
    """Cast the weights ahead of time, for a writer that cannot do so as it writes."""
    if not dtype:
        return contents
    weights = casts.cast_weights(contents.weights, layout.dtype_of(dtype), _nearest(target))
    return replace(contents, weights=weights)


def _nearest(target: Path) -> Path:
    """Return a folder for scratch files on the target's disk. The system's may be memory."""
    return next(folder for folder in (target, *target.absolute().parents) if folder.is_dir())


def _report(source: _Source, written: _Written, destination: Destination) -> Report:
    contents = written.contents
    files = written.exported.files
    return Report(
        source=str(source.location),
        target=str(written.target),
        format=destination.format.value,
        step=contents.step,
        weights=None if contents.is_tree else len(contents.weights),
        optimizers=None if contents.is_tree else len(contents.optimizers),
        files=list(map(str, files)),
        bytes=sum(file.stat().st_size for file in files),
        notes=[*contents.notes, *written.exported.notes],
    )


# From a bucket into a run, nothing is converted.


def _download(job: Conversion, progress: Progress | None) -> Report:
    """Copy a checkpoint from a bucket into a run as it is, and drop that run's later steps."""
    if job.changes_contents:
        raise CheckpointError(
            f"{job.source} is an mmweights checkpoint already; pass --weights-only"
        )
    source = Run(job.source)
    with source.open(job.step, check=lambda reader: None).reader as reader:
        manifest = reader.manifest
    step = manifest.header.step
    if step is None:
        raise CheckpointError(f"{job.source} has no step, so it cannot go into a run")
    checkpoint = next(each for each in source.checkpoints() if each.id == manifest.header.id)
    run = Run(job.target)
    directory = run.download(checkpoint, progress)
    if run.checkpoints()[0].step > step:
        run.roll_back(step)
    return Report(
        source=str(reader.path),
        target=str(directory),
        format=Format.RUN.value,
        step=step,
        weights=len(manifest.contents.weights),
        optimizers=len(manifest.contents.optimizers),
        files=[str(directory / file.stored) for file in manifest.files],
        bytes=manifest.size,
        notes=[],
    )
