"""The steps of a save, and of finding a checkpoint, when several ranks make the call together."""

import os
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, cast

from mmweights.errors import CheckpointError, warn_of_divergence
from mmweights.format.outline import Written
from mmweights.format.records import Header
from mmweights.mirror.upload import Upload, Uploads
from mmweights.ranks import shards
from mmweights.ranks.channel import Channel, job_cache, position, together
from mmweights.ranks.merge import Merged, Offer
from mmweights.state.capture import Snapshot
from mmweights.store import fs, listing
from mmweights.store.admission import Claim
from mmweights.store.commit import Packed, new_id
from mmweights.store.draft import Request, StepDraft
from mmweights.store.opening import Find
from mmweights.store.run import Job, Run
from mmweights.store.url import Location
from mmweights.tensors import folder
from mmweights.tensors.plan import Block
from mmweights.tensors.writer import Options, TensorWriter


def save(
    channel: Channel,
    run: Path,
    snapshot: Snapshot,
    request: Request,
    options: Options,
    then: Callable[[], object],
) -> tuple[str, Header, Job | None, Uploads | None]:
    """Return the checkpoint's name and header, the job that finishes it, and who mirrors it."""
    with ExitStack() as cleanup:
        saving = _RankSave(channel, run, request, options)
        cleanup.push(saving.draft)
        saving.capture(snapshot)
        cleanup.push(saving.tensors)
        saving.agree()
        saving.begin()
        if not saving.is_deferred:
            saving.copy()
        if options.shows_first:
            saving.show_first()
        job = saving.draft.run.do(partial(saving.finish, then), options.blocking)
        cleanup.pop_all()
    return saving.name, saving.header, job, saving.uploads


class _RankSave:
    """One rank's part in a save. All ranks take its steps in the same order."""

    def __init__(self, channel: Channel, run: Path, request: Request, options: Options) -> None:
        self._channel, self._run, self._request, self._options = channel, run, request, options
        # Only the first rank on each disk, its leader, begins the draft and commits it.
        self.draft = StepDraft(run)
        self._leader = _first_on_this_disk(channel, run) if request.mirror else 0
        self.uploads = _uploads(channel, run, request.mirror) if request.mirror else None

    def capture(self, snapshot: Snapshot) -> None:
        """Hand the snapshot's tensors to a writer."""
        meshes = list(map(shards.mesh_size, snapshot.table.wholes))

        def may_differ(block: Block) -> bool:
            # Over a mesh of all the ranks, the placements already say which shards are replicas.
            return meshes[block.row] != self._channel.size

        with ExitStack() as unless_all_succeed:
            with together(self._channel):
                self.tensors = TensorWriter(
                    snapshot.table, snapshot.contents, self._options, may_differ
                )
                unless_all_succeed.push(self.tensors)
            unless_all_succeed.pop_all()
        self._meshes, self._compared = meshes, list(filter(may_differ, self.tensors.blocks))
        self._snapshot = snapshot
        self._outline = snapshot.table.outline(snapshot.contents)
        self._rank, self._world = position()
        snapshot.table.release()

    def agree(self) -> None:
        """Compare the ranks' arguments, and have the first rank admit the step."""
        request, options = self._request, self._options

        def admit(offers: list[tuple[Any, bool]]) -> list[Any]:
            if len(asked := {call for call, _ in offers}) > 1:
                raise CheckpointError(
                    "the ranks called save_flat with different (step, blocking, overlap, mirror): "
                    f"{asked}"
                )
            self.draft.begin(request, self.draft.look(request.step))
            is_deferred = all(own for _, own in offers)
            # The others get the metric with the manifest. It may still be on a GPU.
            shared = (
                replace(request, metric=None, claim=Claim()),
                replace(self.draft.header, metric=None),
            )
            return [(*shared, is_deferred)] * len(offers)

        call = request.step, options.blocking, options.overlap, request.mirror
        answer = self._channel.exchange(lambda: (call, self.tensors.is_deferred), admit)
        self._request, self.header, self.is_deferred = answer
        self._snapshot.lineage.add(self.header.id)

    def begin(self) -> None:
        """Have each disk's leader make its draft, and tell the other ranks there where it is."""
        channel, draft, run = self._channel, self.draft, self._run

        def report() -> tuple[int, Any]:
            if channel.rank != self._leader:
                return self._leader, None
            if self._leader:
                draft.follow(self._request, self.header)
            previous = draft.previous and draft.previous.relative_to(run)
            return self._leader, (draft.target.name, draft.path.name, previous)

        def draft_of_each_leader(reports: list[tuple[int, Any]]) -> list[Any]:
            return [reports[leader][1] for leader, _ in reports]

        self.name, hidden, previous = channel.exchange(report, draft_of_each_leader)
        self._path, self._previous = run / hidden, previous and run / previous
        with together(channel):
            if channel.rank != self._leader and not fs.wait_for_directory(self._path):
                raise CheckpointError(
                    f"{run} is not shared: this rank cannot see what the first rank wrote there. "
                    "Save to a directory that all ranks share, or pass mirror=."
                )

    def copy(self) -> None:
        """Share out the blocks, and copy those of this rank's that cannot wait."""

        def share_out(offers: list[Offer]) -> list[set[int]]:
            self._merged = Merged(offers, self._world)
            if self._options.safetensors and self._merged.is_pipeline:
                raise folder.refusal("each rank holds only some of the weights")
            return self._merged.assignments

        mine = self._channel.exchange(self._offer, share_out)
        with together(self._channel):
            self.tensors.start(self._path, self.header.id, self._previous, self._channel.rank, mine)

    def _offer(self) -> Offer:
        tensors, compared = self.tensors, self._compared
        by_row = dict(zip((block.row for block in compared), tensors.digests(compared)))
        digests: dict[int, Hashable] = {}
        blocks = []
        for block in tensors.blocks:
            digest = by_row.get(block.row)
            if not self._meshes[block.row]:
                digests.update({member.row: (digest, *member[1:]) for member in block.members})
            blocks.append((tuple((m.row, m.start) for m in block.members), block.size, digest))
        in_folder = (n for n, b in enumerate(tensors.blocks) if b.row in tensors.folder.tensors)
        claimed = frozenset(in_folder)
        return Offer(self._rank, self._outline, self._snapshot.parameters, digests, blocks, claimed)

    def _join(self) -> None:
        """Finish this rank's files, and have the first rank build the manifest for each leader."""

        def report() -> tuple[bool, Written]:
            self._written = self.tensors.finish()
            return self._channel.rank == self._leader, self._written

        def build(reports: list[tuple[bool, Written]]) -> list[tuple[Header, Packed | None]]:
            header = self._snapshot.complete(self.draft.header)
            whole = self._merged.manifest(header, [written for _, written in reports])
            whole = self.draft.review(whole)
            packed = Packed.of(whole)
            return [(whole.header, packed if leads else None) for leads, _ in reports]

        self.header, self._packed = self._channel.exchange(report, build)

    def show_first(self) -> None:
        self._join()
        with together(self._channel):
            if self._packed:
                self.draft.show_first(self._packed)

    def finish(self, then: Callable[[], object]) -> None:
        """Make the checkpoint durable, now or in the background, and send it to the mirror."""
        target, request = self._run / self.name, self._request
        with self.draft, self.tensors:
            if self.is_deferred:
                self.copy()
            if self._options.shows_first:
                with together(self._channel):  # Only a file's own host can sync it.
                    for file in self._written.files:
                        fs.sync_path(target / file.stored)
            else:
                self._join()
            with together(self._channel), self.draft:
                if self._packed:
                    self.draft.commit(self._packed)
                    then()
        if self.uploads:
            files = self._written.files
            self.uploads.add(Upload(target, self.header, files, request.policy, request.overwrite))
        if not self.header.finite:
            warn_of_divergence(target, request.mirror)


def _first_on_this_disk(channel: Channel, run: Path) -> int:
    """Each rank leaves a mark in its run, and looks for the others'."""
    if (key := ("disk", channel.ranks, run)) not in job_cache():
        token = channel.exchange(new_id, lambda tokens: tokens[:1] * len(tokens))
        marks = [f".rank-{token}-{rank}" for rank in range(channel.size)]
        try:
            with together(channel):
                os.makedirs(run / marks[channel.rank])
            with together(channel):
                fs.wait_for_directory(run / marks[0], 1.0)
                seen = set(fs.list_directory(run))
                job_cache()[key] = next(rank for rank, mark in enumerate(marks) if mark in seen)
        finally:
            with suppress(OSError):
                fs.remove_directory(run / marks[channel.rank])
    return int(job_cache()[key])


def _uploads(channel: Channel, run: Path, mirror: Location) -> Uploads:
    """On a channel of their own, where a rank may wait long for a slower one."""
    if (key := ("uploads", channel.ranks, run, mirror)) not in job_cache():
        number = sum(isinstance(known, tuple) and known[:2] == key[:2] for known in job_cache())
        own = channel.beside(f"mirror{number}", timedelta(days=1))
        job_cache()[key] = Uploads.of(Run.at(run), mirror, own.exchange)
    return cast(Uploads, job_cache()[key]).for_a_save()


def untaken(channel: Channel, left: set[str]) -> list[str]:
    """The names that every rank has left to the others."""
    return channel.exchange(lambda: left, lambda s: [sorted(set.intersection(*s))] * len(s))  # type: ignore[no-any-return]


def locate(
    channel: Channel, find: Find, mirrored: bool, path: Location, step: int | str | None
) -> list[listing.Checkpoint]:
    """The checkpoints at a path as the first rank sees them, so that all choose the same."""

    def look() -> Any:
        if not channel.rank:
            return find(path, step)
        return None if mirrored else bool(find(path, None))

    def compare(seen: list[Any]) -> list[Any]:
        if len(set(any_found := [bool(own) for own in seen if own is not None])) > 1:
            raise CheckpointError(
                f"{path} is not shared: rank {any_found.index(True)} finds checkpoints there and "
                f"rank {any_found.index(False)} finds none. Load from a directory that all ranks "
                "share."
            )
        return [seen[0]] * len(seen)

    return channel.exchange(look, compare)  # type: ignore[no-any-return]
