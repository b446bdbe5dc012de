"""checkpoints: list a run. This needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.mirror import fetch


@dataclass(frozen=True)
class Listed:
    step: int
    path: Path | str  # A str is a URL.
    metric: float | None
    time: float  # Seconds since 1970.


def checkpoints(path: StrPath) -> list[Listed]:
    """The checkpoints of a run, in a directory or at a URL, oldest first."""
    found = reversed(fetch.locate(arguments.to_source(path)))
    return [Listed(c.step, c.location, c.header.metric, c.header.time) for c in found if c.header]
