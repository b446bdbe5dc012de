"""The header of a safetensors file: eight bytes of length, and JSON."""

import json
from math import prod
from typing import NamedTuple

from mmweights.format import validate
from mmweights.format.records import ITEM_SIZES, Shape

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


def looks_tied(alias: str, kept: str) -> bool:
    """safetensors' save_model records a tie as {dropped name: kept name}, among free text."""
    _, dot, leaf = alias.rpartition(".")
    is_like = leaf == kept.rpartition(".")[2] or (dot and leaf in ("weight", "bias"))
    return bool(is_like) and alias.split() == [alias]
