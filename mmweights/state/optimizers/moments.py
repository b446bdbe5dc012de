"""Where an optimizer's per-parameter state goes: its device, dtype, strides and memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from mmweights.format import contents
from mmweights.format.records import Node, Shape, TensorInfo
from mmweights.ranks import shards
from mmweights.tensors import classes, codec, layout
from mmweights.tensors.layout import is_copyable, tensors_in
from mmweights.tensors.loader import CPU, Loader
from mmweights.transfer import views

# Most optimizers keep these scalars on the host, unless the group is fused or capturable.
_COUNTERS = ("step", "mu_product")


@dataclass(frozen=True)
class Owner:
    """The parameter that some state belongs to."""

    parameter: Tensor
    group: dict[str, Any]
    saved_dtype: str | None
    saved: TensorInfo | None
    repeat: int  # How many parameters before it got this same state, as when a tie is undone.
    is_torchs: bool  # Then all state of the parameter's shape is a moment.


class _Form(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device


class Moments:
    """Builds state from nodes, in the tensors that the optimizer already has where they fit."""

    def __init__(self, loader: Loader, parameters: list[Tensor], more: codec.Builders) -> None:
        self._loader, self._more = loader, more
        self._made: dict[tuple[int, int], Tensor] = {}
        self._taken = {_address(p) for p in parameters if not is_lazy(p)}
        self.copies: list[tuple[int, Tensor]] = []  # Rows that are still to go into live tensors.

    def build(self, node: Node, old: Any, owner: Owner, key: Any = None) -> Any:
        if type(node) is dict and key is None:
            olds = old if isinstance(old, dict) else {}
            return {k: self.build(v, olds.get(k), owner, k) for k, v in node.items()}
        loader, tags = self._loader, contents.tags(node)
        shared = not owner.repeat and not shards.is_sharded(owner.parameter)
        shared = shared and any(map(loader.overlaps, contents.rows(node)))
        if shared or tags & {"ndarray", *codec.READING} - {"subclass"}:
            device = CPU if "ndarray" in tags else owner.parameter.device
            return codec.decode(
                node, lambda row: loader.owned(row, device), loader.check, self._more
            )
        reusable = (leaf for tensor in tensors_in(old) for leaf in classes.leaves(tensor))
        follows = "subclass" not in tags

        def tensor(row: int) -> Tensor:
            place, candidate = (row, owner.repeat), next(reusable, None)
            if place not in self._made:
                self._made[place] = self._tensor(row, candidate, owner, key, follows)
            return self._made[place]

        new = codec.decode(node, tensor, loader.check, self._more)
        return old if classes.is_same(old, new) else new

    def _tensor(self, row: int, old: Any, owner: Owner, key: Any, follows: bool) -> Tensor:
        loader, like = self._loader, owner.parameter
        info = loader.info(row)
        form = _form(info, owner, key, follows)
        if (new := shards.empty_state(form.shape, form.dtype, like)) is not None:
            fits = shards.placements(old) == shards.placements(new)
            form = _Form(new.shape, new.stride(), new.dtype, new.device)
        else:
            loader.need(row)  # The files must have their sizes before those are allocated.
            fits = type(old) is Tensor and is_copyable(old)
        if fits and _has(old, form) and _address(old) not in self._taken:
            self._taken.add(_address(old))
            loader.need(row, old)
            self.copies.append((row, old))
            return old  # type: ignore[no-any-return]
        if new is None:
            new = torch.empty_strided(*form[:2], dtype=form.dtype, device=form.device)
        return loader.fill(row, new)


def _is_moment(info: TensorInfo, owner: Owner) -> bool:
    """Whether some state was laid out like its parameter. Other strides may change the results."""
    like = owner.parameter
    if is_lazy(like) or not layout.is_strided(like) or info.shape != like.shape:
        return False
    theirs = layout.saved_strides(owner.saved) if owner.saved else like.stride()
    return owner.is_torchs or views.same_layout(info.shape, layout.saved_strides(info), theirs)


def _form(info: TensorInfo, owner: Owner, key: Any, follows: bool) -> _Form:
    like, dtype = owner.parameter, layout.dtype_of(info.dtype)
    strides, device = layout.saved_strides(info), like.device
    if key in _COUNTERS and not info.shape:
        on_device = info.device != "cpu" or any(map(owner.group.get, ("fused", "capturable")))
        return _Form(info.shape, strides, dtype, device if on_device else CPU)
    if owner.saved and info.device == "cpu" != owner.saved.device:
        device = CPU  # This optimizer keeps state off the accelerator.
    if follows and _is_moment(info, owner):
        # Fused kernels walk a parameter and its state in memory order, and check nothing.
        if like.is_contiguous():
            strides = like.stride()
        elif 0 not in like.stride():
            strides = views.packed_strides(like.shape, like.stride())
    # State in its parameter's dtype follows it into another precision. A scalar may have that
    # dtype by chance.
    per_element = info.shape or (not is_lazy(like) and not like.ndim)
    if follows and per_element and info.dtype == owner.saved_dtype and dtype.is_floating_point:
        dtype = like.dtype
    return _Form(info.shape, strides, dtype, device)


def _has(tensor: Tensor, form: _Form) -> bool:
    alike = (tensor.shape, tensor.dtype, tensor.device) == (form.shape, form.dtype, form.device)
    return alike and views.same_layout(form.shape, tensor.stride(), form.strides)


def _address(tensor: Tensor) -> int:
    if not is_copyable(tensor) or tensor.is_meta:
        return id(tensor)
    return shards.local_part(tensor)[0].data_ptr()
