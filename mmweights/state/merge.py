"""Merge what each rank holds into one checkpoint, and give each rank its view of it again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_64_intdigest as checksum

from mmweights.errors import CheckpointError, some
from mmweights.format.manifest import pack
from mmweights.format.records import Entry, File, Header, Manifest, Node, Shape, Shard
from mmweights.format.validate import SECTIONS, is_grid
from mmweights.format.values import renumber
from mmweights.state.capture import Snapshot
from mmweights.tensors import layout, private
from mmweights.tensors.table import Block
from mmweights.transfer import pieces
from mmweights.transfer.sums import Sum

Written = tuple[list[File], list[tuple[int, Shard]]]  # A rank's files, and its shards by row.


@dataclass(frozen=True)
class Offer:
    """What one rank could write. A plain tensor is another rank's too if they hash alike."""

    rank: int
    state: dict[str, Any]
    entries: list[Entry]
    ties: list[list[str]]
    parameters: set[str] = field(default_factory=set)
    contents: dict[int, Hashable] = field(default_factory=dict)  # By row, for plain tensors.
    blocks: list[tuple[tuple[tuple[int, Shape], ...], int, int | None]] = field(
        default_factory=list
    )


def offer(
    snapshot: Snapshot, blocks: list[Block], sums: dict[int, Sum], rank: int, size: int
) -> Offer:
    rows = snapshot.table.rows
    mine = Offer(
        rank, snapshot.state, [r.entry for r in rows], snapshot.table.ties(), snapshot.parameters
    )
    for n, block in enumerate(blocks) if size > 1 else ():
        whole: Any = rows[block.members[0].row].whole
        sharded = layout.is_sharded(whole)
        # Over a mesh of all the ranks, the placements already say which shards are replicas.
        digest = None
        if not sharded or whole.device_mesh.size() != size:
            digest = sums[n].digest() if n in sums else pieces.digest(block.source)
        mine.contents.update({} if sharded else {m.row: (digest, *m[1:]) for m in block.members})
        places = tuple((m.row, rows[m.row].start) for m in block.members)
        mine.blocks.append((places, block.source.nbytes, digest))
    return mine


def sample(snapshot: Snapshot) -> int:
    """A hash of the first bytes of a few parameters, which tells a replica from another stage."""
    rows = [r for r in snapshot.table.rows if r.entry.name in snapshot.parameters]
    sums = [
        pieces.with_bytes(row.local, 0, min(row.local.nbytes, 1024), checksum)
        for row in rows[:: len(rows) // 32 + 1]
        if row.local.numel() and not layout.is_sharded(row.whole)
    ]
    return checksum(pack([snapshot.fingerprint(), sums]))


class Merged:
    """The first rank's picture of the whole checkpoint."""

    def __init__(self, offers: list[Offer], world: int) -> None:
        self._entries: list[Entry] = offers[0].entries
        self._rows: list[list[int]] = [list(range(len(self._entries)))]
        self._ties = list({tuple(tie): tie for one in offers for tie in one.ties}.values())
        self.duties: list[set[int] | None] = [None]  # The blocks that each rank writes; None: all.
        states = [offers[0].state]
        if len(offers) > 1:
            self._join_tables(offers)
            states = [
                {**one.state, **{s: renumber(one.state[s], rows) for s in SECTIONS}}
                for one, rows in zip(offers, self._rows)
            ]
        self._state = states[0] if "tree" in states[0] else _join_states(offers, states, world)

    def _join_tables(self, offers: list[Offer]) -> None:
        rows: dict[Hashable, int] = {}
        numbers: dict[Hashable, tuple[int, int | None]] = {}
        self._entries, self._rows, held = [], [], []
        for one in offers:
            own = []
            for index, entry in enumerate(one.entries):
                own.append(rows.setdefault((entry[:3], one.contents.get(index)), len(rows)))
                if own[-1] == len(self._entries):
                    self._entries.append(entry)
            self._rows.append(own)
            blocks = {}
            for position, (places, size, digest) in enumerate(one.blocks):
                key = tuple((own[row], start) for row, start in places)
                number, first = numbers.setdefault(key, (len(numbers), digest))
                if digest != first:
                    raise _clash([one.entries[places[0][0]].name])
                blocks[number] = position, size
            held.append(blocks)
        self.duties = list(_deal(held))

    def manifest(self, header: Header, written: list[Written]) -> Manifest:
        files: list[File] = []
        shards: list[dict[Shape, Shard]] = [{} for _ in self._entries]
        for (own_files, own_shards), rows in zip(written, self._rows):
            for row, shard in own_shards:
                moved = shard._replace(file=shard.file + len(files)) if files else shard
                shards[rows[row]].setdefault(shard.start, moved)
            files += own_files
        tensors = []
        for (name, dtype, shape, _, device), found in zip(self._entries, shards):
            parts = tuple(found.values())
            whole = 0 in shape or (len(parts) == 1 and parts[0].shape == shape)
            if not whole and not is_grid(shape, [(s.start, s.shape) for s in parts]):
                raise CheckpointError(
                    f"cannot save {name}: the ranks in this call hold only part of it. "
                    "Every rank of its mesh must make the call, with a group that has them all."
                )
            tensors.append(Entry(name, dtype, shape, parts, device))
        return Manifest(header, tuple(files), tuple(tensors), self._ties, self._state)


def _deal(held: list[dict[int, tuple[int, int]]]) -> Iterator[set[int]]:
    """From each rank's (position, size) by block number, the positions that it is to write."""
    holders = Counter(number for blocks in held for number in blocks)
    # Most shards have one holder, and need not go through torch's planner.
    replicas = [{n: size for n, (_, size) in b.items() if holders[n] > 1} for b in held]
    for blocks, share in zip(held, private.share_out([*replicas])):
        yield {position for n, (position, _) in blocks.items() if holders[n] == 1 or n in share}


def _clash(names: list[str]) -> CheckpointError:
    return CheckpointError(
        f"cannot save {some(names)}: the ranks hold different parameters under the same name. "
        "Pipeline stages need names of their own, as in save_flat({f'stage{n}': stage}, ...), "
        "and replicas must be in step."
    )


def _join_states(offers: list[Offer], states: list[dict[str, Any]], world: int) -> dict[str, Any]:
    """One common state, from the first rank that has each name, and what each rank has instead."""
    common: dict[str, Any] = {section: {} for section in SECTIONS}
    ranks = []
    for one, state in zip(offers, states):
        own: dict[str, Any] = {"rank": one.rank, "rng": state["rng"]}
        for section in SECTIONS[:-1]:
            for name, node in state[section].items():
                first = common[section].setdefault(name, node)
                if first is not node and pack(first) != pack(node):  # As bytes: NaN != NaN.
                    own.setdefault(section, {})[name] = node
        if clashing := one.parameters & own.get("weights", {}).keys():
            raise _clash(sorted(clashing))
        ranks.append(own)
    for own, state in zip(ranks, states):
        for section in SECTIONS[:-1]:
            if len(state[section]) < len(common[section]):
                absent = [name for name in common[section] if name not in state[section]]
                own.setdefault("absent", {})[section] = absent
    parts = list(dict.fromkeys(part for state in states for part in state["parts"]))
    return {**states[0], **common, "parts": parts, "world": world, "ranks": ranks}


@dataclass(frozen=True)
class View:
    """The state that belongs to one process."""

    weights: dict[str, Node]
    metadata: dict[str, Node]
    optimizers: dict[str, Node]
    objects: dict[str, Node]
    extra: dict[str, Node]
    rng: dict[str, Node]
    parts: list[str]
    converted: bool
    stranded: list[tuple[str, str]]  # (section, name) that belongs to other ranks.
    borrowed: list[str]  # Buffers that differed between the ranks.
    reason: str


def view(state: dict[str, Any], rank: int, world: int) -> View:
    sections = {section: dict(state[section]) for section in SECTIONS}
    ranks = state["ranks"]
    stranded: dict[tuple[str, str], None] = {}
    borrowed: dict[str, Node] = {}
    own = next((r for r in ranks if r["rank"] == rank and state["world"] == world), None)
    if own:
        for section, names in sections.items():
            names.update(own[section])
            for name in own["absent"][section]:
                names.pop(name, None)
    else:
        for other in ranks:
            borrowed.update(other["weights"])
            stranded.update({("rng", ""): None} if other["rng"] else {})
            for section in ("optimizers", "objects", "extra"):
                stranded.update({(section, name): None for name in other[section]})
        for name, record in state["objects"].items():
            # One rank's generator may not be the others'. Several that agreed can be trusted.
            if record.get("kind") == "generator" and len(ranks) == 1 and rank != ranks[0]["rank"]:
                stranded["objects", name] = None
            # Even where all ranks agreed on it, a position counts in batches of the old world.
            if record.get("iterable") and state["world"] != world and ranks:
                stranded["objects", name] = None
        for section, name in stranded:
            sections[section].pop(name, None)
    savers = some(str(r["rank"]) for r in ranks)
    reason = f"That state belongs to rank {savers} of {state['world']}, "
    reason += f"and this is rank {rank} of {world}."
    if len(ranks) < state["world"]:
        reason += " To keep every rank's, call save_flat on all of them with group=."
    return View(
        **sections,
        parts=state["parts"],
        converted=state["converted"],
        stranded=list(stranded),
        borrowed=list(borrowed),
        reason=reason,
    )
