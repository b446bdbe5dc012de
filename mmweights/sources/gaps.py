"""Say what a load wants that another trainer's folder lacks, and what it leaves unused there."""

from dataclasses import dataclass, field
from pathlib import Path

from mmweights.errors import join_first_few
from mmweights.sources.converted import kind_of_key, kind_of_object
from mmweights.state.decode import Decoded
from mmweights.state.live import Live


@dataclass
class Gaps:
    """What to tell the caller of one load."""

    missing: list[str] = field(default_factory=list)  # Lines to add to a refusal.
    warnings: list[str] = field(default_factory=list)  # For a load that is not refused.

    def find(self, folder: Path, contents: Decoded, live: Live) -> None:
        wanted = set(map(kind_of_object, live.objects.values()))
        if live.optimizers:
            wanted.add("optimizer")
        self.missing += [
            f"{folder / file} is missing."
            for kind, file in contents.absent.items()
            if kind in wanted
        ]
        if not live.optimizers:
            return
        if file := contents.absent.get("generators"):
            self.warnings.append(f"The generators were not restored: {folder / file} is missing.")
        # The load itself refuses to leave out a scheduler or a scaler.
        others = [k for k in contents.extra if kind_of_key(k) not in (None, "scheduler", "scaler")]
        unused = [key for key in others if key not in live.objects]
        if unused:
            self.warnings.append(
                f"{folder} holds state for {join_first_few(unused)}, which was not passed in extra "
                "and so starts afresh. That state is in the result's .extra."
            )
