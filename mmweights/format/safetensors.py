"""The header of a safetensors file: eight bytes of length, and JSON."""

import json
from collections.abc import Container, Iterable
from math import prod
from typing import Any, NamedTuple

from mmweights.format import validate
from mmweights.format.records import ALIGNMENT, ITEM_SIZES, Shape

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
TIES = "mmweights_ties"  # A label that lists the ties which `looks_tied` would not find.


class Entry(NamedTuple):
    start: int  # From the end of the header.
    size: int
    dtype: str
    shape: Shape


def parse(header: bytes, data_size: int) -> tuple[dict[str, Entry], dict[str, str]]:
    """Return the tensors and the labels. Raises what `validate` does."""
    fields = validate.mapping(json.loads(header), "the header")
    labels = validate.mapping(fields.pop("__metadata__", None) or {}, "__metadata__")
    entries = {}
    for name, entry in sorted(fields.items()):
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            raise ValueError(f"{name} has the unknown dtype {entry['dtype']}")
        shape = validate.sizes(tuple(entry["shape"]), name)
        shape = (*shape[:-1], shape[-1] // 2) if entry["dtype"] == "F4" else shape
        start, stop = validate.sizes(tuple(entry["data_offsets"]), name)
        if stop - start != prod(shape) * ITEM_SIZES[dtype]:
            raise ValueError(f"{name} has {stop - start} bytes for shape {list(shape)}")
        entries[name] = Entry(start, stop - start, dtype, shape)
    end = 0
    for start, size, *_ in sorted(entries.values()):
        if start != end:
            raise ValueError("its tensors overlap or leave a hole")
        end += size
    if end != data_size:
        raise ValueError(f"it has {data_size:,} bytes of values, expected {end:,}")
    return entries, {key: validate.text(value, key) for key, value in labels.items()}


def build(tensors: Iterable[tuple[str, str, Shape]], ties: dict[str, str]) -> bytes:
    """All that stands before the values, for (name, dtype, shape) in the order of their bytes."""
    fields: dict[str, Any] = {}
    end = 0
    for name, dtype, shape in tensors:
        start, end = end, end + prod(shape) * ITEM_SIZES[dtype]
        shape = (*shape[:-1], shape[-1] * 2) if CODES[dtype] == "F4" else shape
        fields[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": (start, end)}
    labels = {"format": "pt", **tie_labels(ties, fields)}  # Transformers checks the first.
    header = json.dumps({"__metadata__": labels, **fields}, separators=(",", ":")).encode()
    header += b" " * (-(len(header) + 8) % ALIGNMENT)
    return len(header).to_bytes(8, "little") + header


def index(files: dict[str, str], size: int) -> bytes:
    """What transformers reads to find each weight's file."""
    fields = {"metadata": {"total_size": size}, "weight_map": files}
    return f"{json.dumps(fields, indent=2)}\n".encode()


def shard_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number:05}-of-{count:05}.safetensors"


def tie_labels(ties: dict[str, str], held: Container[str]) -> dict[str, str]:
    labels = {alias: kept for alias, kept in ties.items() if kept in held}
    unusual = [alias for alias, kept in labels.items() if not looks_tied(alias, kept)]
    return labels | ({TIES: "\n".join(unusual)} if unusual else {})


def looks_tied(alias: str, kept: str) -> bool:
    """safetensors' save_model records a tie as {dropped name: kept name}, among free text."""
    _, dot, leaf = alias.rpartition(".")
    is_like = leaf == kept.rpartition(".")[2] or (dot and leaf in ("weight", "bias"))
    return bool(is_like) and alias.split() == [alias]
