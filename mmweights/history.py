"""checkpoints: list a run. This needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.run import Run
from mmweights.store.checkpoint import not_replaced, not_rolled_back


@dataclass(frozen=True)
class Listed:
    """One checkpoint of a run."""

    step: int
    path: Path | str  # A str is a URL.
    metric: float | None
    time: float  # Seconds since 1970.


def checkpoints(path: StrPath) -> list[Listed]:
    """Return the checkpoints of a run, in a directory or at a URL, oldest first."""
    run = Run(arguments.to_location(path))
    run.join()
    listed = []
    for checkpoint in reversed(not_replaced(not_rolled_back(run.checkpoints()))):
        if header := checkpoint.header:
            listed.append(Listed(checkpoint.step, checkpoint.location, header.metric, header.time))
    return listed
