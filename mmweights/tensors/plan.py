"""Plan the blocks of bytes that hold a table's tensors.

A plan follows from the tensors' names, shapes, strides and sharing, and refers to nothing live. So
an overlapped save reuses an earlier one for as long as those stay the same.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mmweights.format.records import ITEM_SIZES, Shape, span
from mmweights.tensors import layout
from mmweights.tensors.table import ROLES, Table, TableEntry
from mmweights.transfer import views


class Member(NamedTuple):
    """One tensor of a block, `skip` bytes into it."""

    row: int
    skip: int
    start: Shape
    shape: Shape
    strides: Shape


class Parameter(NamedTuple):
    """The bytes of a block that hold a model's parameter."""

    start: int
    stop: int
    dtype: str
    is_trained: bool


class Block(NamedTuple):
    """What becomes an extent of a file: the memory of one tensor, or of several that overlap."""

    row: int  # That of its first member, by which the block is known.
    name: str
    size: int
    members: tuple[Member, ...]
    parameters: tuple[Parameter, ...]
    role: str
    steady: str | None
    late: bool  # It can be copied beside training.
    order: tuple[int, ...] | None = None  # Of a lone tensor's dimensions, if not their own.


@dataclass(frozen=True)
class Plan:
    blocks: list[Block]
    early: list[Block]  # Those that are not late.
    late: dict[torch.device, list[int]]  # The rows of the others, by device.
    # For each run, the digests of the blocks that its last save by this plan linked, by row.
    linked: dict[Path, dict[int, int]] = field(default_factory=dict)


_Group = tuple[tuple[int, int], ...]  # Rows that overlap, each with its first byte in the storage.
_recent: deque[tuple[object, Plan]] = deque(maxlen=2)  # Each plan, after all that it depends on.


def of(table: Table) -> Plan:
    parts = table.parts
    overlaps = layout.overlaps(parts) if table.may_overlap() else []
    groups = [tuple((row, views.byte_range(parts[row])[0]) for row in rows) for rows in overlaps]
    if not table.reuse:
        return _make(table, groups)
    key = table.entries, groups, table.late, table.row_major
    for known, plan in _recent.copy():
        if known == key:
            return plan
    plan = _make(table, groups)
    _recent.appendleft((key, plan))
    return plan


def _make(table: Table, groups: list[_Group]) -> Plan:
    entries, row_major = table.entries, table.row_major
    group_of = {row: group for group in groups for row, _ in group}
    late = {row for row in table.late if _can_wait(entries[row])}
    blocks = []
    for row, entry in enumerate(entries):
        if row not in group_of:
            if 0 not in entry.shape:
                blocks.append(_lone_block(row, entry, row in late, row in row_major))
        elif row == group_of[row][0][0]:
            blocks.append(_shared_block(group_of[row], entries, late))
    late_rows = defaultdict(list)
    for block in blocks:
        if block.late:
            late_rows[table.parts[block.row].device].append(block.row)
    return Plan(blocks, [block for block in blocks if not block.late], dict(late_rows))


def _can_wait(entry: TableEntry) -> bool:
    """Return whether another thread may copy a tensor while training goes on."""
    return entry.is_literal and entry.info.device in ("cpu", "cuda")


def _lone_block(row: int, entry: TableEntry, is_late: bool, row_major: bool) -> Block:
    strides, order, is_flat = _packing(entry.shape, entry.strides, row_major)
    size = prod(entry.shape) * ITEM_SIZES[entry.info.dtype]
    members = (Member(row, 0, entry.start, entry.shape, strides),)
    name, parameters, late = entry.info.name, _parameters(entry, 0, size), is_late and is_flat
    return Block(row, name, size, members, parameters, entry.role, entry.steady, late, order)


@lru_cache(maxsize=4096)
def _packing(shape: Shape, strides: Shape, row_major: bool) -> tuple[Shape, Shape | None, bool]:
    """Return a tensor's strides in a file, any other order of its dimensions there, and whether
    its memory is the file's bytes as it stands."""
    by_rows = views.dense_strides(shape)
    is_contiguous = views.same_layout(shape, strides, by_rows)
    if row_major:
        return by_rows, None, is_contiguous
    if is_contiguous:
        return strides, None, True
    order = tuple(views.packing_order(strides))
    packed = views.dense_strides(shape, order)
    return packed, order, views.same_layout(shape, strides, packed)


def _shared_block(group: _Group, entries: list[TableEntry], late: set[int]) -> Block:
    own = [entries[row] for row, _ in group]
    start = min(first for _, first in group)
    start -= start % max(ITEM_SIZES[entry.info.dtype] for entry in own)
    members: list[Member] = []
    parameters: list[Parameter] = []
    size = 0
    for (row, first), entry in zip(group, own):
        skip = first - start
        stop = skip + span(entry.shape, entry.strides) * ITEM_SIZES[entry.info.dtype]
        members.append(Member(row, skip, entry.start, entry.shape, entry.strides))
        parameters += _parameters(entry, skip, stop)
        size = max(size, stop)
    return Block(
        row=members[0].row,
        name=own[0].info.name,
        size=size,
        members=tuple(members),
        parameters=tuple(parameters),
        role=min((entry.role for entry in own), key=ROLES.index),
        steady=own[0].steady if all(entry.steady for entry in own) else None,
        late=all(row in late for row, _ in group),
    )


def _parameters(entry: TableEntry, start: int, stop: int) -> tuple[Parameter, ...]:
    if entry.is_trained is None:
        return ()
    return (Parameter(start, stop, entry.info.dtype, entry.is_trained),)


def sources(blocks: list[Block], table: Table) -> dict[int, Tensor]:
    """Return by row a tensor whose row-major bytes are each block's.

    Each is a view of its own, so it is not affected if the live tensor is given other memory.
    """
    found = {block.row: table.parts[block.row].detach() for block in blocks}
    for block in blocks:
        if block.order:
            found[block.row] = found[block.row].permute(block.order)
        elif len(block.members) > 1:
            start = views.byte_range(found[block.row])[0] - block.members[0].skip
            found[block.row] = views.storage_bytes(found[block.row], start, start + block.size)
    return found
