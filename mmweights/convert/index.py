"""The JSON index that lists the files of a sharded model, as transformers writes it."""

from __future__ import annotations

import json
import re
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from mmweights.errors import CheckpointError
from mmweights.store import fs

if TYPE_CHECKING:
    from torch import Tensor

SUFFIX = ".index.json"
_MOST_BYTES = 256 << 20


def read(path: Path) -> dict[str, Path]:
    """The file that holds each weight."""

    def refuse(reason: str) -> CheckpointError:
        return CheckpointError(f"{path} is not a usable index: {reason}")

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise refuse(f"it gives {key!r} two different values")
            found[key] = value
        return found

    if path.stat().st_size > _MOST_BYTES:
        raise refuse(f"it has over {_MOST_BYTES:,} bytes")
    try:
        # From bytes, json finds UTF-16 and a byte-order mark by itself.
        index = json.loads(path.read_bytes(), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise refuse(f"it is not JSON ({error})") from None
    listed = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(listed, dict) or not listed:
        raise refuse('expected a "weight_map" from names to files')
    files = {}
    for name, file in listed.items():
        where = PureWindowsPath(file if isinstance(file, str) else "")  # Takes either slash.
        if not where.parts or where.anchor or ".." in where.parts or "\0" in file:
            raise refuse(f"expected a file inside its folder for {name}; found {file!r}")
        files[name] = path.parent.joinpath(*where.parts)
    for file in dict.fromkeys(files.values()):
        if not file.is_file():
            raise CheckpointError(f"{path} lists {file}, which is missing")
    return files


def deal(tensors: dict[str, Tensor], file: Path, most: int) -> dict[str, dict[str, Tensor]]:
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


def write(shards: dict[str, dict[str, Tensor]], path: Path) -> None:
    size = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    files = {name: file for file, shard in shards.items() for name in shard}
    text = json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2)
    path.write_text(text + "\n", encoding="utf-8")


def existing(file: Path) -> list[Path]:
    """What a loader would take for this model: its index first, its shards, or the one file."""
    shard = rf"{re.escape(file.stem)}-[0-9]{{5}}-of-[0-9]{{5}}{re.escape(file.suffix)}"
    names = fs.list_directory(file.parent)
    found = [name for name in (file.name + SUFFIX, file.name) if name in names]
    return [file.with_name(n) for n in (*found, *(n for n in names if re.fullmatch(shard, n)))]
