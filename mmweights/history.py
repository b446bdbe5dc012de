"""checkpoints: list a run. This needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.store.mirror import fetch
from mmweights.store.run import wait_for_saves


@dataclass(frozen=True)
class Listed:
    step: int
    path: Path | str  # A str is a URL.
    metric: float | None
    time: float  # Seconds since 1970.


def checkpoints(path: StrPath) -> list[Listed]:
    """The checkpoints of a run, in a directory or at a URL, oldest first."""
    if isinstance(run := arguments.to_location(path), Path):
        wait_for_saves(run)
    found = reversed(fetch.locate(run))
    return [Listed(c.step, c.location, c.header.metric, c.header.time) for c in found if c.header]
