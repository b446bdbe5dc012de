"""Write safetensors: one file, or shards with the index that transformers reads.

Each tensor goes straight from its source into its file, and is cast and put in order on the way.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mmweights.errors import CheckpointError, join_first_few
from mmweights.export import casts
from mmweights.export.output import Exported, ReportingFile
from mmweights.format import safetensors
from mmweights.format.records import TensorInfo
from mmweights.state.decode import Decoded
from mmweights.store.windows import Progress
from mmweights.tensors import layout

_Files = dict[str, list[TensorInfo]]  # The tensors of each file, by its name.
PartsOf = Callable[[Tensor], Iterable[Tensor]]  # Gives a weight's values in row-major order.


def write(
    contents: Decoded,
    path: Path,
    dtype: torch.dtype | None,
    shard_size: int | None,
    progress: Progress | None,
    parts_of: PartsOf,
) -> Exported:
    """Write the weights to `path`, or with a `shard_size`, to shards that are named after it."""
    weights = contents.weights
    infos = _describe_all(weights, dtype)
    # Of a tie, transformers looks for the first name: the embedding, not the output head.
    first_name = casts.first_names(weights)
    ties = {name: first for name, first in first_name.items() if name != first}
    stored = [info for info in infos if info.name not in ties]
    files = _deal(stored, path.name, shard_size)
    _write_files(files, path.parent, contents, ties, progress, parts_of)
    paths = [path.with_name(name) for name in files]
    if shard_size:
        index = path.with_name(path.name + safetensors.INDEX_SUFFIX)
        index.write_bytes(safetensors.build_index(files))
        paths.append(index)
    return Exported(paths, _notes(contents, [info.name for info in stored]))


def _describe_all(weights: dict[str, Any], dtype: torch.dtype | None) -> list[TensorInfo]:
    """Return each weight as it will be written, or raise if the format cannot hold them all."""
    infos = {name: _describe(name, value, dtype) for name, value in weights.items()}
    if reason := safetensors.why_refused(infos):
        raise CheckpointError(f"{reason}. Convert to a .pt file instead.")
    return [info for info in infos.values() if info]


def _describe(name: str, value: Any, dtype: torch.dtype | None) -> TensorInfo | None:
    """Return a weight as it will be written, or None unless it is a dense tensor with values."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or not layout.is_strided(value):
        return None
    # A meta tensor has no memory, and neither has a wrapper around other tensors.
    if value.is_meta or (value.numel() and not value.data_ptr()):
        return None
    dtype_name = str(casts.dtype_after(value, dtype)).removeprefix("torch.")
    return TensorInfo(name, dtype_name, tuple(value.shape), shards=())


def _deal(tensors: list[TensorInfo], file_name: str, shard_size: int | None) -> _Files:
    if not shard_size:
        return {file_name: tensors}
    shards = safetensors.split_by_size(tensors, lambda info: info.nbytes, shard_size) or [[]]
    return dict(zip(safetensors.shard_names(file_name, len(shards)), shards))


def _write_files(
    files: _Files,
    folder: Path,
    contents: Decoded,
    ties: dict[str, str],
    progress: Progress | None,
    parts_of: PartsOf,
) -> None:
    labels = dict(contents.labels)
    if contents.step:
        labels["step"] = str(contents.step)
    sizes = {name: sum(info.nbytes for info in tensors) for name, tensors in files.items()}
    total = sum(sizes.values())
    done = 0
    for name, tensors in files.items():
        in_order = sorted(tensors, key=safetensors.sort_key)
        with open(folder / name, "wb") as file:
            file.write(safetensors.build_header(in_order, ties, labels))
            output = ReportingFile(file, progress, total, done)
            for info in in_order:
                dtype = layout.dtype_of(info.dtype)
                for part in parts_of(contents.weights[info.name]):
                    casts.write_values(info.name, part, dtype, output.write)
        done += sizes[name]


def _notes(contents: Decoded, stored_names: list[str]) -> list[str]:
    """Return a note for each thing that the files do not hold as the source did."""
    notes = []
    left_out = list(contents.extra)
    if contents.optimizers:
        left_out.insert(0, "the optimizer")
    if contents.info:
        left_out.append("info")
    if left_out:
        notes.append(f"Left out, as safetensors holds only weights: {join_first_few(left_out)}.")
    separated = []
    for positions in layout.overlaps([contents.weights[name] for name in stored_names]):
        separated += [stored_names[position] for position in positions]
    if separated:
        notes.append(
            f"These overlapped in memory and are now separate: {join_first_few(separated)}."
        )
    return notes
