"""The steps of a save, the same for one process and for many ranks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmweights.errors import CheckpointError, some
from mmweights.format import manifest
from mmweights.state import merge, overlap
from mmweights.state.capture import Snapshot
from mmweights.state.team import Team, position, require_replica
from mmweights.store import background, fs
from mmweights.store.slot import RunSlot, Slot
from mmweights.store.windows import Progress
from mmweights.store.writer import Writer
from mmweights.tensors.files import Files
from mmweights.tensors.table import Block
from mmweights.transfer import copies, staging, sums


@dataclass(frozen=True)
class Options:
    blocking: bool = True
    overlap: bool = False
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
        self.cleanup, self.fence = ExitStack(), overlap.Fence()
        self.cleanup.callback(self.fence.open)
        self.late: list[tuple[Block, sums.Sum]] = []

    def offer(self, snapshot: Snapshot) -> merge.Offer:
        self.snapshot, self.blocks = snapshot, snapshot.table.blocks()
        staging.wait_for_devices(block.source for block in self.blocks)
        late = {}
        for n, block in enumerate(self.blocks) if snapshot.late else ():
            steady = all(member.row in snapshot.late for member in block.members)
            if steady and (raw := sums.as_bytes(block.source)) is not None:
                self.blocks[n], late[n] = block._replace(source=raw), raw
        self.sums = dict(zip(late, sums.take([*late.values()])))
        return merge.offer(snapshot, self.blocks, self.sums, position()[0], self.team.size)

    def plan(
        self, offers: list[tuple[Any, merge.Offer]], claim: Callable[[Snapshot], Slot]
    ) -> list[Any]:
        """On the first rank: take the lock, make the draft, and deal out the blocks."""
        if len(asked := {agreed for agreed, _ in offers}) > 1:
            raise CheckpointError(
                f"the ranks called save_flat with different (step, blocking, overlap): {asked}"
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
        """Get the live bytes into the page cache, but for those that can wait."""
        options = self.options
        if self.team.rank and not fs.wait_for_directory(self.directory / draft):
            raise CheckpointError(
                f"{self.directory} is not shared: this rank cannot see what the first rank wrote "
                "there. Save to a directory that all ranks share."
            )
        writer = self.cleanup.enter_context(Writer(self.directory / draft, options.io))
        previous = previous and self.directory / previous
        self.files = Files(writer, checkpoint_id, self.team.rank, options.share, previous)
        mine = [(n, block) for n, block in enumerate(self.blocks) if duty is None or n in duty]
        self.late = [(block, self.sums[n]) for n, block in mine if n in self.sums]
        self.files.lay_out([b for n, b in mine if n not in self.sums], "e" if self.late else "")
        if self.late:
            copies.write_overlapped(writer, None)
            self.fence.close()
        else:
            copies.write(writer, options.blocking, options.progress)
        del self.snapshot, self.blocks

    def copy_late(self) -> None:
        late, self.late = self.late, []
        try:
            self.files.lay_out([block for block, _ in late])
            copies.write_overlapped(self.files.writer, self.options.progress)
        finally:
            self.fence.open()
        if changed := self.files.changed(late):
            raise CheckpointError(
                f"the save to {self.directory} was dropped: {some(changed)} changed before it was "
                "copied. After a save with overlap=True, only an optimizer's step may change "
                "parameters and optimizer state. Call wait() before any other change, or save "
                "without overlap."
            )

    def finish(self) -> None:
        def commit(written: list[merge.Written]) -> list[None]:
            self.slot.commit(manifest.encode(self.merged.manifest(self.slot.header, written)))
            self.slot.close()
            return [None] * len(written)

        def written() -> merge.Written:
            if self.late:
                self.copy_late()
            return self.files.finish(), self.files.shards

        with self.cleanup:
            self.team.exchange(written, commit)
