"""Get a table's tensors into a draft: at the call, or with `overlap` beside the next step."""

import enum
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmweights.errors import ChangedError, join_first_few
from mmweights.format.outline import Written
from mmweights.format.records import Contents
from mmweights.store.windows import Progress
from mmweights.store.writer import Writer
from mmweights.tensors import folder, plan
from mmweights.tensors.files import Files
from mmweights.tensors.folder import ModelFolder
from mmweights.tensors.plan import Block
from mmweights.tensors.table import Table
from mmweights.transfer import clones, copies, devices, fingerprints
from mmweights.transfer.fence import Fence
from mmweights.transfer.fingerprints import Fingerprint

# These go into the names of files, so that each pass over a draft has files of its own.
_EARLY_MARK, _MAIN_MARK, _SETTLED_MARK = "e", "", "f"


class Timing(enum.Enum):
    """How much of a save is done when its call returns."""

    BLOCKING = enum.auto()  # All of it.
    BACKGROUND = enum.auto()  # The copy.
    OVERLAP = enum.auto()  # Next to nothing. The copy goes on beside the next forward pass.
    VISIBLE_FIRST = enum.auto()  # All but the syncs, so the checkpoint can be seen already.


@dataclass(frozen=True)
class WriteOptions:
    """How a snapshot is to be written."""

    io: str = "auto"
    progress: Progress | None = None
    timing: Timing = Timing.BLOCKING
    share: bool = False
    safetensors: bool = False
    added: Mapping[str, Path | bytes] = field(default_factory=dict)  # Other files, by name.


class TensorWriter:
    """Call `capture`, `start`, `finish` and `close`, in that order.

    After `start`, training may go on. After `finish`, on any thread, the files are durable.

    Only an overlapped save tells these kinds of block apart:

    - A late block is copied in `finish`, and checked against a fingerprint that is taken now.
    - An early block may change in the next forward pass. If the early blocks are small they are
      cloned now, with no wait for any GPU, and training may go on even before `start`. Otherwise
      they are copied in `start`.
    - A settled block is a late one that the last save linked, and that has not changed since. The
      optimizer's next step need not wait while its file is checked.
    """

    def __init__(self, options: WriteOptions) -> None:
        self._options = options
        self._overlaps = options.timing is Timing.OVERLAP
        self.fence = Fence()
        self._fingerprints: dict[int, Fingerprint] = {}
        self._waiting: list[Block] = []  # Those that `finish` has to copy.
        self._cleanup = ExitStack()

    def close(self) -> None:
        try:
            self._cleanup.close()
        finally:
            self.fence.open()

    def capture(
        self, table: Table, contents: Contents, needs_digest: Callable[[Block], bool] | None
    ) -> None:
        """Plan the blocks, and take their fingerprints and clones behind the devices' work."""
        model_folder = folder.plan(contents, table) if self._options.safetensors else ModelFolder()
        self.folder = replace(model_folder, added={**model_folder.added, **self._options.added})
        self._plan = plan.of(table)
        self.blocks = self._plan.blocks
        self._sources = plan.sources(self.blocks, table)
        early = {block.row: self._sources[block.row] for block in self._plan.early}
        self.has_cloned_early_blocks = self._overlaps and clones.are_possible(early)
        accelerators = devices.accelerators_of(early.values())
        accelerators.update(device for device in self._plan.late if device.type != "cpu")
        if self.has_cloned_early_blocks and not devices.may_be_filling(self._sources.values()):
            devices.follow_queued_work(accelerators)
        else:
            devices.wait_for_queued_work(accelerators)
        self._take_fingerprints(needs_digest)
        gpus = [device for device in accelerators if device.type == "cuda"]
        if self.has_cloned_early_blocks:
            # After the fingerprints, so that the clones can reuse their device memory.
            self._sources.update(clones.take(early))
            devices.hold_other_streams(gpus)
        self._wait_for_gpus = devices.mark_streams(gpus)
        if self._plan.late:
            self.fence.close()

    def _take_fingerprints(self, needs_digest: Callable[[Block], bool] | None) -> None:
        """Take those of the late blocks, and of early ones that will be compared with others."""
        sources = self._sources
        for rows in self._plan.late.values():
            taken = fingerprints.take_flat([sources[row] for row in rows])
            self._fingerprints.update(zip(rows, taken))
        compared = {}
        for block in self._plan.early:
            may_be_linked = self._options.share and block.steady and sources[block.row].is_cuda
            if may_be_linked or (needs_digest and needs_digest(block)):
                compared[block.row] = sources[block.row]
        self._fingerprints.update(fingerprints.take(compared))

    def digests(self, blocks: list[Block]) -> list[int]:
        """Return numbers that are equal for blocks with equal bytes. This waits for the GPUs."""
        self._wait_for_gpus()
        return [fingerprints.digest(self._fingerprints[block.row]) for block in blocks]

    def start(
        self,
        draft: Path,
        checkpoint_id: str,
        previous: Path | None,
        rank: int = 0,
        only: Iterable[int] | None = None,
    ) -> None:
        """Copy all that cannot wait of the blocks, or of those at `only` these positions."""
        options = self._options
        syncs = options.timing is not Timing.VISIBLE_FIRST
        writer = Writer(draft, options.io, syncs=syncs, direct=options.timing is Timing.BLOCKING)
        self._cleanup.enter_context(writer)
        model_folder = self.folder if rank == 0 else ModelFolder()
        self._files = Files(writer, checkpoint_id, rank, options.share, previous, model_folder)
        # The plan outlives this save, and carries what `_remember_linked` puts here to the next.
        self._linked_before = self._plan.linked.setdefault(draft.parent, {})
        if not (options.share and previous):
            self._linked_before.clear()
        blocks = self.blocks if only is None else [self.blocks[n] for n in sorted(only)]
        if self.has_cloned_early_blocks:
            self._waiting = blocks
            return
        self._waiting = [block for block in blocks if block.late]
        if self._waiting:
            early = [block for block in blocks if not block.late]
            self._copy(early, None, _EARLY_MARK, is_last=False)
        else:
            self._copy(blocks, options.progress)
        # A background save must not keep live tensors alive.
        self._sources = {block.row: self._sources[block.row] for block in self._waiting}

    def finish(self) -> Written:
        if self._waiting or self.has_cloned_early_blocks:
            self._copy_waiting()
        self.fence.open()
        return self._files.finish()

    def _copy_waiting(self) -> None:
        try:
            self._wait_for_gpus()
            # These will be linked again. Checking their files takes time, but no live tensor.
            settled = self._settled_rows()
            moving = [block for block in self._waiting if block.row not in settled]
            self._copy(moving, self._options.progress, is_last=False)
        finally:
            self.fence.open()
        self._copy([block for block in self._waiting if block.row in settled], None, _SETTLED_MARK)
        self._sources = {}
        late = [block for block in self._waiting if block.late]
        if changed := self._files.changed(late, self._fingerprints):
            raise ChangedError(
                f"the save to {self._files.writer.draft.parent} was dropped: "
                f"{join_first_few(changed)} "
                "changed before it was copied. After a save with overlap=True, only an optimizer's "
                "step may change parameters and optimizer state. Call wait() before any other "
                "change, or save without overlap."
            )
        self._remember_linked(late)

    def _remember_linked(self, late: list[Block]) -> None:
        """Note the digests of the late blocks that were linked, for the next save."""
        by_row = {block.row: block for block in late}
        linked = []
        for rows in self._files.rows_of_linked_files:
            # A file is linked whole or not at all, so one with an early block is never settled.
            if all(row in by_row for row in rows):
                linked += [by_row[row] for row in rows]
        self._linked_before.clear()
        for block, digest in zip(linked, self.digests(linked)):
            self._linked_before[block.row] = digest

    def _settled_rows(self) -> set[int]:
        """Return the blocks that the last save linked, unless any of them has changed since."""
        linked = self._linked_before
        now = {row: fingerprints.digest(self._fingerprints[row]) for row in linked}
        return set(linked) if now == linked else set()

    def _copy(
        self,
        blocks: list[Block],
        progress: Progress | None,
        mark: str = _MAIN_MARK,
        is_last: bool = True,
    ) -> None:
        """Link or copy some blocks. After the last come the files that hold no tensors."""
        self._wait_for_gpus()
        # Any other block is compared with the previous checkpoint byte for byte.
        out_of_reach = (b.row for b in blocks if b.late or self._sources[b.row].is_cuda)
        compared = {
            row: self._fingerprints[row] for row in out_of_reach if row in self._fingerprints
        }
        self._files.lay_out(blocks, self._sources, compared, mark)
        if is_last:
            self._files.add_the_rest()
        hash_now = self._options.timing in (Timing.BLOCKING, Timing.VISIBLE_FIRST)
        copies.write(self._files.writer, hash_now, progress, self._overlaps)
