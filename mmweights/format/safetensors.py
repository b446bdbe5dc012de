"""The safetensors format: its header, what it cannot hold, and the shards of a large model.

A file is eight bytes that give the header's length, the header in JSON, and then the values of
each tensor in row-major order, with no gaps. `save_flat` and `convert` both write it from here.
"""

import json
import re
from collections.abc import Callable, Container, Iterable, Mapping
from math import prod
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

from mmweights.errors import join_first_few
from mmweights.format import validate
from mmweights.format.records import ALIGNMENT, ITEM_SIZES, Shape, TensorInfo

T = TypeVar("T")

# The names that transformers and PEFT look for in a folder.
MODEL_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
INDEX_SUFFIX = ".index.json"  # Follows the name that the file would have without shards.

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

_LABELS = "__metadata__"  # The key in the header of the free text, which we call labels.
_TIES = "mmweights_ties"  # A label that lists the ties which `_looks_tied` would not find.
_DTYPES = {  # Torch's name for each of the format's codes.
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",  # Torch counts these in pairs, and the format one by one.
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Entry(NamedTuple):
    """What a header says of one tensor."""

    start: int  # From the end of the header.
    size: int
    dtype: str
    shape: Shape


class ParsedHeader(NamedTuple):
    """All that a header says."""

    entries: dict[str, Entry]
    ties: dict[str, str]  # For each name that was left out, the name that was kept.
    labels: dict[str, str]  # But for those that record the ties and the framework.


# Reading


def parse_header(header: bytes, data_size: int) -> ParsedHeader:
    """Check the JSON of a header that `data_size` bytes follow. Raises what `validate` does."""
    fields = validate.mapping(json.loads(header), "the header")
    unchecked_labels = validate.mapping(fields.pop(_LABELS, None) or {}, _LABELS)
    entries = {name: _parse_entry(name, entry) for name, entry in sorted(fields.items())}
    _check_filled_exactly(entries.values(), data_size)
    labels = {key: validate.text(value, key) for key, value in unchecked_labels.items()}
    labels.pop("format", None)
    listed_ties = labels.pop(_TIES, "").split("\n")
    ties: dict[str, str] = {}
    for alias, kept in sorted(labels.items()):
        is_tie = alias in listed_ties or _looks_tied(alias, kept)
        if is_tie and alias not in entries and (kept in entries or kept in ties):
            ties[alias] = ties.get(kept, kept)
            del labels[alias]
    return ParsedHeader(entries, ties, labels)


def _parse_entry(name: str, fields: Any) -> Entry:
    code = fields["dtype"]
    if code not in _DTYPES:
        raise ValueError(f"{name} has the unknown dtype {code}")
    dtype = _DTYPES[code]
    shape = validate.sizes(tuple(fields["shape"]), name)
    if code == "F4":
        shape = (*shape[:-1], shape[-1] // 2)
    start, stop = validate.sizes(tuple(fields["data_offsets"]), name)
    if stop - start != prod(shape) * ITEM_SIZES[dtype]:
        raise ValueError(f"{name} has {stop - start} bytes for shape {list(shape)}")
    return Entry(start, stop - start, dtype, shape)


def _check_filled_exactly(entries: Iterable[Entry], data_size: int) -> None:
    """Raise unless each byte after the header belongs to one tensor."""
    end = 0
    for entry in sorted(entries):
        if entry.start != end:
            raise ValueError("its tensors overlap or leave a hole")
        end += entry.size
    if end != data_size:
        raise ValueError(f"it has {data_size:,} bytes of values, expected {end:,}")


def _looks_tied(alias: str, kept: str) -> bool:
    """Return whether a label looks like a tie, and not like free text.

    The safetensors package's save_model records a tie as {dropped name: kept name}, among the rest.
    """
    if alias.split() != [alias]:
        return False
    _, dot, last_part = alias.rpartition(".")
    if last_part == kept.rpartition(".")[2]:
        return True
    return bool(dot) and last_part in ("weight", "bias")


# Writing


def why_refused(tensors: Mapping[str, TensorInfo | None]) -> str | None:
    """Return why the format cannot hold these weights, if it cannot.

    None stands for a weight that is anything but a dense tensor.
    """
    if not_dense := [name for name, info in tensors.items() if info is None]:
        verdict = "is not a dense tensor" if len(not_dense) == 1 else "are not"
        return f"safetensors holds only dense tensors, and {join_first_few(not_dense)} {verdict}"
    unusual = [
        f"{name} ({info.dtype})" for name, info in tensors.items() if info and not _has_code(info)
    ]
    if unusual:
        return f"safetensors lacks the dtype of {join_first_few(unusual)}"
    if _LABELS in tensors:
        return f"safetensors keeps the name {_LABELS} for itself"
    return None


def _has_code(info: TensorInfo) -> bool:
    code = _CODES.get(info.dtype)
    if code == "F4":
        return bool(info.shape)  # A pair needs a dimension to lie along.
    return code is not None


def sort_key(info: TensorInfo) -> int:
    """Return a tensor's rank in its file. With the widest elements first, all are aligned."""
    return -ITEM_SIZES[info.dtype]


def build_header(
    tensors: Iterable[TensorInfo], ties: Mapping[str, str], labels: Mapping[str, str] | None = None
) -> bytes:
    """Return all that stands before the values of some tensors, which follow in this order.

    `ties` has the name kept for each name left out, and may cover other files too.
    """
    fields: dict[str, Any] = {}
    start = 0
    for info in tensors:
        code = _CODES[info.dtype]
        shape = (*info.shape[:-1], info.shape[-1] * 2) if code == "F4" else info.shape
        stop = start + info.nbytes
        fields[info.name] = {"dtype": code, "shape": shape, "data_offsets": (start, stop)}
        start = stop
    # Transformers checks the label "format".
    all_labels = {**(labels or {}), "format": "pt", **_tie_labels(ties, fields)}
    header = json.dumps({_LABELS: all_labels, **fields}, separators=(",", ":")).encode()
    padding = -(LENGTH_BYTES + len(header)) % ALIGNMENT
    header += b" " * padding
    return len(header).to_bytes(LENGTH_BYTES, "little") + header


def _tie_labels(ties: Mapping[str, str], names_in_file: Container[str]) -> dict[str, str]:
    """Return the labels that record the ties to one file's tensors."""
    labels = {alias: kept for alias, kept in ties.items() if kept in names_in_file}
    if unusual := [alias for alias, kept in labels.items() if not _looks_tied(alias, kept)]:
        labels[_TIES] = "\n".join(unusual)
    return labels


# Shards


def split_by_size(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    """Cut items, in order, into parts of at most `limit` bytes. A larger item is alone in one."""
    parts: list[list[T]] = []
    part_size = 0
    for item in items:
        size = size_of(item)
        if not parts or part_size + size > limit:
            parts.append([])
            part_size = 0
        parts[-1].append(item)
        part_size += size
    return parts


def shard_names(file_name: str, count: int) -> list[str]:
    """Return the names of the shards that stand in for a file, as transformers numbers them."""
    file = PurePath(file_name)
    return [f"{file.stem}-{number:05}-of-{count:05}{file.suffix}" for number in range(1, count + 1)]


def is_shard_name(name: str, file_name: str) -> bool:
    """Return whether a name is one of the `shard_names` of a file, for any count."""
    file = PurePath(file_name)
    pattern = re.escape(file.stem) + "-[0-9]{5}-of-[0-9]{5}" + re.escape(file.suffix)
    return re.fullmatch(pattern, name) is not None


def build_index(shards: Mapping[str, Iterable[TensorInfo]]) -> bytes:
    """Return the JSON in which transformers looks up each weight's file, given each file's."""
    file_of_weight = {}
    total_size = 0
    for file_name, tensors in shards.items():
        for info in tensors:
            file_of_weight[info.name] = file_name
            total_size += info.nbytes
    fields = {"metadata": {"total_size": total_size}, "weight_map": file_of_weight}
    return f"{json.dumps(fields, indent=2)}\n".encode()
