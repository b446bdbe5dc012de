"""Get a table's tensors into a draft: at the call, or with `overlap` beside the next step."""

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


@dataclass(frozen=True)
class Options:
    io: str = "auto"
    progress: Progress | None = None
    blocking: bool = True
    overlap: bool = False
    share: bool = False
    safetensors: bool = False
    added: Mapping[str, Path] = field(default_factory=dict)  # Files to go in the checkpoint.
    shows_first: bool = False  # The checkpoint appears at the call, and only its syncs come later.


class TensorWriter(ExitStack):
    """After `start`, training may go on. After `finish`, on any thread, the files are durable.

    Only `overlap` tells these kinds of block apart:

    - A late block is copied in `finish`, and checked against a fingerprint that is taken now.
    - An early block may change in the next forward pass. If the early blocks are small they are
      cloned now, and the writer `is_deferred`: it has not waited for any GPU, and training may go
      on even before `start`. Otherwise they are copied in `start`.
    - A settled block is a late one that the last save linked, and that has not changed since. The
      optimizer's next step need not wait while its file is checked.
    """

    def __init__(
        self,
        table: Table,
        contents: Contents,
        options: Options,
        needs_digest: Callable[[Block], bool] = lambda block: False,
    ) -> None:
        super().__init__()
        found = folder.plan(contents, table) if options.safetensors else ModelFolder()
        self.folder = replace(found, added={**found.added, **options.added})
        self._options, self._fence = options, Fence()
        self.callback(self._fence.open)
        self._plan = plan.of(table)
        self.blocks = self._plan.blocks
        self._sources = plan.sources(self.blocks, table)
        self._capture(needs_digest)

    def _capture(self, needs_digest: Callable[[Block], bool]) -> None:
        """Take the fingerprints and clones, behind all the work that is queued on the devices."""
        sources, options, planned = self._sources, self._options, self._plan
        early = {block.row: sources[block.row] for block in planned.early}
        self.is_deferred = options.overlap and clones.are_possible(early)
        accelerators = devices.accelerators_of(early.values())
        accelerators.update(device for device in planned.late if device.type != "cpu")
        if self.is_deferred and not devices.may_be_filling(sources.values()):
            devices.follow_queued_work(accelerators)
        else:
            devices.wait_for_queued_work(accelerators)
        self._fingerprints: dict[int, Fingerprint] = {}
        for rows in planned.late.values():
            taken = fingerprints.take_flat([sources[row] for row in rows])
            self._fingerprints.update(zip(rows, taken))
        wanted = [
            block.row
            for block in planned.early
            if needs_digest(block)
            or (options.share and block.steady and sources[block.row].is_cuda)
        ]
        self._fingerprints.update(fingerprints.take({row: early[row] for row in wanted}))
        gpus = [device for device in accelerators if device.type == "cuda"]
        if self.is_deferred:
            # After the fingerprints, so that the clones can reuse their device memory.
            sources.update(clones.take(early))
            devices.hold_other_streams(gpus)
        self._wait_for_gpus = devices.mark_streams(gpus)
        if planned.late:
            self._fence.close()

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
        options, own = self._options, ModelFolder() if rank else self.folder
        writer = Writer(draft, options.io, syncs=not options.shows_first, direct=options.blocking)
        self.enter_context(writer)
        self._files = Files(writer, checkpoint_id, rank, options.share, previous, own)
        # The plan outlives this save, and carries what `_copy_waiting` puts here to the next one.
        self._linked_before = self._plan.linked.setdefault(draft.parent, {})
        if not (options.share and previous):
            self._linked_before.clear()
        mine = self.blocks if only is None else [self.blocks[n] for n in sorted(only)]
        if self.is_deferred:
            self._waiting = mine
            return
        self._waiting = [block for block in mine if block.late]
        if self._waiting:
            early = [block for block in mine if not block.late]
            self._copy(early, None, _EARLY_MARK, is_last=False)
        else:
            self._copy(mine, options.progress)
        # A background save must not keep live tensors alive.
        self._sources = {block.row: self._sources[block.row] for block in self._waiting}

    def finish(self) -> Written:
        if self._waiting or self.is_deferred:
            self._copy_waiting()
        self._fence.open()
        return self._files.finish()

    def _copy_waiting(self) -> None:
        try:
            self._wait_for_gpus()
            # These will be linked again. Checking their files takes time, but no live tensor.
            settled = self._settled_rows()
            moving = [block for block in self._waiting if block.row not in settled]
            self._copy(moving, self._options.progress, is_last=False)
        finally:
            self._fence.open()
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
        # A file is linked whole or not at all, so one with an early block in it is never settled.
        by_row = {block.row: block for block in late}
        all_late = filter(set(by_row).issuperset, self._files.rows_of_linked_files)
        linked = [by_row[row] for rows in all_late for row in rows]
        self._linked_before.clear()
        self._linked_before.update(zip((block.row for block in linked), self.digests(linked)))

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
        options = self._options
        self._wait_for_gpus()
        # Any other block is compared with the previous checkpoint byte for byte.
        out_of_reach = (b.row for b in blocks if b.late or self._sources[b.row].is_cuda)
        compared = {
            row: self._fingerprints[row] for row in out_of_reach if row in self._fingerprints
        }
        self._files.lay_out(blocks, self._sources, compared, mark)
        if is_last:
            self._files.add_the_rest()
        hash_now = options.blocking or options.shows_first
        copies.write(self._files.writer, hash_now, progress, options.overlap)
