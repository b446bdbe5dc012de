"""The steps of a save, and of finding a checkpoint, when several ranks make the call together."""

import os
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from mmweights.errors import CheckpointError
from mmweights.format.outline import Written
from mmweights.format.records import Header
from mmweights.ranks import shards
from mmweights.ranks.channel import Channel, job_cache, position, together
from mmweights.ranks.merge import Merged, Offer
from mmweights.state.capture import Snapshot
from mmweights.store import fs, listing
from mmweights.store.commit import Packed, new_id
from mmweights.store.draft import Request, StepDraft
from mmweights.store.mirror.upload import Upload, Uploads
from mmweights.store.opening import Find
from mmweights.store.run import Job, Run
from mmweights.store.url import Location
from mmweights.tensors import folder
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
    # Only the first rank on each disk begins the draft, and only the first of all merges.
    draft, merged = StepDraft(run), list[Merged]()
    leader = _first_on_this_disk(channel, run) if request.mirror else 0
    uploads = _uploads(channel, run, request.mirror) if request.mirror else None

    def plan(offers: list[tuple[Any, bool, Offer]]) -> list[Any]:
        if len(asked := {call for call, *_ in offers}) > 1:
            raise CheckpointError(
                "the ranks called save_flat with different (step, blocking, overlap, mirror): "
                f"{asked}"
            )
        merged.append(Merged([offer for *_, offer in offers], position()[1]))
        if options.safetensors and merged[0].is_pipeline:
            raise folder.refusal("each rank holds only some of the weights")
        agreed = replace(request, finite=all(finite for _, finite, _ in offers))
        draft.begin(agreed, draft.look(request.step))
        return [(agreed, draft.header, blocks) for blocks in merged[0].assignments]

    def begin() -> tuple[int, Any]:
        if channel.rank != leader:
            return leader, None
        if leader:
            draft.follow(request, header)
        previous = draft.previous and draft.previous.relative_to(run)
        return leader, (draft.target.name, draft.path.name, previous)

    def join(offers: list[tuple[bool, Written]]) -> list[Any]:
        packed = Packed.of(merged[0].manifest(header, [written for _, written in offers]))
        return [packed if leads else None for leads, _ in offers]

    def written() -> tuple[bool, Written]:
        own.append(tensors.finish())
        return channel.rank == leader, own[0]

    def finish() -> None:
        with draft, tensors:
            packed = shown[0] if shown else channel.exchange(written, join)
            if shown:
                with together(channel):  # Only a file's own host can sync it.
                    for file in own[0].files:
                        fs.sync_path(run / name / file.stored)
            with together(channel), draft:
                if packed:
                    draft.commit(packed)
                    then()
        if uploads:
            uploads.add(Upload(run / name, header, own[0].files, request.policy, request.overwrite))

    own: list[Written] = []
    shown: list[Packed | None] = []

    with ExitStack() as cleanup:
        cleanup.push(draft)
        with together(channel):
            tensors = cleanup.enter_context(
                TensorWriter(snapshot.table, snapshot.contents, options)
            )
            call = request.step, options.blocking, options.overlap, request.mirror
            offer = call, request.finite, _offer(snapshot, tensors, channel.size)
        request, header, blocks = channel.exchange(lambda: offer, plan)
        name, hidden, previous = channel.exchange(begin, lambda all_: [all_[n][1] for n, _ in all_])
        with together(channel):
            if channel.rank != leader and not fs.wait_for_directory(run / hidden):
                raise CheckpointError(
                    f"{run} is not shared: this rank cannot see what the first rank wrote there. "
                    "Save to a directory that all ranks share, or pass mirror=."
                )
            tensors.start(
                run / hidden, header.id, previous and run / previous, channel.rank, blocks
            )
        if options.shows_first:
            shown.append(channel.exchange(written, join))
            with together(channel):
                if shown[0]:
                    draft.show_first(shown[0])
        job = draft.run.do(finish, options.blocking)
        cleanup.pop_all()
    return name, header, job, uploads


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


def _offer(snapshot: Snapshot, tensors: TensorWriter, ranks: int) -> Offer:
    digests: dict[int, Hashable] = {}
    blocks = []
    for n, block in enumerate(tensors.blocks):
        spread = shards.mesh_size(snapshot.table.tensors[block.members[0].row].whole)
        # Over a mesh of all the ranks, the placements already say which shards are replicas.
        digest = None if spread == ranks else tensors.digest(n)
        digests.update({} if spread else {m.row: (digest, *m[1:]) for m in block.members})
        blocks.append((tuple((m.row, m.start) for m in block.members), block.source.nbytes, digest))
    rows = (block.members[0].row for block in tensors.blocks)
    claimed = frozenset(n for n, row in enumerate(rows) if row in tensors.folder.tensors)
    outline = snapshot.table.outline(snapshot.contents)
    return Offer(position()[0], outline, snapshot.parameters, digests, blocks, claimed)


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
