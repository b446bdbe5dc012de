"""Merge what each rank holds into one checkpoint, and share out the writing.

Each rank numbers its own rows and blocks. Here they get common numbers, which are the same for
what several ranks hold alike. Each common block is then written by one of the ranks that hold it.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format.manifest import pack
from mmweights.format.outline import Outline, Written
from mmweights.format.records import (
    SECTIONS,
    Contents,
    Header,
    Manifest,
    RankContents,
    Shape,
    TensorInfo,
)
from mmweights.format.values import renumber

# The (row, start) of each tensor in a block. With the common rows, this identifies the block.
_Members = tuple[tuple[int, Shape], ...]
# A block that one rank holds: its position among that rank's blocks, and its size.
_HeldBlock = tuple[int, int]


class Offer(NamedTuple):
    """What one rank could write. A plain tensor is another rank's too if they hash alike."""

    rank: int  # In the job, of which the group may be a part.
    outline: Outline
    parameters: set[str]  # The names of the weights that are parameters.
    digests: dict[int, Hashable]  # By row, for plain tensors.
    # Each block's members, size and digest. Plain tuples, as every rank sends thousands.
    blocks: list[tuple[_Members, int, int | None]]
    for_first_rank: frozenset[int] = frozenset()  # The blocks that only it may write, by position.


class Merged:
    """The first rank's picture of the whole checkpoint.

    `assignments` has, for each rank, the positions of the blocks that it is to write.
    """

    def __init__(self, offers: list[Offer], world: int) -> None:
        tensors, self._common_rows = _merge_tensors(offers)
        blocks_by_rank = _number_blocks(offers, self._common_rows)
        self.assignments = _assign(_leave_to_first_rank(blocks_by_rank, offers[0].for_first_rank))
        contents = _merge_contents(offers, self._common_rows, world)
        self._outline = Outline(contents, tensors, _merge_ties(offers))

    @property
    def is_pipeline(self) -> bool:
        return self._outline.contents.is_pipeline

    def manifest(self, header: Header, written: list[Written]) -> Manifest:
        """Return the checkpoint's manifest, given what each rank has written."""
        renumbered = []
        for of_rank, common_rows in zip(written, self._common_rows):
            shards = [(common_rows[row], shard) for row, shard in of_rank.shards]
            renumbered.append(of_rank._replace(shards=shards))
        return self._outline.manifest(header, renumbered)


def _merge_tensors(offers: list[Offer]) -> tuple[list[TensorInfo], list[list[int]]]:
    """Return the common table of tensors and, for each rank, the common row of each of its own."""
    tensors: list[TensorInfo] = []
    row_of_key: dict[Hashable, int] = {}
    common_rows_by_rank = []
    for offer in offers:
        common_rows = []
        for row, info in enumerate(offer.outline.tensors):
            key = (info.name, info.dtype, info.shape, offer.digests.get(row))
            common_row = row_of_key.setdefault(key, len(tensors))
            if common_row == len(tensors):
                tensors.append(info)
            common_rows.append(common_row)
        common_rows_by_rank.append(common_rows)
    return tensors, common_rows_by_rank


def _number_blocks(
    offers: list[Offer], common_rows_by_rank: list[list[int]]
) -> list[dict[int, _HeldBlock]]:
    """Return each rank's blocks by their common numbers. Raise if two replicas differ."""
    number_and_digest: dict[_Members, tuple[int, int | None]] = {}
    blocks_by_rank = []
    for offer, common_rows in zip(offers, common_rows_by_rank):
        blocks = {}
        for position, (members, size, digest) in enumerate(offer.blocks):
            key = tuple((common_rows[row], start) for row, start in members)
            next_number = len(number_and_digest)
            number, first_digest = number_and_digest.setdefault(key, (next_number, digest))
            if digest != first_digest:
                row, _ = members[0]
                raise _clash([offer.outline.tensors[row].name])
            blocks[number] = (position, size)
        blocks_by_rank.append(blocks)
    return blocks_by_rank


def _leave_to_first_rank(
    blocks_by_rank: list[dict[int, _HeldBlock]], for_first_rank: frozenset[int]
) -> list[dict[int, _HeldBlock]]:
    """Return each rank's blocks, less those that only the first rank may write."""
    of_first_rank, *of_other_ranks = blocks_by_rank
    taken = {
        number for number, (position, _) in of_first_rank.items() if position in for_first_rank
    }
    result = [of_first_rank]
    for blocks in of_other_ranks:
        result.append({number: block for number, block in blocks.items() if number not in taken})
    return result


def _assign(blocks_by_rank: list[dict[int, _HeldBlock]]) -> list[set[int]]:
    """Return, for each rank, the positions of the blocks that it is to write.

    The blocks with the fewest holders go first, and the largest of those. Each goes to the holder
    that has the least to write so far.
    """
    holders: dict[int, list[int]] = {}
    for rank, blocks in enumerate(blocks_by_rank):
        for number in blocks:
            holders.setdefault(number, []).append(rank)

    def turn(number: int) -> tuple[int, int]:
        ranks = holders[number]
        _, size = blocks_by_rank[ranks[0]][number]
        return len(ranks), -size

    positions: list[set[int]] = [set() for _ in blocks_by_rank]
    bytes_to_write = [0] * len(blocks_by_rank)
    for number in sorted(holders, key=turn):
        rank = min(holders[number], key=bytes_to_write.__getitem__)
        position, size = blocks_by_rank[rank][number]
        positions[rank].add(position)
        bytes_to_write[rank] += size
    return positions


def _merge_ties(offers: list[Offer]) -> list[list[str]]:
    """Return the ties of all ranks, each once."""
    ties = {}
    for offer in offers:
        for names in offer.outline.ties:
            ties[tuple(names)] = names
    return list(ties.values())


def _merge_contents(
    offers: list[Offer], common_rows_by_rank: list[list[int]], world: int
) -> Contents:
    """Return contents that have each name's value from the first rank that has it.

    They also record, for each rank, what it has instead and which names it lacks.
    """
    common: dict[str, Any] = {section: {} for section in SECTIONS}
    differences = []
    part_names: dict[str, None] = {}  # An ordered set.
    for offer, common_rows in zip(offers, common_rows_by_rank):
        differences.append(_add_to_common(common, offer, common_rows))
        part_names.update(dict.fromkeys(offer.outline.contents.parts))
    ranks = tuple(
        RankContents(offer.rank, different, _absent_names(common, offer))
        for offer, different in zip(offers, differences)
    )
    first = offers[0].outline.contents
    return replace(first, **common, parts=list(part_names), world=world, ranks=ranks)


def _add_to_common(
    common: dict[str, Any], offer: Offer, common_rows: list[int]
) -> dict[str, dict[str, Any]]:
    """Add a rank's new names to the common sections. Return the nodes in which it differs."""
    sections = renumber(offer.outline.contents.sections, common_rows)
    different = {"rng": sections.pop("rng")}  # Each rank has generators of its own.
    for section, nodes in sections.items():
        for name, node in nodes.items():
            first = common[section].setdefault(name, node)
            if first is not node and pack(first) != pack(node):  # As bytes: NaN != NaN.
                different.setdefault(section, {})[name] = node
    if clashing := offer.parameters & different.get("weights", {}).keys():
        raise _clash(sorted(clashing))
    return different


def _absent_names(common: dict[str, Any], offer: Offer) -> dict[str, list[str]]:
    """Return, by section, the common names that a rank does not have."""
    absent = {}
    for section, nodes in offer.outline.contents.sections.items():
        if len(nodes) < len(common[section]):
            absent[section] = [name for name in common[section] if name not in nodes]
    return absent


def _clash(names: list[str]) -> CheckpointError:
    return CheckpointError(
        f"cannot save {join_first_few(names)}: the ranks hold different parameters under the "
        "same name. Pipeline stages need names of their own, as in "
        "save_flat({f'stage{n}': stage}, ...), and replicas must be in step."
    )
