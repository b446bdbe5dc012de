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
    """One tensor of a block, or this rank's part of it."""

    row: int
    skip: int  # The bytes of the block that come before it.
    start: Shape  # Where this rank's part begins in the whole tensor.
    shape: Shape
    strides: Shape  # In the file.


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
    size: int  # In bytes.
    members: tuple[Member, ...]
    parameters: tuple[Parameter, ...]
    role: str  # This and `steady` are as in `TableEntry`.
    steady: str | None
    late: bool  # It can be copied beside training.
    order: tuple[int, ...] | None = None  # Of a lone tensor's dimensions, if not row-major.


@dataclass(frozen=True)
class Plan:
    """The blocks of a save, and which of them an overlapped save may copy late."""

    blocks: list[Block]
    early: list[Block]  # Those that are not late.
    late: dict[torch.device, list[int]]  # The rows of the others, by device.
    # For each run, the digests of the blocks that its last save by this plan linked, by row.
    linked: dict[Path, dict[int, int]] = field(default_factory=dict)


class _Placed(NamedTuple):
    """A row that overlaps others, and where it begins in the storage that they share."""

    row: int
    first_byte: int


class _Packing(NamedTuple):
    """How a tensor that overlaps no other is laid out in a file."""

    strides: Shape
    order: Shape | None  # Of its dimensions, if not row-major.
    is_as_in_memory: bool  # Its memory is the file's bytes as it stands.


# The last two plans that were made for reuse, each after all that it depends on.
_recent_plans: deque[tuple[object, Plan]] = deque(maxlen=2)


def of(table: Table) -> Plan:
    """Return the plan for a table. If the table allows reuse, that may be an earlier one."""
    overlaps = _overlaps(table)
    if not table.reuse:
        return _make(table, overlaps)
    inputs = (table.entries, overlaps, table.late, table.row_major)
    for earlier_inputs, plan in _recent_plans.copy():
        if earlier_inputs == inputs:
            return plan
    plan = _make(table, overlaps)
    _recent_plans.appendleft((inputs, plan))
    return plan


def _overlaps(table: Table) -> list[list[_Placed]]:
    """Return the groups of rows that share memory."""
    if not table.may_overlap():
        return []
    groups = []
    for rows in layout.overlaps(table.parts):
        groups.append([_Placed(row, views.byte_range(table.parts[row])[0]) for row in rows])
    return groups


def _make(table: Table, overlaps: list[list[_Placed]]) -> Plan:
    blocks = _blocks(table, overlaps)
    late_rows = defaultdict(list)
    for block in blocks:
        if block.late:
            late_rows[table.parts[block.row].device].append(block.row)
    early = [block for block in blocks if not block.late]
    return Plan(blocks, early, dict(late_rows))


def _blocks(table: Table, overlaps: list[list[_Placed]]) -> list[Block]:
    """Return a block for each group of overlapping rows, and for each other row with elements."""
    group_of_row: dict[int, list[_Placed]] = {}
    for group in overlaps:
        for placed in group:
            group_of_row[placed.row] = group
    late = {row for row in table.late if _can_wait(table.entries[row])}
    blocks = []
    for row, entry in enumerate(table.entries):
        if row in group_of_row:
            group = group_of_row[row]
            if row == group[0].row:
                blocks.append(_shared_block(group, table.entries, late))
        elif 0 not in entry.shape:
            blocks.append(_lone_block(row, entry, row in late, row in table.row_major))
    return blocks


def _can_wait(entry: TableEntry) -> bool:
    """Return whether another thread may copy a tensor while training goes on."""
    return entry.is_literal and entry.info.device in ("cpu", "cuda")


def _lone_block(row: int, entry: TableEntry, may_be_late: bool, row_major: bool) -> Block:
    """Return the block of a tensor that overlaps no other, which is stored without its gaps."""
    strides, order, is_as_in_memory = _packing(entry.shape, entry.strides, row_major)
    name = entry.info.name
    size = prod(entry.shape) * ITEM_SIZES[entry.info.dtype]
    members = (Member(row, 0, entry.start, entry.shape, strides),)
    parameters = _parameters(entry, 0, size)
    is_late = may_be_late and is_as_in_memory
    return Block(row, name, size, members, parameters, entry.role, entry.steady, is_late, order)


@lru_cache(maxsize=4096)
def _packing(shape: Shape, strides: Shape, row_major: bool) -> _Packing:
    """Return a tensor's layout in a file: its own without gaps, or row-major if that is asked."""
    row_major_strides = views.dense_strides(shape)
    is_contiguous = views.same_layout(shape, strides, row_major_strides)
    if row_major:
        return _Packing(row_major_strides, None, is_contiguous)
    if is_contiguous:
        return _Packing(strides, None, True)
    order = tuple(views.packing_order(strides))
    packed = views.dense_strides(shape, order)
    return _Packing(packed, order, views.same_layout(shape, strides, packed))


def _shared_block(group: list[_Placed], all_entries: list[TableEntry], late: set[int]) -> Block:
    """Return the block of tensors that overlap, which is their range of the storage as it is."""
    entries = [all_entries[placed.row] for placed in group]
    start = min(placed.first_byte for placed in group)
    # Rounded down, so that every member is aligned in the block as it is in the storage.
    start -= start % max(ITEM_SIZES[entry.info.dtype] for entry in entries)
    members: list[Member] = []
    parameters: list[Parameter] = []
    size = 0
    for placed, entry in zip(group, entries):
        skip = placed.first_byte - start
        stop = skip + span(entry.shape, entry.strides) * ITEM_SIZES[entry.info.dtype]
        members.append(Member(placed.row, skip, entry.start, entry.shape, entry.strides))
        parameters += _parameters(entry, skip, stop)
        size = max(size, stop)
    return Block(
        row=members[0].row,
        name=entries[0].info.name,
        size=size,
        members=tuple(members),
        parameters=tuple(parameters),
        role=min((entry.role for entry in entries), key=ROLES.index),
        steady=entries[0].steady if all(entry.steady for entry in entries) else None,
        late=all(placed.row in late for placed in group),
    )


def _parameters(entry: TableEntry, start: int, stop: int) -> tuple[Parameter, ...]:
    """Return one `Parameter` for a range of a block, or none if the entry is not a parameter."""
    if entry.is_trained is None:
        return ()
    return (Parameter(start, stop, entry.info.dtype, entry.is_trained),)


def sources(blocks: list[Block], table: Table) -> dict[int, Tensor]:
    """Return, by row, a tensor whose row-major bytes are those of each block.

    Each is a view of its own, so it is not affected if the live tensor is given other memory.
    """
    by_row = {}
    for block in blocks:
        source = table.parts[block.row].detach()
        if block.order:
            source = source.permute(block.order)
        elif len(block.members) > 1:
            first_byte, _ = views.byte_range(source)
            start = first_byte - block.members[0].skip
            source = views.storage_bytes(source, start, start + block.size)
        by_row[block.row] = source
    return by_row
