"""Plan and commit a checkpoint of many FSDP2 ranks in one process, with no tensor data.

What the ranks would send is made up. All that the first rank does with it is the library's own
code: unpickling, merging, encoding the manifest and committing it. The network is left out.
"""

from __future__ import annotations

import argparse
import pickle
import tempfile
import time
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from torch import nn

from mmweights.arguments import collector_paused
from mmweights.format import manifest
from mmweights.format.outline import Written
from mmweights.format.records import MANIFEST, WINDOW, Extent, File, Shard, pieces
from mmweights.ranks import merge
from mmweights.state import capture
from mmweights.state.live import Live
from mmweights.store.commit import Packed
from mmweights.store.draft import StepDraft
from mmweights.store.request import SaveRequest
from mmweights.transfer.views import dense_strides

SCALE = 1024  # Every size of the stand-in model counts this many times.


@dataclass(frozen=True)
class Cost:
    ranks: int
    shards: int
    received_bytes: int
    manifest_bytes: int
    plan_seconds: float
    commit_seconds: float
    read_seconds: float


def one_rank(layers: int) -> merge.Offer:
    """The real state tree of a transformer with AdamW, at width 4,096 without its memory."""
    blocks = (nn.TransformerEncoderLayer(4, 1, 16, bias=False) for _ in range(layers))
    model = nn.Sequential(nn.Embedding(32, 4), *blocks)
    opt = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    opt.step()
    snapshot = capture.of_training(Live.gather(model, opt, None))
    outline = snapshot.table.outline(snapshot.contents)
    infos = [e._replace(shape=tuple(SCALE * n for n in e.shape)) for e in outline.tensors]
    return merge.Offer(0, outline._replace(tensors=infos), snapshot.parameters, {}, [])


def _shards(base: merge.Offer, rank: int, ranks: int) -> list[tuple[int, Shard]]:
    """Cut as FSDP2 does: along the first dimension, leaving the last ranks less or nothing."""
    shards = []
    for row, info in enumerate(base.outline.tensors):
        start, box = (0,) * len(info.shape), info.shape
        if box:
            most = -(-box[0] // ranks)
            start, box = (rank * most, *start[1:]), (min(most, box[0] - rank * most), *box[1:])
        if min(box, default=1) > 0:
            shards.append((row, Shard(0, 0, start, box, dense_strides(box))))
    return shards


def _offer(base: merge.Offer, rank: int, ranks: int) -> merge.Offer:
    shards = _shards(base, rank, ranks)
    return base._replace(
        rank=rank,
        digests={row: 0 for row, shard in shards if not shard.shape},
        blocks=[(((row, shard.start),), 4 * prod(shard.shape), None) for row, shard in shards],
    )


def _written(base: merge.Offer, rank: int, ranks: int, assigned: set[int]) -> Written:
    extents: list[list[Extent]] = [[], []]
    ends, shards = [0, 0], []
    for position, (row, shard) in enumerate(_shards(base, rank, ranks)):
        if position in assigned:
            file, size = (
                int(base.outline.tensors[row].name.startswith("optimizer")),
                4 * prod(shard.shape),
            )
            offset = ends[file] + -ends[file] % 64
            checksums = tuple(2**63 for _ in pieces(offset, size, WINDOW))
            extents[file].append(Extent(offset, size, checksums))
            shards.append((row, shard._replace(file=file, offset=offset)))
            ends[file] = offset + size
    names = (f"{role}-00000000-{rank}.bin" for role in ("model", "optimizer"))
    return Written(
        [File(name, end, tuple(e)) for name, end, e in zip(names, ends, extents)], shards
    )


def measure(base: merge.Offer, ranks: int, run: Path) -> Cost:
    offers = [pickle.dumps(_offer(base, rank, ranks)) for rank in range(ranks)]
    began = time.perf_counter()
    merged = merge.Merged([pickle.loads(offer) for offer in offers], ranks)
    with StepDraft(run) as draft:
        request = SaveRequest(step=1)
        checkpoints = draft.lock_and_scan()
        draft.begin(request, draft.new_header(request, checkpoints, []), checkpoints)
        plan = time.perf_counter() - began
        reports = [
            pickle.dumps(_written(base, r, ranks, d)) for r, d in enumerate(merged.assignments)
        ]
        began = time.perf_counter()
        whole = merged.manifest(draft.header, [pickle.loads(report) for report in reports])
        draft.publish(Packed.of(whole))
    commit = time.perf_counter() - began
    del merged, whole
    began = time.perf_counter()
    data = (draft.target / MANIFEST).read_bytes()
    shards = sum(len(info.shards) for info in manifest.decode(data, str(run)).tensors)
    read = time.perf_counter() - began
    return Cost(ranks, shards, sum(map(len, offers + reports)), len(data), plan, commit, read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 64, 256, 1024])
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    base = one_rank(args.layers)
    weights = sum(prod(e.shape) for e in base.outline.tensors if e.name in base.parameters)
    print(
        f"{weights / 1e9:.1f} billion parameters with AdamW, {len(base.outline.tensors)} tensors\n"
    )
    print("| Ranks | Shards | Received, MiB | Manifest, MiB | Plan, s | Commit, s | Read, s |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as folder, collector_paused():
            cost = measure(base, ranks, Path(folder))
        print(
            f"| {ranks:,} | {cost.shards:,} | {cost.received_bytes / 2**20:.1f} "
            f"| {cost.manifest_bytes / 2**20:.1f} | {cost.plan_seconds:.2f} "
            f"| {cost.commit_seconds:.2f} | {cost.read_seconds:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
