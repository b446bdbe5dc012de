"""Get a table's tensors into a draft: at the call, or with `overlap` beside the next step."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmweights.errors import ChangedError, some
from mmweights.format.outline import Written
from mmweights.format.records import Contents
from mmweights.store.windows import Progress
from mmweights.store.writer import Writer
from mmweights.tensors import folder
from mmweights.tensors.files import Files
from mmweights.tensors.folder import ModelFolder
from mmweights.tensors.table import Table
from mmweights.transfer import copies, pieces, staging, sums
from mmweights.transfer.fence import Fence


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
    """After `start`, training may go on. After `finish`, on any thread, the files are durable."""

    def __init__(self, table: Table, contents: Contents, options: Options) -> None:
        super().__init__()
        found = folder.plan(contents, table) if options.safetensors else ModelFolder()
        self.folder = replace(found, added={**found.added, **options.added})
        self.blocks, self._options, self._fence = table.blocks(), options, Fence()
        self.callback(self._fence.open)
        staging.wait_for_devices(block.source for block in self.blocks)
        late = {}
        for n, block in enumerate(self.blocks) if options.overlap else ():
            can_wait = all(table.tensors[member.row].late for member in block.members)
            if can_wait and (raw := sums.as_bytes(block.source)) is not None:
                self.blocks[n], late[n] = block._replace(source=raw), raw
        self._sums = dict(zip(late, sums.take([*late.values()])))

    def digest(self, n: int) -> int:
        """Equal for blocks with equal bytes."""
        return self._sums[n].digest() if n in self._sums else pieces.digest(self.blocks[n].source)

    def start(
        self,
        draft: Path,
        checkpoint_id: str,
        previous: Path | None,
        rank: int = 0,
        only: set[int] | None = None,
    ) -> None:
        """Copy all that cannot wait of the blocks, or of `only` some, into the page cache."""
        options, own = self._options, ModelFolder() if rank else self.folder
        writer = self.enter_context(Writer(draft, options.io, syncs=not options.shows_first))
        self._files = Files(writer, checkpoint_id, rank, options.share, previous, own)
        mine = [(n, block) for n, block in enumerate(self.blocks) if only is None or n in only]
        self.blocks = []  # A background save must not keep live tensors alive.
        self._late = [(block, self._sums[n]) for n, block in mine if n in self._sums]
        self._files.lay_out([b for n, b in mine if n not in self._sums], "e" if self._late else "")
        if self._late:
            copies.write_overlapped(writer, None)
            self._fence.close()
        else:
            self._files.add_the_rest()
            copies.write(writer, options.blocking or options.shows_first, options.progress)

    def finish(self) -> Written:
        if self._late and (changed := self._copy_late()):
            raise ChangedError(
                f"the save to {self._files.writer.draft.parent} was dropped: {some(changed)} "
                "changed before it was copied. After a save with overlap=True, only an optimizer's "
                "step may change parameters and optimizer state. Call wait() before any other "
                "change, or save without overlap."
            )
        return self._files.finish()

    def _copy_late(self) -> list[str]:
        late, self._late = self._late, []
        try:
            self._files.lay_out([block for block, _ in late])
            self._files.add_the_rest()
            copies.write_overlapped(self._files.writer, self._options.progress)
        finally:
            self._fence.open()
        return self._files.changed(late)
