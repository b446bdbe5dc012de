"""Read safetensors files."""

from mmweights.errors import DamageError
from mmweights.format.safetensors import LENGTH_BYTES, MAX_HEADER_BYTES, ParsedHeader, parse_header
from mmweights.sources.storages import Storages, size_of, stream_of
from mmweights.state.decode import Decoded
from mmweights.store.windows import DataFile
from mmweights.tensors.layout import dtype_of

_MAX_STEP_DIGITS = 18  # Any such number fits into a header.


def read(file: DataFile, storages: Storages) -> Decoded:
    """Return a file's weights with their ties, its labels, and the step if a label gives one."""
    header, data_start = read_header(file)
    weights = {}
    for name, entry in header.entries.items():
        data = storages.add(file, data_start + entry.start, entry.size)
        weights[name] = data.view(dtype_of(entry.dtype)).view(entry.shape)
    for alias, kept in header.ties.items():
        weights[alias] = weights[kept]
    labels = dict(header.labels)
    step = None
    step_text = labels.get("step", "")
    if step_text.isdecimal() and len(step_text) <= _MAX_STEP_DIGITS:
        step = int(labels.pop("step"))
    return Decoded(weights, step=step, labels=labels)


def read_header(file: DataFile, offset: int = 0) -> tuple[ParsedHeader, int]:
    """Return the header at an offset of a file, and the offset of the values that follow it."""
    file_size = size_of(file)
    with stream_of(file) as stream:
        stream.seek(offset)
        length = int.from_bytes(stream.read(LENGTH_BYTES), "little")
        data_start = offset + LENGTH_BYTES + length
        try:
            if data_start > file_size or length > MAX_HEADER_BYTES:
                raise ValueError(f"its header claims {length:,} bytes")
            return parse_header(stream.read(length), file_size - data_start), data_start
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise DamageError(
                f"cannot read {file.path}: it is damaged or cut short ({error})"
            ) from None
