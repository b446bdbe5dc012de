"""Merge what each rank holds into one checkpoint, and share out the writing."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format.manifest import pack
from mmweights.format.outline import Outline, Written
from mmweights.format.records import SECTIONS, Contents, Header, Manifest, RankContents, Shape
from mmweights.format.values import renumber


class Offer(NamedTuple):
    """What one rank could write. A plain tensor is another rank's too if they hash alike."""

    rank: int
    outline: Outline
    parameters: set[str]
    digests: dict[int, Hashable]  # By row, for plain tensors.
    blocks: list[tuple[tuple[tuple[int, Shape], ...], int, int | None]]  # Shards, size and digest.
    claimed: frozenset[int] = frozenset()  # The positions of blocks that no other rank may write.


class Merged:
    """The first rank's picture of the whole checkpoint."""

    def __init__(self, offers: list[Offer], world: int) -> None:
        rows: dict[Hashable, int] = {}
        numbers: dict[Hashable, tuple[int, int | None]] = {}
        tensors: list[Any] = []
        self._rows: list[list[int]] = []  # For each rank, the common row of each of its own.
        held = []
        for offer in offers:
            self._rows.append(own := [])
            for row, info in enumerate(offer.outline.tensors):
                own.append(rows.setdefault((info[:3], offer.digests.get(row)), len(rows)))
                if own[-1] == len(tensors):
                    tensors.append(info)
            blocks = {}
            for position, (places, size, digest) in enumerate(offer.blocks):
                key = tuple((own[row], start) for row, start in places)
                number, first = numbers.setdefault(key, (len(numbers), digest))
                if digest != first:
                    raise _clash([offer.outline.tensors[places[0][0]].name])
                blocks[number] = position, size
            held.append(blocks)
        claimed = {n for n, (position, _) in held[0].items() if position in offers[0].claimed}
        held[1:] = [{n: b for n, b in blocks.items() if n not in claimed} for blocks in held[1:]]
        self.assignments = _assign(held)
        ties = {tuple(tie): tie for offer in offers for tie in offer.outline.ties}
        self._outline = Outline(_join(offers, self._rows, world), tensors, [*ties.values()])

    @property
    def is_pipeline(self) -> bool:
        return self._outline.contents.is_pipeline

    def manifest(self, header: Header, written: list[Written]) -> Manifest:
        renumbered = [
            own._replace(shards=[(rows[row], shard) for row, shard in own.shards])
            for own, rows in zip(written, self._rows)
        ]
        return self._outline.manifest(header, renumbered)


def _assign(held: list[dict[int, tuple[int, int]]]) -> list[set[int]]:
    """From each rank's (position, size) by block number, the positions that it is to write."""
    holders: dict[int, list[int]] = {}
    for rank, blocks in enumerate(held):
        for number in blocks:
            holders.setdefault(number, []).append(rank)
    assigned, load = [set[int]() for _ in held], Counter[int]()
    # Those with the fewest holders first, and the largest of them, each to the idlest holder.
    for number in sorted(holders, key=lambda n: (len(holders[n]), -held[holders[n][0]][n][1])):
        position, size = held[rank := min(holders[number], key=load.__getitem__)][number]
        assigned[rank].add(position)
        load[rank] += size
    return assigned


def _clash(names: list[str]) -> CheckpointError:
    return CheckpointError(
        f"cannot save {join_first_few(names)}: the ranks hold different parameters under the "
        "same name. "
        "Pipeline stages need names of their own, as in save_flat({f'stage{n}': stage}, ...), "
        "and replicas must be in step."
    )


def _join(offers: list[Offer], rows: list[list[int]], world: int) -> Contents:
    """Each name's value from the first rank that has it, and what each rank has instead."""
    common: dict[str, Any] = {section: {} for section in SECTIONS}
    ranks = []
    for offer, own_rows in zip(offers, rows):
        sections = renumber(offer.outline.contents.sections, own_rows)
        own = {"rng": sections.pop("rng")}
        for section, nodes in sections.items():
            for name, node in nodes.items():
                first = common[section].setdefault(name, node)
                if first is not node and pack(first) != pack(node):  # As bytes: NaN != NaN.
                    own.setdefault(section, {})[name] = node
        if clashing := offer.parameters & own.get("weights", {}).keys():
            raise _clash(sorted(clashing))
        ranks.append(RankContents(offer.rank, own, {}))
    for offer, (_, _, absent) in zip(offers, ranks):
        for section, nodes in offer.outline.contents.sections.items():
            if len(nodes) < len(common[section]):
                absent[section] = [name for name in common[section] if name not in nodes]
    parts = dict.fromkeys(part for offer in offers for part in offer.outline.contents.parts)
    first = offers[0].outline.contents
    return replace(first, **common, parts=[*parts], world=world, ranks=tuple(ranks))
