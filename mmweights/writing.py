"""The steps that put a snapshot into a draft and publish it, for any checkpoint and any group."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmweights.format import contents
from mmweights.format.manifest import checksum, pack
from mmweights.format.outline import Written
from mmweights.format.records import Header
from mmweights.group import ALONE, Group
from mmweights.ranks import shards
from mmweights.ranks.job import rank_and_world_size
from mmweights.ranks.merge import Merged, Offer
from mmweights.run import Run
from mmweights.run.beginning import Begun
from mmweights.run.jobs import Job
from mmweights.state.capture import Snapshot
from mmweights.store import fs
from mmweights.store.commit import Packed
from mmweights.tensors import folder
from mmweights.tensors.plan import Block
from mmweights.tensors.writer import TensorWriter, Timing, WriteOptions
from mmweights.transfer.fence import Fence


class Writing:
    """One rank's part in writing a checkpoint. Its public methods stand in the order of their use.

    A group of one writes all the blocks. Several ranks share them out, and write each once.
    """

    # Whether even the copy can wait until the call has returned. `plan` sets it for this rank, and
    # in a group it must then be cleared unless it holds for all.
    is_deferred: bool
    size: int  # Of the whole checkpoint. Until the files are finished, that of this rank's tensors.
    header: Header  # Set by `write_into`, and final once the files are finished.

    def __init__(self, snapshot: Snapshot, options: WriteOptions, group: Group = ALONE) -> None:
        self.snapshot = snapshot
        self.options = options
        self.cleanup = ExitStack()  # Closes the files, discards the draft and unlocks the run.
        self._group = group
        self._tensors = TensorWriter(options)
        self._rank_in_job, self._world_size = rank_and_world_size()
        self._mesh_sizes: list[int] = []  # By row, over how many ranks each tensor is placed.
        self._hashed: list[Block] = []  # Those whose digests are compared with other ranks'.
        self._merged: Merged | None = None  # On the first of several ranks.
        self._is_in_background = False
        # Ctrl-C can land just as a job starts. Whichever thread takes this first cleans up.
        self._right_to_clean_up = threading.Lock()

    def __enter__(self) -> Writing:
        self.cleanup.callback(self._tensors.close)
        return self

    def __exit__(self, *error: Any) -> None:
        if not self._is_in_background and self._right_to_clean_up.acquire(blocking=False):
            self.cleanup.__exit__(*error)

    @property
    def target(self) -> Path:
        return self._begun.target

    @property
    def fence(self) -> Fence:
        return self._tensors.fence

    def plan(self, hashes_parameters: bool = False) -> None:
        """Take the snapshot's tensors over, as blocks. No file is touched yet."""
        table = self.snapshot.table
        saved = self.snapshot.contents
        needs_digest: Callable[[Block], bool] | None = None
        if self._group.size > 1:
            self._mesh_sizes = list(map(shards.mesh_size, table.wholes))
            needs_digest = self._may_differ_between_ranks
        elif hashes_parameters:
            needs_digest = self._is_replicated_parameter
        self._tensors.capture(table, saved, needs_digest)
        self.is_deferred = self._tensors.has_cloned_early_blocks
        self.size = sum(block.size for block in self._tensors.blocks)
        if needs_digest:
            self._hashed = list(filter(needs_digest, self._tensors.blocks))
        if self._group.size == 1:
            saved = contents.saved_by(saved, self._rank_in_job, self._world_size)
        self._outline = table.outline(saved)
        table.release()

    def _may_differ_between_ranks(self, block: Block) -> bool:
        # Over a mesh of all the ranks, the placements already say which shards are replicas.
        return self._mesh_sizes[block.row] != self._group.size

    def _is_replicated_parameter(self, block: Block) -> bool:
        is_sharded = shards.is_sharded(self.snapshot.table.wholes[block.row])
        return bool(block.parameters) and not is_sharded

    def digest_of_parameters(self, model: int | None) -> int:
        """Return a hash of a model's names and values, after `plan` with `hashes_parameters`."""
        return checksum(pack([model, str(self._tensors.digests(self._hashed))]))

    def write_into(self, begun: Begun) -> None:
        self._begun = begun
        self.header = begun.header
        self.cleanup.callback(self._tensors.close)  # Before the draft is discarded.

    def copy(self) -> None:
        """Do all that must be done before training goes on. `Timing` says how much that is."""
        if not self.is_deferred:
            self._start_files()
        if self.options.timing is Timing.VISIBLE_FIRST:
            self._finish_files()
            with self._group.step("publish early"):
                if self._begun.draft and self._manifest:
                    self._begun.draft.publish_unsynced(self._manifest)

    def run_now_or_later(self, run: Run, remaining_steps: Callable[[], None]) -> Job | None:
        """Take the remaining steps. Unless the save blocks, a job does that and cleans up."""
        if self.options.timing is Timing.BLOCKING:
            remaining_steps()
            return None

        def work() -> None:
            if self._right_to_clean_up.acquire(blocking=False):
                with self.cleanup:
                    remaining_steps()

        job = run.submit(self.target.name, work)
        self._is_in_background = True
        return job

    def sync(self) -> None:
        """Copy what is left, make this rank's files durable, and build the manifest."""
        if self.is_deferred:
            self._start_files()
        if self.options.timing is not Timing.VISIBLE_FIRST:
            self._finish_files()
            return
        with self._group.step("sync"):
            if not self._begun.draft:  # `publish` syncs too, but only a file's own host can.
                for file in self._written.files:
                    fs.sync_path(self.target / file.stored)

    def publish(self) -> None:
        """Have the first rank on each disk make the checkpoint visible and durable."""
        with self._group.step("publish"):
            if self._begun.draft and self._manifest:
                self._begun.draft.publish(self._manifest)

    def retire_and_unlock(self, run: Run) -> None:
        """Have the same ranks retire what is no longer needed, and unlock the run."""
        with self._group.step("retire"), self.cleanup:
            if self._begun.draft:
                self._begun.draft.retire_expired(is_in_use=run.is_sending)

    def _start_files(self) -> None:
        """Share out the blocks, and copy those of this rank's that cannot wait."""
        positions = None
        if self._group.size > 1:
            positions = self._group.reduce_scatter("share out", self._offer, self._share_out)
        begun = self._begun
        with self._group.step("copy"):
            self._tensors.start(
                begun.path, self.header.id, begun.previous, self._group.rank, positions
            )

    def _offer(self) -> Offer:
        """Describe what this rank could write, so that the first can tell replicas from shards."""
        tensors = self._tensors
        hashed_rows = [block.row for block in self._hashed]
        digest_of_block = dict(zip(hashed_rows, tensors.digests(self._hashed)))
        digest_of_row: dict[int, Hashable] = {}
        blocks = []
        in_model_folder = set()
        for position, block in enumerate(tensors.blocks):
            digest = digest_of_block.get(block.row)
            if not self._mesh_sizes[block.row]:
                for member in block.members:
                    digest_of_row[member.row] = (digest, *member[1:])
            places = tuple((member.row, member.start) for member in block.members)
            blocks.append((places, block.size, digest))
            if block.row in tensors.folder.tensors:
                in_model_folder.add(position)
        parameters = self.snapshot.parameters
        for_first_rank = frozenset(in_model_folder)
        return Offer(
            self._rank_in_job, self._outline, parameters, digest_of_row, blocks, for_first_rank
        )

    def _share_out(self, offers: list[Offer]) -> list[set[int]]:
        self._merged = Merged(offers, self._world_size)
        if self.options.safetensors and self._merged.is_pipeline:
            raise folder.refusal("each rank holds only some of the weights")
        return self._merged.assignments

    def _finish_files(self) -> None:
        """Finish this rank's files, and have the first rank build the manifest."""

        def finish() -> tuple[Written, bool]:
            self._written = self._tensors.finish()
            return self._written, self._begun.draft is not None

        self.header, self.size, self._manifest = self._group.reduce_scatter(
            "finish the files", finish, self._build_manifest
        )

    def _build_manifest(
        self, reports: list[tuple[Written, bool]]
    ) -> list[tuple[Header, int, Packed | None]]:
        """Return the final header and size for each rank, and the manifest if it has a draft."""
        assert self._begun.draft
        header = self.snapshot.complete(self.header)
        outline = self._merged or self._outline
        manifest = outline.manifest(header, [written for written, _ in reports])
        manifest = self._begun.draft.review(manifest)
        packed = Packed.of(manifest)
        return [
            (manifest.header, packed.size, packed if has_draft else None)
            for _, has_draft in reports
        ]
