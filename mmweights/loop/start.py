"""What a run starts from while it has no checkpoint of its own."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from mmweights import arguments
from mmweights.errors import CheckpointError
from mmweights.group import Group
from mmweights.run import Run
from mmweights.state.names import Rename, renamer


class Start(NamedTuple):
    """A Checkpointer's `start_from` and `rename`, checked."""

    source: Run
    rename: Rename

    @staticmethod
    def of(start_from: Any, rename: Any, run: Run, io: str) -> "Start | None":
        if start_from is None:
            if rename is not None:
                raise ValueError("rename applies to start_from, which was not given")
            return None
        location = arguments.to_location(start_from)
        if isinstance(location, Path):
            location = location.absolute()  # In case of a chdir.
        if _real(location) in (_real(run.path), _real(run.mirror)):
            raise ValueError(
                "start_from is never written to, so it cannot be the run or its mirror; both are "
                f"{location}. To resume a run, leave start_from out."
            )
        return Start(Run(location, io=io), renamer(rename))

    def is_due(self, run: Run, group: Group) -> bool:
        """Return whether the run is empty, here and in its mirror. If so, the source must exist."""

        def look() -> bool:
            if run.checkpoints(step=None):
                return False
            path = self.source.path
            if isinstance(path, Path) and not path.exists():
                raise CheckpointError(f"start_from is {path}, which does not exist")
            return True

        return group.broadcast("look for a checkpoint", look)


def _real(location: object) -> object:
    return os.path.realpath(location) if isinstance(location, Path) else location
