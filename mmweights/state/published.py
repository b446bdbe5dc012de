"""Read weights that transformers or PEFT renamed, split or joined on their way to the disk.

The library's own saving code is run on stand-ins, which are tensors with no values. What comes out
are views of what went in, which tell where in the model each saved tensor belongs. Nothing is
copied for this: a weight gets a new row in the tensor table, whose shards lie in the saved tensors.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mmweights.errors import join_first_few
from mmweights.format import nodes
from mmweights.format.records import ITEM_SIZES, Node, Shape, Shard, TensorInfo
from mmweights.state import pretrained
from mmweights.state.names import Tree
from mmweights.state.plan import LoadContext
from mmweights.transfer import views

_CONVERSIONS = "transformers.core_model_loading"  # The module that renames, splits and joins.
_NO_LONGER_SAVED = ("rotary_emb.inv_freq", "position_ids")  # Buffers, in many models.


class _Part(NamedTuple):
    """A view of a stand-in, and the index in a written tensor at which it starts."""

    view: Tensor
    start: Shape


class _Piece(NamedTuple):
    """A box of one of the model's weights, and where its values are saved."""

    weight: str
    dtype: str
    shard: Shard


class _Joins(TorchFunctionMode):
    """A mode that keeps views of stand-ins from being copied, and records what was joined."""

    def __init__(self) -> None:
        super().__init__()
        self._parts: dict[int, list[_Part]] = {}  # By the id of the joined tensor.
        self._joined: list[Tensor] = []  # Kept alive, so that no id is used twice.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.contiguous, Tensor.clone, Tensor.cpu) and args[0].is_meta:
            return args[0]
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is torch.cat:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            self._record(result, args[0], dim)
        return result

    def _record(self, joined: Tensor, tensors: list[Tensor], dim: int) -> None:
        parts = []
        start = [0] * joined.ndim
        for tensor in tensors:
            parts.append(_Part(tensor, tuple(start)))
            if tensor.numel():
                start[dim] += tensor.shape[dim]
        self._parts[id(joined)] = parts
        self._joined.append(joined)

    def parts_of(self, tensor: Tensor) -> list[_Part]:
        """Return what a tensor was joined from, or else the tensor itself."""
        return self._parts.get(id(tensor)) or [_Part(tensor, (0,) * tensor.ndim)]


@dataclass(frozen=True)
class _Trace:
    """What a library's saving code made of the stand-ins for a model's weights."""

    stand_ins: dict[str, Tensor]  # By the model's names.
    written: dict[str, Tensor]  # By the names on disk.
    joins: _Joins
    name_by_storage: dict[int, str]

    def weight_behind(self, view: Tensor) -> str | None:
        """Return the name of the weight whose stand-in this is a view of."""
        return self.name_by_storage.get(id(view.untyped_storage()))

    def explains(self, saved: dict[str, Node]) -> bool:
        """Return whether a file has some name that the library writes and the model lacks."""
        return any(key in saved and key not in self.stand_ins for key in self.written)


def in_memory(
    tree: Tree, prefix: str, saved: dict[str, Node], load: LoadContext
) -> dict[str, Node]:
    """Return saved weights under the names, and in the shapes, that the model has.

    `prefix` stands before this model's names in the load's report, which gets any problems.
    """
    model = tree.root
    never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    load.weights.kept.update(prefix + name for name in never_saved)
    has_conversions = hasattr(model, "save_pretrained") and _CONVERSIONS in sys.modules
    if not (has_conversions or pretrained.is_adapted(model)):
        return saved
    stand_ins = pretrained.stand_ins_for(pretrained.tensors_of(tree))
    if not stand_ins.keys() <= saved.keys():
        trace = _trace_saving(model, stand_ins, saved)
        if trace.explains(saved):
            if pretrained.is_adapted(model):
                _keep_base_model(model, trace, prefix, load)
            saved = _undo(trace, saved, prefix, load)
    return _without_retired(model, saved, stand_ins)


def _trace_saving(model: Any, stand_ins: dict[str, Tensor], saved: Container[str]) -> _Trace:
    """Run the code that the model's library runs on a state_dict before it writes it."""
    with _Joins() as joins:
        if pretrained.is_adapted(model):
            written = pretrained.as_peft_writes(model, stand_ins, saved)
        elif pretrained.is_transformers(model):
            written = sys.modules[_CONVERSIONS].revert_weight_conversion(model, dict(stand_ins))
        else:
            written = stand_ins
    name_by_storage = {id(tensor.untyped_storage()): name for name, tensor in stand_ins.items()}
    return _Trace(stand_ins, written, joins, name_by_storage)


def _keep_base_model(model: Any, trace: _Trace, prefix: str, load: LoadContext) -> None:
    """Have the load leave alone what an adapter's file lacks, unless the adapter needs that."""
    in_file = set(map(trace.weight_behind, trace.written.values()))
    not_in_file = [name for name in trace.stand_ins if name not in in_file]
    load.weights.kept.update(prefix + name for name in not_in_file)
    if encoder := pretrained.in_prompt_encoder(model, not_in_file):
        load.report.conflicts.append(
            f"{join_first_few(encoder)}: PEFT saves only the prompts that these produce, which "
            "load into a model built with inference_mode=True"
        )


def _undo(trace: _Trace, saved: dict[str, Node], prefix: str, load: LoadContext) -> dict[str, Node]:
    """Return the saved weights as they were before the library renamed, split or joined them."""
    result = {key: node for key, node in saved.items() if key not in trace.written}
    pieces_by_weight: dict[str, list[_Piece]] = defaultdict(list)
    for key, written in trace.written.items():
        if key not in saved:
            continue
        weight = trace.weight_behind(written)
        if weight and written is trace.stand_ins[weight]:  # It was renamed at most.
            result[weight] = saved[key]
            continue
        info = load.loader.info(nodes.tensor_row(saved[key]))
        for piece in _pieces_in(info, written, trace, prefix + key, load):
            pieces_by_weight[piece.weight].append(piece)
    for weight, pieces in pieces_by_weight.items():
        if whole := _put_together(prefix + weight, trace.stand_ins[weight], pieces):
            result[weight] = nodes.tensor(load.loader.reader.add_row(whole))
    return result


def _pieces_in(
    saved: TensorInfo, written: Tensor, trace: _Trace, label: str, load: LoadContext
) -> list[_Piece]:
    """Return the pieces of weights that a saved tensor holds, and report if it does not fit."""
    if saved.shape != written.shape:
        problem = f"saved {list(saved.shape)}, model has {list(written.shape)}"
        load.report.mismatched[label] = problem
        return []
    pieces = []
    for part in trace.joins.parts_of(written):
        weight = trace.weight_behind(part.view)
        shard = _shard_of(part, trace.stand_ins[weight], saved) if weight else None
        if not (weight and shard):
            load.report.conflicts.append(
                f"{label}: only from_pretrained can undo how it was stored"
            )
            break
        pieces.append(_Piece(weight, saved.dtype, shard))
    return pieces


def _shard_of(part: _Part, whole: Tensor, saved: TensorInfo) -> Shard | None:
    """Return the box of `whole` that a part shows, with its place in a saved tensor.

    There is none if the part's elements are not a box.
    """
    if len(saved.shards) != 1:
        return None
    view = part.view
    source = saved.shards[0]
    offset = source.offset + views.distance(part.start, source.strides) * ITEM_SIZES[saved.dtype]
    start = tuple(map(int, np.unravel_index(int(view.storage_offset()), whole.shape)))
    is_reshaped = view.numel() == whole.numel() and view.is_contiguous()
    is_saved_flat = views.same_layout(view.shape, source.strides, views.dense_strides(view.shape))
    if is_reshaped and is_saved_flat:
        return Shard(source.file, offset, start, tuple(whole.shape), whole.stride())
    # Each dimension of the view must run along one of the whole's, which its stride tells.
    dim_by_stride = {whole.stride(dim): dim for dim in range(whole.ndim) if whole.shape[dim] > 1}
    shape = [1] * whole.ndim
    strides = [1] * whole.ndim
    for size, stride, saved_stride in zip(view.shape, view.stride(), source.strides):
        if size > 1:
            dim = dim_by_stride.pop(stride, None)
            if dim is None or start[dim] + size > whole.shape[dim]:
                return None
            shape[dim] = size
            strides[dim] = saved_stride
    return Shard(source.file, offset, start, tuple(shape), tuple(strides))


def _put_together(name: str, stand_in: Tensor, pieces: list[_Piece]) -> TensorInfo | None:
    """Return the row for a weight, if its pieces have one dtype and make up all of it."""
    dtypes = {piece.dtype for piece in pieces}
    shards = tuple(piece.shard for piece in pieces)
    if len(dtypes) > 1 or sum(prod(shard.shape) for shard in shards) != stand_in.numel():
        return None
    return TensorInfo(name, dtypes.pop(), tuple(stand_in.shape), shards)


def _without_retired(
    model: Any, saved: dict[str, Node], names_in_model: Container[str]
) -> dict[str, Node]:
    """Drop what older versions of a model saved, and from_pretrained passes over."""
    patterns = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    buffers = [name for name, _ in model.named_buffers()]
    for ending in _NO_LONGER_SAVED:
        if any(name.endswith(ending) for name in buffers):
            patterns.append(f"{ending}$")
    return {
        name: node
        for name, node in saved.items()
        if name in names_in_model or not any(re.search(pattern, name) for pattern in patterns)
    }
