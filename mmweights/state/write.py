"""The steps of a save, the same for one process and for many ranks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmweights.errors import CheckpointError
from mmweights.format import manifest
from mmweights.state import merge
from mmweights.state.capture import Snapshot
from mmweights.state.team import Team, position, require_replica
from mmweights.store import background, fs
from mmweights.store.slot import RunSlot, Slot
from mmweights.store.windows import Progress
from mmweights.store.writer import Writer
from mmweights.tensors import staging
from mmweights.tensors.files import Files


@dataclass(frozen=True)
class Options:
    blocking: bool = True
    share: bool = False
    io: str = "auto"
    progress: Progress | None = None


def write(
    directory: Path,
    capture: Callable[[], Snapshot],
    claim: Callable[[Snapshot], Slot],
    options: Options,
    team: Team | None = None,
    agreed: Any = None,
) -> tuple[str, int | None, background.Job | None]:
    """Save into `directory`. Return the checkpoint's name, its step, and the job that finishes it.

    `agreed` must be the same on every rank.
    """
    background.finish_at_exit()
    save = _Save(directory, options, team or Team())
    with ExitStack() as cleanup:
        cleanup.push(save.cleanup)
        plan = save.team.exchange(
            lambda: (agreed, save.offer(capture())), lambda o: save.plan(o, claim)
        )
        name, header, draft, *work = plan
        if draft is None:
            return name, header.step, None
        save.team.each(lambda: save.copy(header.id, draft, *work))
        if options.blocking:
            save.finish()
            return name, header.step, None
        job = background.Job(directory, save.finish)
        cleanup.pop_all()
        return name, header.step, job


class _Save:
    def __init__(self, directory: Path, options: Options, team: Team) -> None:
        self.directory, self.options, self.team = directory, options, team
        self.cleanup = ExitStack()

    def offer(self, snapshot: Snapshot) -> merge.Offer:
        self.snapshot, self.blocks = snapshot, snapshot.table.blocks()
        staging.settle(block.source for block in self.blocks)
        return merge.offer(snapshot, self.blocks, position()[0], self.team.size)

    def plan(
        self, offers: list[tuple[Any, merge.Offer]], claim: Callable[[Snapshot], Slot]
    ) -> list[Any]:
        """On the first rank: take the lock, make the draft, and deal out the blocks."""
        if len(asked := {agreed for agreed, _ in offers}) > 1:
            raise CheckpointError(
                f"the ranks called save_flat with different (step, blocking): {asked}"
            )
        self.merged = merge.Merged([offer for _, offer in offers], position()[1])
        self.slot = slot = claim(self.snapshot)
        self.cleanup.callback(slot.close)
        if isinstance(slot, RunSlot) and (writer := slot.request.writer):
            require_replica(self.directory, writer, slot.request.step, merge.sample(self.snapshot))
        slot.begin()
        draft = slot.draft and slot.draft.name
        previous = slot.previous and slot.previous.relative_to(self.directory)
        return [
            (slot.target.name, slot.header, draft, previous, duty) for duty in self.merged.duties
        ]

    def copy(
        self, checkpoint_id: str, draft: str, previous: Path | None, duty: set[int] | None
    ) -> None:
        """Get the live bytes into the page cache, and let go of everything live."""
        options = self.options
        if self.team.rank and not fs.wait_for_directory(self.directory / draft):
            raise CheckpointError(
                f"{self.directory} is not shared: this rank cannot see what the first rank wrote "
                "there. Save to a directory that all ranks share."
            )
        writer = self.cleanup.enter_context(Writer(self.directory / draft, options.io))
        self.files = Files(writer, checkpoint_id, self.team.rank)
        blocks = [block for n, block in enumerate(self.blocks) if duty is None or n in duty]
        self.files.lay_out(
            self.snapshot.table, blocks, options.share, previous and self.directory / previous
        )
        writer.write(hurry=not options.blocking, progress=options.progress)
        del self.snapshot, self.blocks

    def finish(self) -> None:
        def commit(written: list[merge.Written]) -> list[None]:
            self.slot.commit(manifest.encode(self.merged.manifest(self.slot.header, written)))
            self.slot.close()
            return [None] * len(written)

        with self.cleanup:
            self.team.exchange(lambda: (self.files.finish(), self.files.shards), commit)
