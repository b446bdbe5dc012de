"""Collect the tensors of a save, and plan the blocks of bytes that hold them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from mmweights.format.outline import Outline
from mmweights.format.records import MAX_DIMENSIONS, MAX_TENSORS, Contents, Shape, TensorInfo
from mmweights.format.values import how_to_allow, refuse, type_name
from mmweights.ranks import shards
from mmweights.tensors import layout, private
from mmweights.transfer import views

# A tensor with two roles goes in the earlier one's file, so that weights load without the rest.
ROLES = ("model", "extra", "optimizer")


@dataclass(slots=True)
class LiveTensor:
    info: TensorInfo  # With no shards yet.
    whole: Tensor
    local: Tensor
    start: Shape
    role: str
    aliases: list[str] = field(default_factory=list)
    steady: str | None = None  # "frozen" or "buffer": likely to be the same at the next save.
    row_major: bool = False  # To be stored so, whatever its strides.
    late: bool = False  # Nothing should change it before an optimizer's next step.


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
    steady: str | None


class Table:
    def __init__(self) -> None:
        self.tensors: list[LiveTensor] = []
        self._known: dict[Hashable, int] = {}
        self.inline_bytes = 0  # Of arrays that the manifest holds itself.

    def add(self, tensor: Tensor, name: str, role: str, steady: str | None = None) -> int:
        """Return a tensor's row, which tied tensors share."""
        local, start = _checked(tensor, name)
        row = self._known.setdefault(layout.identity(tensor), len(self.tensors))
        if row < len(self.tensors):
            live = self.tensors[row]
            live.aliases.append(name)
            live.role = min(live.role, role, key=ROLES.index)
            return row
        if row >= MAX_TENSORS:
            raise refuse(name, f"a checkpoint holds at most {MAX_TENSORS:,} tensors")
        device = "cpu" if local.is_cpu else local.device.type
        info = TensorInfo(name, layout.DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), (), device)
        self.tensors.append(LiveTensor(info, tensor, local, start, role, steady=steady))
        return row

    def outline(self, contents: Contents) -> Outline:
        ties = [[live.info.name, *live.aliases] for live in self.tensors if live.aliases]
        return Outline(contents, [live.info for live in self.tensors], ties)

    def blocks(self) -> list[Block]:
        groups = layout.overlaps([live.local for live in self.tensors])
        grouped = {row: group for group in groups for row in group}
        blocks = []
        for row, live in enumerate(self.tensors):
            if row in grouped:
                if row == grouped[row][0]:
                    blocks.append(self._shared(grouped[row]))
            elif live.local.numel():
                source, strides = live.local, live.local.stride()
                if live.row_major:
                    strides = views.dense_strides(source.shape)
                elif not source.is_contiguous():
                    order = views.packing_order(strides)
                    strides = views.dense_strides(source.shape, order)
                    source = source.detach().permute(*order)
                member = Member(row, 0, live.start, tuple(live.local.shape), strides)
                blocks.append(Block(live.info.name, source, [member], live.role, live.steady))
        return blocks

    def _shared(self, group: list[int]) -> Block:
        lives = [self.tensors[row] for row in group]
        ranges = [views.byte_range(live.local) for live in lives]
        first, last = min(ranges)[0], max(end for _, end in ranges)
        first -= first % max(live.local.element_size() for live in lives)
        members = [
            Member(row, at - first, live.start, tuple(live.local.shape), live.local.stride())
            for row, live, (at, _) in zip(group, lives, ranges)
        ]
        role = min((live.role for live in lives), key=ROLES.index)
        steady = lives[0].steady if all(live.steady for live in lives) else None
        source = views.storage_bytes(lives[0].local, first, last)
        return Block(lives[0].info.name, source, members, role, steady)


def _checked(tensor: Any, name: str) -> tuple[Tensor, Shape]:
    """Return the local part of a tensor that a plain copy of its memory would store faithfully."""
    if reason := shards.why_unsaveable(tensor):
        raise refuse(name, reason)
    local, start = shards.local_part(tensor)
    if not private.is_ordinary(type(local)):
        problem = f"the tensor subclass {type_name(local)} would come back as a plain tensor"
        if local is tensor and private.holds_its_values(type(local)):
            problem += f". If you trust it, {how_to_allow(type(local).__name__)}."
        raise refuse(name, problem)
    if local.is_meta:
        raise refuse(name, "it is on the meta device, and has no values")
    if not layout.is_strided(local):
        raise refuse(name, "nested and MKL-DNN tensors are not supported")
    if local.dtype not in layout.DTYPE_NAMES or local.ndim > MAX_DIMENSIONS:
        raise refuse(name, f"a {local.ndim}-dimensional tensor of {local.dtype} is not supported")
    if views.is_freed(local):
        raise refuse(name, "its storage has been freed")
    return local, start
