"""Build an optimizer's state for each parameter, with the right device, dtype, strides and memory.

A moment is a tensor of state with a value for each element of its parameter, such as Adam's.
"""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from mmweights.format import nodes
from mmweights.format.records import Node, Shape, TensorInfo
from mmweights.ranks import shards
from mmweights.state.plan import Copy
from mmweights.tensors import classes, codec, layout
from mmweights.tensors.layout import is_copyable, tensors_in
from mmweights.tensors.loader import CPU, Loader
from mmweights.transfer import views

# Most optimizers keep these scalars on the host, unless the group is fused or capturable.
_COUNTERS = ("step", "mu_product")
# A value with one of these tags is built from its tensors just as they were saved.
_BUILT_AS_SAVED = {"ndarray", *codec.READING} - {"subclass"}


class Owner(NamedTuple):
    """The parameter that some state belongs to."""

    parameter: Tensor
    group: dict[str, Any]  # Its settings.
    saved_dtype: str | None
    saved_weight: TensorInfo | None
    repeat: int  # How many parameters before it got this same state, as when a tie is undone.
    is_torchs: bool  # Its optimizer is torch's, so all state of the parameter's shape is a moment.


class _Form(NamedTuple):
    """All about a tensor but its values."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device


class Moments:
    """The building of one optimizer's state, in the tensors that it already has where they fit."""

    def __init__(self, loader: Loader, parameters: list[Tensor], builders: codec.Builders) -> None:
        self._loader = loader
        self._parameters = parameters
        self._builders = builders
        self._built: dict[tuple[int, int], Tensor] = {}  # By row and by the owner's `repeat`.
        self.copies: list[Copy] = []  # The rows that have yet to go into live tensors.

    @cached_property
    def _taken(self) -> set[int]:
        """The addresses of the memory that no further state may be loaded into."""
        return {_address(parameter) for parameter in self._parameters if not is_lazy(parameter)}

    def build(self, node: Node, old: Any, owner: Owner) -> Any:
        """Return one parameter's state. `old` is the state that it has now."""
        if type(node) is not dict:
            return self._build_value(node, old, owner, key=None)
        old_values = old if isinstance(old, dict) else {}
        return {
            key: self._build_value(child, old_values.get(key), owner, key)
            for key, child in node.items()
        }

    def _build_value(self, node: Node, old: Any, owner: Owner, key: str | None) -> Any:
        loader = self._loader
        tags = nodes.tags(node)
        if tags & _BUILT_AS_SAVED or self._shared_memory(node, owner):
            device = CPU if "ndarray" in tags else owner.parameter.device
            return codec.decode(
                node, lambda row: loader.owned(row, device), loader.check, self._builders
            )
        # The tensors of the old value are offered to those of the new one in their order.
        old_tensors = (leaf for tensor in tensors_in(old) for leaf in classes.leaves(tensor))
        # What is inside a subclass, such as a quantized moment, keeps its own dtype and strides.
        follows_parameter = "subclass" not in tags

        def tensor_for(row: int) -> Tensor:
            old_tensor = next(old_tensors, None)
            if (row, owner.repeat) not in self._built:
                form = _form_for(loader.info(row), owner, key, follows_parameter)
                self._built[row, owner.repeat] = self._tensor(row, form, old_tensor, owner)
            return self._built[row, owner.repeat]

        new = codec.decode(node, tensor_for, loader.check, self._builders)
        return old if classes.is_same(old, new) else new

    def _shared_memory(self, node: Node, owner: Owner) -> bool:
        """Return whether a value overlapped another tensor when saved, and can do so again."""
        if owner.repeat or shards.is_sharded(owner.parameter):
            return False
        return any(map(self._loader.overlaps, nodes.rows(node)))

    def _tensor(self, row: int, form: _Form, old: Any, owner: Owner) -> Tensor:
        """Return the tensor that is to get a row's values: the old one if it fits, or a new one."""
        new = shards.empty_state(form.shape, form.dtype, owner.parameter)
        if new is not None:
            is_same_kind = shards.placements(old) == shards.placements(new)
            form = _Form(new.shape, new.stride(), new.dtype, new.device)
        else:
            self._loader.need(row)  # The files must have their sizes before those are allocated.
            is_same_kind = type(old) is Tensor and is_copyable(old)
        if is_same_kind and _has_form(old, form) and _address(old) not in self._taken:
            self._taken.add(_address(old))
            self._loader.need(row, old)
            self.copies.append((row, old))
            return old  # type: ignore[no-any-return]
        if new is None:
            new = torch.empty_strided(
                form.shape, form.strides, dtype=form.dtype, device=form.device
            )
        return self._loader.fill(row, new)


def _form_for(info: TensorInfo, owner: Owner, key: str | None, follows_parameter: bool) -> _Form:
    """Return the form that a saved tensor of state is to have, given its parameter's form now."""
    strides = layout.saved_strides(info)
    dtype = layout.dtype_of(info.dtype)
    if key in _COUNTERS and not info.shape:
        return _Form(info.shape, strides, dtype, _counter_device(info, owner))
    if follows_parameter:
        strides = _strides_like_parameter(info, strides, owner)
        dtype = _dtype_like_parameter(info, dtype, owner)
    # Some optimizers keep their state off the accelerator.
    was_offloaded = (
        owner.saved_weight and owner.saved_weight.device != "cpu" and info.device == "cpu"
    )
    return _Form(info.shape, strides, dtype, CPU if was_offloaded else owner.parameter.device)


def _counter_device(info: TensorInfo, owner: Owner) -> torch.device:
    if info.device != "cpu" or owner.group.get("fused") or owner.group.get("capturable"):
        return owner.parameter.device
    return CPU


def _strides_like_parameter(info: TensorInfo, saved_strides: Shape, owner: Owner) -> Shape:
    """Return the parameter's strides for a moment, and the saved ones for any other state.

    Fused kernels walk a parameter and its state in memory order, and check nothing.
    """
    parameter = owner.parameter
    if not _is_moment(info, saved_strides, owner):
        return saved_strides
    if parameter.is_contiguous():
        return parameter.stride()
    if 0 in parameter.stride():
        return saved_strides
    return views.packed_strides(parameter.shape, parameter.stride())


def _is_moment(info: TensorInfo, saved_strides: Shape, owner: Owner) -> bool:
    """Return whether some state was laid out like its parameter.

    To give any other state new strides could change the results.
    """
    parameter = owner.parameter
    if is_lazy(parameter) or not layout.is_strided(parameter) or info.shape != parameter.shape:
        return False
    if owner.is_torchs:
        return True
    weight = owner.saved_weight
    weight_strides = layout.saved_strides(weight) if weight else parameter.stride()
    return views.same_layout(info.shape, saved_strides, weight_strides)


def _dtype_like_parameter(info: TensorInfo, saved_dtype: torch.dtype, owner: Owner) -> torch.dtype:
    """Return the parameter's dtype for state that was saved in the parameter's, else the saved one.

    So such state follows its parameter into another precision.
    """
    parameter = owner.parameter
    if info.dtype != owner.saved_dtype or not saved_dtype.is_floating_point:
        return saved_dtype
    # A scalar may have that dtype by chance, unless the parameter is a scalar too.
    is_per_element = bool(info.shape) or (not is_lazy(parameter) and parameter.ndim == 0)
    return parameter.dtype if is_per_element else saved_dtype


def _has_form(tensor: Tensor, form: _Form) -> bool:
    if (tensor.shape, tensor.dtype, tensor.device) != (form.shape, form.dtype, form.device):
        return False
    return views.same_layout(form.shape, tensor.stride(), form.strides)


def _address(tensor: Tensor) -> int:
    """Return where a tensor's values start, or its id if it has no such place."""
    if not is_copyable(tensor) or tensor.is_meta:
        return id(tensor)
    local, _ = shards.local_part(tensor)
    return local.data_ptr()
