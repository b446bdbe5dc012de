"""Read safetensors files."""

from mmweights.errors import CheckpointError
from mmweights.format import safetensors
from mmweights.format.records import Contents
from mmweights.sources.storages import Storages
from mmweights.store.windows import DataFile
from mmweights.tensors.layout import dtype_of


def read(file: DataFile, storages: Storages) -> Contents:
    with storages.stream(file) as stream:
        length, size = int.from_bytes(stream.read(8), "little"), storages.size(file)
        try:
            if length > min(size - 8, safetensors.MAX_HEADER_BYTES):
                raise ValueError(f"its header claims {length:,} bytes")
            entries, labels = safetensors.parse(stream.read(length), size - 8 - length)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise CheckpointError(
                f"cannot read {file.path}: it is damaged or cut short ({error})"
            ) from None
    weights = {
        name: storages.add(file, 8 + length + start, size).view(dtype_of(dtype)).view(shape)
        for name, (start, size, dtype, shape) in entries.items()
    }
    labels.pop("format", None)
    listed = labels.pop(safetensors.TIES, "").split("\n")
    for alias, kept in sorted(labels.items()):
        is_tie = alias in listed or safetensors.looks_tied(alias, kept)
        if is_tie and kept in weights and alias not in weights:
            weights[alias] = weights[labels.pop(alias)]
    step = labels.get("step", "")
    if step.isdecimal() and len(step) < 19:
        return Contents(weights, step=int(labels.pop("step")), labels=labels)
    return Contents(weights, labels=labels)
