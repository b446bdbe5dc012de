"""The arguments and the text layout that the commands share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from math import isfinite
from pathlib import Path

from mmweights.errors import CheckpointError, NoCheckpointError, printable
from mmweights.format import contents
from mmweights.format.records import Manifest
from mmweights.format.values import tensor_index
from mmweights.store import run


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return number


def step(text: str) -> int | str:
    return text if text == "best" else at_least(0)(text)


def add_filter(parser: argparse.ArgumentParser) -> None:
    summary = "only tensors whose name holds this text or matches this glob"
    parser.add_argument("--filter", default="", metavar="PATTERN", help=summary)


def matches(name: str, pattern: str) -> bool:
    return pattern in name or fnmatchcase(name, pattern)


def checkpoints(where: Path) -> list[run.Checkpoint]:
    """Oldest first, and at least one."""
    if not (found := run.locate(where)):
        raise NoCheckpointError(f"there is no mmweights checkpoint in {where}")
    return found[::-1]


def require_run(where: Path) -> None:
    if any(where in (c.path, c.manifest) for c in checkpoints(where)):
        raise CheckpointError(f"{where} is one checkpoint; pass the run directory")


def rows_by_name(manifest: Manifest) -> dict[str, int]:
    """Every name of every tensor. Rows that share a name (parts, ranks) are numbered."""
    named: dict[str, int] = {}
    seen: dict[str, int] = {}
    for index, entry in enumerate(manifest.tensors):
        seen[entry.name] = count = seen.get(entry.name, 0) + 1
        named[entry.name if count == 1 else f"{entry.name}#{count}"] = index
    for first, *others in filter(None, manifest.ties):
        if first in named:
            named.update({name: named[first] for name in others if name not in named})
    if "tree" in manifest.state:  # Under the names that open_flat gives them.
        named = {name.removeprefix("tree."): index for name, index in named.items()}
    weights = {name: tensor_index(node) for name, node in contents.weights(manifest).items()}
    known = range(len(manifest.tensors))
    return named | {name: row for name, row in weights.items() if row is not None and row in known}


def number(value: float | None) -> float | str | None:
    """JSON has no infinity and no NaN."""
    return value if value is None or isfinite(value) else str(value)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "-" if value is None else printable(str(value))


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[cell(value) for value in row] for row in rows]
    widths = [min(80, max(map(len, column))) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
