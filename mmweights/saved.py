"""What a save returns: where its checkpoint is, how to wait for it, and what it cost."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from mmweights.run.jobs import Job
from mmweights.run.uploads import Ticket
from mmweights.transfer.fence import Fence


@dataclass
class Costs:
    """The size of one save and the times of its stages, noted as they become known."""

    began: float = field(default_factory=time.perf_counter)
    returned: float = 0.0
    durable: float | None = None
    size: int = 0
    fence: Fence = field(default_factory=Fence)  # Where optimizers wait for an overlapped copy.


@dataclass(frozen=True)
class Saved:
    """A checkpoint that is durable, or will be once `wait` returns. Its figures are final then."""

    path: Path
    step: int
    _costs: Costs = field(repr=False, compare=False)
    _job: Job | None = field(default=None, repr=False, compare=False)
    _ticket: Ticket | None = field(default=None, repr=False, compare=False)

    @property
    def bytes(self) -> int:
        """The size of the checkpoint's data files, of all ranks together."""
        return self._costs.size

    @property
    def pause(self) -> float:
        """The seconds that the loop was held: by the call, and by a step that awaited its copy."""
        costs = self._costs
        return costs.returned - costs.began + costs.fence.seconds_waited

    @property
    def seconds(self) -> float:
        """The time from the call until the checkpoint was durable on the local disk."""
        costs = self._costs
        end = costs.durable or time.perf_counter()
        return max(end - costs.began, self.pause)

    def wait(self) -> None:
        """Wait until the checkpoint is on disk and in the mirror. If not, every call raises."""
        if self._job:
            self._job.wait()
        if self._ticket:
            self._ticket.wait()
