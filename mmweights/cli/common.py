"""The arguments and the text layout that the commands share."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from math import isfinite
from pathlib import Path
from typing import TypeVar

from mmweights import arguments
from mmweights.errors import NoCheckpointError, UnreadableError, printable
from mmweights.format import contents, lightning
from mmweights.format.records import Manifest
from mmweights.format.values import tensor_row
from mmweights.mirror import fetch
from mmweights.store import listing
from mmweights.store.opening import open_first
from mmweights.store.reader import Reader
from mmweights.store.url import Location, Url

T = TypeVar("T")


def checked(check: Callable[[str], T]) -> Callable[[str], T]:
    """An argument type that shows the check's own message."""

    def parse(text: str) -> T:
        try:
            return check(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def at_least(least: int) -> Callable[[str], int]:
    return checked(lambda text: arguments.whole_number(int(text), "it", least))


path = checked(lambda text: arguments.to_location(text or "."))
step = checked(lambda text: arguments.wanted_step(text if text.isalpha() else int(text)))


def add_filter(parser: argparse.ArgumentParser) -> None:
    summary = "only tensors whose name holds this text or matches this glob"
    parser.add_argument("--filter", default="", metavar="PATTERN", help=summary)


def matches(name: str, pattern: str) -> bool:
    return pattern in name or fnmatchcase(name, pattern)


def locate(where: Location) -> list[listing.Checkpoint]:
    """A run's checkpoints, or else those that stand alone in a folder, as Lightning's do."""
    return fetch.locate(where) or (listing.trees(where) if isinstance(where, Path) else [])


def step_of(checkpoint: listing.Checkpoint) -> int:
    with suppress(UnreadableError):
        if checkpoint.header and checkpoint.header.step is None:
            with fetch.open_checkpoint(checkpoint) as reader:
                return lightning.step_of(reader.manifest) or 0
    return checkpoint.step


def role_of(manifest: Manifest) -> Callable[[int], str | None]:
    """Of a row. The files of 0.1.0's Lightning plugin all have the model's."""
    is_lightnings = lightning.is_lightnings(manifest)

    def role(row: int) -> str | None:
        info = manifest.tensors[row]
        if is_lightnings:
            return lightning.role_of(info.name.removeprefix("tree."))
        return next((manifest.files[shard.file].role for shard in info.shards), None)

    return role


def checkpoints(where: Location) -> list[listing.Checkpoint]:
    """Oldest first, and at least one."""
    if not (found := locate(where)):
        raise NoCheckpointError(f"there is no mmweights checkpoint in {where}")
    return found[::-1]


def is_complete(checkpoint: listing.Checkpoint) -> bool:
    """Whether the manifest reads and the files have their sizes. `verify` reads their bytes."""
    try:
        with fetch.open_checkpoint(checkpoint) as reader:
            for index in range(len(reader.manifest.files)):
                reader.file(index)
    except UnreadableError:
        return False
    return True


def open_any(
    where: Location, step: int | str | None, attempt: Callable[[Reader], T]
) -> tuple[Reader, T]:
    """Other formats need torch, which is not imported for a checkpoint of ours."""
    is_run = isinstance(where, Path) and where.is_dir() and listing.locate(where, None)
    if isinstance(where, Url) or is_run or listing.is_ours(where.name):
        return open_first(where, step, attempt, fetch.open_checkpoint, fetch.locate, takes_nan=True)
    from mmweights.sources import foreign

    return foreign.open_any(where, step, attempt, takes_nan=True)


def rows_by_name(manifest: Manifest) -> dict[str, int]:
    """Every name of every tensor. Rows that share a name (parts, ranks) are numbered."""
    named: dict[str, int] = {}
    seen: dict[str, int] = {}
    for row, info in enumerate(manifest.tensors):
        seen[info.name] = count = seen.get(info.name, 0) + 1
        named[info.name if count == 1 else f"{info.name}#{count}"] = row
    for first, *others in filter(None, manifest.ties):
        if first in named:
            named.update({name: named[first] for name in others if name not in named})
    if manifest.contents.is_tree:  # Under the names that open_flat gives them.
        named = {name.removeprefix("tree."): row for name, row in named.items()}
    weights = {name: tensor_row(node) for name, node in contents.weights(manifest.contents).items()}
    known = range(len(manifest.tensors))
    return named | {name: row for name, row in weights.items() if row is not None and row in known}


def number(value: float | None) -> float | str | None:
    """JSON has no infinity and no NaN."""
    return value if value is None or isfinite(value) else str(value)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "-" if value is None else printable(str(value))


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[cell(value) for value in row] for row in rows]
    widths = [min(80, max(map(len, column))) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
