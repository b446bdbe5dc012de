"""The JSON index that lists the files of a sharded model, as transformers writes it."""

import json
from pathlib import Path, PureWindowsPath
from typing import Any

from mmweights.errors import CheckpointError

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
