"""Collect the tensors of a save, and plan the blocks of bytes that hold them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from mmweights.format.records import MAX_DIMENSIONS, MAX_TENSORS, Entry, Shape
from mmweights.format.values import refuse, type_name
from mmweights.tensors import layout, private
from mmweights.transfer import views

# A tensor with two roles goes in the earlier one's file, so that weights load without the rest.
ROLES = ("model", "extra", "optimizer")


@dataclass(slots=True)
class Row:
    entry: Entry  # With no shards yet.
    whole: Tensor
    local: Tensor
    start: Shape
    role: str
    aliases: list[str] = field(default_factory=list)
    still: str | None = None  # "frozen" or "buffer": likely to be the same at the next save.


class Member(NamedTuple):
    row: int
    skip: int
    start: Shape
    shape: Shape
    strides: Shape


class Block(NamedTuple):
    """What becomes an extent: the row-major bytes of `source`, and the rows found in them."""

    name: str
    source: Tensor
    members: list[Member]
    role: str
    still: str | None


class Table:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._known: dict[Hashable, int] = {}

    def add(self, tensor: Tensor, name: str, role: str, still: str | None = None) -> int:
        """Return a tensor's row, which tied tensors share."""
        local, start = _checked(tensor, name)
        index = self._known.setdefault(layout.identity(tensor), len(self.rows))
        if index < len(self.rows):
            row = self.rows[index]
            row.aliases.append(name)
            row.role = min(row.role, role, key=ROLES.index)
            return index
        if index >= MAX_TENSORS:
            raise refuse(name, f"a checkpoint holds at most {MAX_TENSORS:,} tensors")
        device = "cpu" if local.is_cpu else local.device.type
        entry = Entry(name, layout.DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), (), device)
        self.rows.append(Row(entry, tensor, local, start, role, still=still))
        return index

    def ties(self) -> list[list[str]]:
        return [[row.entry.name, *row.aliases] for row in self.rows if row.aliases]

    def blocks(self) -> list[Block]:
        groups = layout.overlaps([row.local for row in self.rows])
        grouped = {index: group for group in groups for index in group}
        blocks = []
        for index, row in enumerate(self.rows):
            if index in grouped:
                if index == grouped[index][0]:
                    blocks.append(self._shared(grouped[index]))
            elif row.local.numel():
                source, strides = row.local, row.local.stride()
                if not source.is_contiguous():
                    order = views.memory_order(strides) if 0 not in strides else range(source.ndim)
                    strides = views.dense_strides(source.shape, order)
                    source = source.detach().permute(*order)
                member = Member(index, 0, row.start, tuple(row.local.shape), strides)
                blocks.append(Block(row.entry.name, source, [member], row.role, row.still))
        return blocks

    def _shared(self, group: list[int]) -> Block:
        rows = [self.rows[index] for index in group]
        ranges = [views.byte_range(row.local) for row in rows]
        first, last = min(ranges)[0], max(end for _, end in ranges)
        first -= first % max(row.local.element_size() for row in rows)
        members = [
            Member(index, at - first, row.start, tuple(row.local.shape), row.local.stride())
            for index, row, (at, _) in zip(group, rows, ranges)
        ]
        role = min((row.role for row in rows), key=ROLES.index)
        still = rows[0].still if all(row.still for row in rows) else None
        source = views.storage_bytes(rows[0].local, first, last)
        return Block(rows[0].entry.name, source, members, role, still)


def _checked(tensor: Any, name: str) -> tuple[Tensor, Shape]:
    """Return the local part of a tensor that a plain copy of its memory would store faithfully."""
    if type(tensor) not in (Tensor, nn.Parameter) and layout.is_sharded(tensor):
        if any(placement.is_partial() for placement in tensor.placements):
            raise refuse(
                name, "a DTensor with a Partial placement has no value until it is reduced"
            )
        if tensor.device_mesh.get_coordinate() is None:
            raise refuse(name, "this rank is not part of the DTensor's mesh")
    local, start = layout.local_part(tensor)
    if not private.is_ordinary(type(local)):
        raise refuse(
            name, f"the tensor subclass {type_name(local)} would come back as a plain tensor"
        )
    if local.is_meta:
        raise refuse(name, "it is on the meta device, and has no values")
    if not layout.is_strided(local):
        raise refuse(name, "nested and MKL-DNN tensors are not supported")
    if local.dtype not in layout.DTYPE_NAMES or local.ndim > MAX_DIMENSIONS:
        raise refuse(name, f"a {local.ndim}-dimensional tensor of {local.dtype} is not supported")
    if views.is_freed(local):
        raise refuse(name, "its storage has been freed")
    return local, start
