"""The arguments and the text layout that the commands share."""

import argparse
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from math import isfinite
from pathlib import Path
from time import gmtime, strftime
from typing import TypeVar

from mmweights import arguments
from mmweights.errors import NoCheckpointError, UnreadableError, printable
from mmweights.format import contents, lightning
from mmweights.format.records import MANIFEST, Manifest
from mmweights.format.side_files import TRAINER_STATE
from mmweights.format.values import tensor_row
from mmweights.run import Run
from mmweights.run.opened import Opened
from mmweights.store.checkpoint import Checkpoint
from mmweights.store.reader import Reader
from mmweights.store.url import Location

T = TypeVar("T")


def checked(check: Callable[[str], T]) -> Callable[[str], T]:
    """Return an argument type that shows the check's own message."""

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


def require_checkpoints(run: Run) -> list[Checkpoint]:
    """Return a run's checkpoints, or else those in a folder such as Lightning's, newest first."""
    checkpoints = run.checkpoints() or run.trees()
    if not checkpoints:
        raise NoCheckpointError(f"there is no mmweights checkpoint in {run.path}")
    return checkpoints


def step_of(run: Run, checkpoint: Checkpoint) -> int:
    """Return a checkpoint's step. One of Lightning's has it in its contents."""
    if checkpoint.header and checkpoint.header.step is None:
        with suppress(UnreadableError), run.read(checkpoint) as reader:
            return lightning.step_of(reader.manifest) or 0
    return checkpoint.step


def open_and_check(
    location: Location, step: int | str | None, check: Callable[[Reader], T]
) -> Opened[T]:
    """Open a checkpoint in any format. Torch is imported only for one that is not ours."""
    run = Run(location)
    if is_only_ours(run):
        return run.open(step, check, takes_nan=True)
    from mmweights.sources import foreign

    return foreign.file_or_run(run, step).open(step, check, takes_nan=True)


def is_only_ours(run: Run) -> bool:
    """Return True if a path surely has nothing in another format. This does not need torch."""
    path = run.path
    if not isinstance(path, Path) or path.name == MANIFEST:
        return True
    if not path.is_dir() or not run.checkpoints(step=None):
        return False
    # A stock Trainer may have added its own steps to a run, or saved one over ours.
    folders = [state.parent for state in path.glob(f"checkpoint-*/{TRAINER_STATE}")]
    return not any(map(_may_be_stock, folders)) and not (path / "optimizer.pt").exists()


def _may_be_stock(folder: Path) -> bool:
    manifest = folder / MANIFEST
    if not manifest.exists() or (folder / "optimizer.pt").exists():
        return True
    return (folder / TRAINER_STATE).stat().st_mtime_ns > manifest.stat().st_mtime_ns


def roles(manifest: Manifest) -> list[str | None]:
    """Return, for each row, whether it is the model's, the optimizer's or extra."""
    if lightning.is_lightnings(manifest):  # An older plugin put all in the model's files.
        return [lightning.role_of(info.name.removeprefix("tree.")) for info in manifest.tensors]
    files = manifest.files
    return [files[info.shards[0].file].role if info.shards else None for info in manifest.tensors]


def rows_by_name(manifest: Manifest) -> dict[str, int]:
    """Return every name of every tensor. Rows that share a name (parts, ranks) are numbered."""
    rows: dict[str, int] = {}
    counts: Counter[str] = Counter()
    for row, info in enumerate(manifest.tensors):
        counts[info.name] += 1
        is_first = counts[info.name] == 1
        rows[info.name if is_first else f"{info.name}#{counts[info.name]}"] = row
    for tie in manifest.ties:
        if tie and tie[0] in rows:
            for name in tie[1:]:
                rows.setdefault(name, rows[tie[0]])
    if manifest.contents.is_tree:  # Under the names that open_flat gives them.
        rows = {name.removeprefix("tree."): row for name, row in rows.items()}
    for name, node in contents.weights(manifest.contents).items():
        weight_row = tensor_row(node)
        if weight_row is not None and weight_row in range(len(manifest.tensors)):
            rows[name] = weight_row
    return rows


def timestamp(seconds: float) -> str:
    return strftime("%Y-%m-%dT%H:%M:%SZ", gmtime(seconds))


def number(value: float | None) -> float | str | None:
    """Return a number for JSON, where infinity and NaN have to be text."""
    return value if value is None or isfinite(value) else str(value)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "-" if value is None else printable(str(value))


def table(rows: Iterable[Sequence[object]]) -> str:
    """Return rows as lines of text, with their columns lined up."""
    cells = [[cell(value) for value in row] for row in rows]
    widths = [min(80, max(map(len, column))) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
