"""Read the JSON index that lists the files of a sharded model, as transformers writes it."""

import json
from pathlib import Path, PurePath
from typing import Any

from mmweights.errors import CheckpointError, DamageError

_MAX_BYTES = 256 << 20


def read(path: Path) -> dict[str, Path]:
    """Return the file that holds each weight. All of them exist, inside the index's folder."""
    files = {}
    for name, file in _read_weight_map(path).items():
        if not stays_inside(file):
            raise _unusable(path, f"expected a file inside its folder for {name}; found {file!r}")
        files[name] = path.parent / file
    for file in dict.fromkeys(files.values()):
        if not file.is_file():
            raise DamageError(f"{path} lists {file}, which is missing")
    return files


def _read_weight_map(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise _unusable(path, f"it has over {_MAX_BYTES:,} bytes")
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _unusable(path, f"it is not JSON ({error})") from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise _unusable(path, 'expected a "weight_map" from names to files')
    return weight_map


def stays_inside(file: Any) -> bool:
    """Return whether a value is a relative path that does not lead out of its folder."""
    if not isinstance(file, str) or "\0" in file:
        return False
    path = PurePath(file)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def _unusable(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is not a usable index: {reason}")
