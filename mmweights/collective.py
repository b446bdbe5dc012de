"""The steps of a save, and of finding a checkpoint, when several ranks make the call together."""

from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmweights.errors import CheckpointError
from mmweights.format import manifest
from mmweights.format.outline import Written
from mmweights.ranks import shards
from mmweights.ranks.channel import Channel, position, together
from mmweights.ranks.merge import Merged, Offer
from mmweights.state.capture import Snapshot
from mmweights.store import fs, listing
from mmweights.store.draft import Request, StepDraft
from mmweights.store.opening import Find
from mmweights.store.run import Job
from mmweights.tensors.writer import Options, TensorWriter


def save(
    channel: Channel, run: Path, snapshot: Snapshot, request: Request, options: Options
) -> tuple[str, int, Job | None]:
    """Return the checkpoint's name, its step, and the job that finishes it."""
    draft, merged = StepDraft(run), list[Merged]()  # Only the first rank begins or fills these.

    def plan(offers: list[tuple[Any, Offer]]) -> list[Any]:
        if len(asked := {call for call, _ in offers}) > 1:
            raise CheckpointError(
                f"the ranks called save_flat with different (step, blocking, overlap): {asked}"
            )
        merged.append(Merged([offer for _, offer in offers], position()[1]))
        draft.begin(request, draft.look(request.step))
        previous = draft.previous and draft.previous.relative_to(run)
        names = draft.target.name, draft.path.name, previous
        return [(draft.header, *names, blocks) for blocks in merged[0].assignments]

    def commit(written: list[Written]) -> list[None]:
        with draft:
            draft.commit(manifest.encode(merged[0].manifest(draft.header, written)))
        return [None] * len(written)

    def finish() -> None:
        with draft, tensors:
            channel.exchange(tensors.finish, commit)

    with ExitStack() as cleanup:
        cleanup.push(draft)
        with together(channel):
            tensors = cleanup.enter_context(TensorWriter(snapshot.table, options))
            offer = _offer(snapshot, tensors, channel.size)
        call = request.step, options.blocking, options.overlap
        header, name, hidden, previous, blocks = channel.exchange(lambda: (call, offer), plan)
        with together(channel):
            if channel.rank and not fs.wait_for_directory(run / hidden):
                raise CheckpointError(
                    f"{run} is not shared: this rank cannot see what the first rank wrote there. "
                    "Save to a directory that all ranks share."
                )
            tensors.start(
                run / hidden, header.id, previous and run / previous, channel.rank, blocks
            )
        job = draft.run.do(finish, options.blocking)
        cleanup.pop_all()
    return name, header.step, job


def _offer(snapshot: Snapshot, tensors: TensorWriter, ranks: int) -> Offer:
    digests: dict[int, Hashable] = {}
    blocks = []
    for n, block in enumerate(tensors.blocks):
        spread = shards.mesh_size(snapshot.table.tensors[block.members[0].row].whole)
        # Over a mesh of all the ranks, the placements already say which shards are replicas.
        digest = None if spread == ranks else tensors.digest(n)
        digests.update({} if spread else {m.row: (digest, *m[1:]) for m in block.members})
        blocks.append((tuple((m.row, m.start) for m in block.members), block.source.nbytes, digest))
    outline = snapshot.table.outline(snapshot.contents)
    return Offer(position()[0], outline, snapshot.parameters, digests, blocks)


def untaken(channel: Channel, left: set[str]) -> list[str]:
    """The names that every rank has left to the others."""
    return channel.exchange(lambda: left, lambda s: [sorted(set.intersection(*s))] * len(s))  # type: ignore[no-any-return]


def locate(
    channel: Channel, find: Find, path: Path, step: int | str | None
) -> list[listing.Checkpoint]:
    """The checkpoints at a path as the first rank sees them, so that all choose the same."""

    def look() -> Any:
        found = find(path, None if channel.rank else step)
        return bool(found) if channel.rank else found

    def compare(seen: list[Any]) -> list[Any]:
        if len(set(any_found := list(map(bool, seen)))) > 1:
            raise CheckpointError(
                f"{path} is not shared: rank {any_found.index(True)} finds checkpoints there and "
                f"rank {any_found.index(False)} finds none. Load from a directory that all ranks "
                "share."
            )
        return [seen[0]] * len(seen)

    return channel.exchange(look, compare)  # type: ignore[no-any-return]
