"""Write safetensors: one file, or shards with the index that transformers reads."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from mmweights.errors import CheckpointError, join_first_few
from mmweights.export import scratch
from mmweights.format.records import Contents
from mmweights.format.safetensors import index, tie_labels
from mmweights.sources.index import SUFFIX
from mmweights.store import fs
from mmweights.store.windows import Progress, counted
from mmweights.tensors import layout
from mmweights.transfer import views


def write(
    contents: Contents, file: Path, most: int | None, progress: Progress | None, notes: list[str]
) -> list[Path]:
    """Return the files, an index last. With `most`, they are shards of at most that many bytes."""
    tensors, ties = _prepare(contents.weights, file.parent, notes)
    shards = _deal(tensors, file, most) if most else {file.name: tensors}
    total = sum(sizes := [sum(t.nbytes for t in shard.values()) for shard in shards.values()])
    for (name, shard), _ in zip(shards.items(), counted(sizes, progress)):
        _write_file(shard, ties, contents, file.with_name(name))
    if not most:
        return [file]
    files = {name: file for file, shard in shards.items() for name in shard}
    (listing := file.with_name(file.name + SUFFIX)).write_bytes(index(files, total))
    return [*map(file.with_name, shards), listing]


def _prepare(
    weights: dict[str, Any], directory: Path, notes: list[str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return tensors that are contiguous and share nothing, and the names tied to them."""
    if unfit := [
        name
        for name, value in weights.items()
        if not isinstance(value, Tensor) or not layout.is_strided(value) or value.is_meta
    ]:
        raise CheckpointError(
            f"safetensors holds only dense tensors, which these are not: {join_first_few(unfit)}. "
            "Convert to a .pt file instead."
        )
    # The first name is the one that transformers looks for: the embedding, not the output head.
    first = scratch.first_names(weights)
    tensors = {name: weights[name] for name in first.values()}
    names = list(tensors)
    overlapping = [names[n] for group in layout.overlaps([*tensors.values()]) for n in group]
    if overlapping:
        notes.append(
            f"These overlapped in memory and are now separate: {join_first_few(overlapping)}."
        )
    awkward = {name: tensors[name] for name in overlapping} | {
        name: t
        for name, t in tensors.items()
        if not (views.is_flat(t) and t.numel()) or 0 in t.stride()
    }
    ties = {name: kept for name, kept in first.items() if name != kept}
    return tensors | scratch.copies(awkward, directory), ties


def _write_file(
    tensors: dict[str, Tensor], ties: dict[str, str], contents: Contents, path: Path
) -> None:
    labels = {**contents.labels, "format": "pt"}  # Transformers checks this one.
    labels |= {"step": str(contents.step)} if contents.step else {}
    labels |= tie_labels(ties, tensors)
    try:
        import safetensors.torch
    except ImportError:
        raise CheckpointError(
            "this format needs the safetensors package: pip install safetensors"
        ) from None
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(tensors, path, labels)
    except KeyError as error:
        raise CheckpointError(f"safetensors has no dtype {error}; use a .pt file") from None
    except (safetensors.SafetensorError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"cannot write {path.name}: {error}") from None
    path.chmod(mode)  # Some versions write through a temporary file that only its owner can read.


def _deal(tensors: dict[str, Tensor], file: Path, most: int) -> dict[str, dict[str, Tensor]]:
    """Cut tensors, in order, into shards by file name. One too large for a shard is alone."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > most:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    count = len(shards)
    return {f"{file.stem}-{n:05}-of-{count:05}{file.suffix}": s for n, s in enumerate(shards, 1)}


def existing(file: Path) -> list[Path]:
    """What a loader would take for this model: its index first, its shards, or the one file."""
    shard = rf"{re.escape(file.stem)}-[0-9]{{5}}-of-[0-9]{{5}}{re.escape(file.suffix)}"
    names = fs.list_directory(file.parent)
    found = [name for name in (file.name + SUFFIX, file.name) if name in names]
    return [file.with_name(n) for n in (*found, *(n for n in names if re.fullmatch(shard, n)))]
