"""Read weights that transformers or PEFT renamed, split or joined on their way to the disk.

The library's own saving code is run on tensors with no values. What comes out are views of what
went in, which tell where in the model each saved tensor belongs. Nothing is copied for this.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mmweights.errors import join_first_few
from mmweights.format.records import ITEM_SIZES, Node, Shape, Shard, TensorInfo
from mmweights.format.values import tensor_row
from mmweights.state.names import Tree
from mmweights.state.plan import Load
from mmweights.state.pretrained import active_adapter, is_adapted, is_transformers
from mmweights.transfer import views

_NO_LONGER_SAVED = ("rotary_emb.inv_freq", "position_ids")  # Buffers, in many models.


def in_memory(tree: Tree, prefix: str, saved: dict[str, Node], load: Load) -> dict[str, Node]:
    """Saved weights under the names, and in the shapes, that the model has."""
    model = tree.root
    load.weights.kept.update(
        prefix + n for n in getattr(model, "_keys_to_ignore_on_save", ()) or ()
    )
    adapted = is_adapted(model)
    if not (adapted or (hasattr(model, "save_pretrained") and _conversions())):
        return saved
    twins = {
        tree.to_name(key): torch.empty(value.shape, dtype=value.dtype, device="meta")
        for key, value in model.state_dict().items()
        if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value)
    }
    if twins.keys() <= saved.keys():
        return _without_retired(model, saved, twins)
    with _Tracing() as trace:
        written = (_adapter if adapted else _pretrained)(model, dict(twins))
    if len(written.keys() & saved.keys()) <= len(twins.keys() & written.keys() & saved.keys()):
        return _without_retired(model, saved, twins)  # It has the model's own names.
    names = {id(twin.untyped_storage()): name for name, twin in twins.items()}
    if adapted:
        adapter = {names.get(id(tensor.untyped_storage())) for tensor in written.values()}
        load.weights.kept.update(prefix + name for name in twins.keys() - adapter)
        own = f"prompt_encoder.{active_adapter(model)}."
        if encoder := [n for n in twins.keys() - adapter if n.startswith(own)]:
            load.report.conflicts.append(
                f"{join_first_few(sorted(encoder))}: PEFT saves only the prompts that these "
                "produce, which "
                "load into a model built with inference_mode=True"
            )
    result = {name: node for name, node in saved.items() if name not in written}
    found: dict[str, list[tuple[str, Shard]]] = defaultdict(list)
    for key in filter(saved.__contains__, written):
        parts, row = [*trace.parts(written[key])], tensor_row(saved[key])
        owners = [names.get(id(part.untyped_storage()), "") for part, _ in parts]
        if len(parts) == 1 and written[key] is twins.get(owners[0]):
            result[owners[0]] = saved[key]
            continue
        info = load.loader.info(row)
        if info.shape != written[key].shape:
            problem = f"saved {list(info.shape)}, model has {list(written[key].shape)}"
            load.report.mismatched[prefix + key] = problem
            continue
        for owner, (part, at) in zip(owners, parts):
            if not (shard := owner and _shard(part, at, twins[owner], info)):
                load.report.conflicts.append(
                    f"{prefix}{key}: only from_pretrained can undo how it was stored"
                )
                break
            found[owner].append((info.dtype, shard))
    for name, pieces in found.items():
        dtypes, shards = zip(*pieces)
        if len(set(dtypes)) == 1 and sum(prod(s.shape) for s in shards) == twins[name].numel():
            info = TensorInfo(prefix + name, dtypes[0], tuple(twins[name].shape), shards)
            result[name] = "tensor", load.loader.reader.add_row(info)
    return _without_retired(model, result, twins)


def _without_retired(model: Any, saved: dict[str, Node], own: Container[str]) -> dict[str, Node]:
    """Drop what older versions of a model saved, and from_pretrained passes over."""
    patterns = [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    buffers = [name for name, _ in model.named_buffers()]
    patterns += [f"{end}$" for end in _NO_LONGER_SAVED if any(n.endswith(end) for n in buffers)]
    return {
        name: node
        for name, node in saved.items()
        if name in own or not any(re.search(pattern, name) for pattern in patterns)
    }


def _conversions() -> Any:
    return sys.modules.get("transformers.core_model_loading")


def _pretrained(model: Any, state: dict[str, Tensor]) -> Any:
    is_theirs = is_transformers(model)
    return _conversions().revert_weight_conversion(model, state) if is_theirs else state


def _adapter(model: Any, state: dict[str, Tensor]) -> Any:
    peft, adapter = sys.modules["peft"], active_adapter(model)
    written = peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    # With save_embedding_layers, a trained copy of an embedding is written a second time.
    copies = (name for name in state if f".modules_to_save.{adapter}." in name)
    written |= {name.replace(f"_to_save.{adapter}.", "_to_save."): state[name] for name in copies}
    if "prompt_embeddings" in written:
        written["prompt_embeddings"] = state[f"prompt_encoder.{adapter}.embedding.weight"]
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    return {prefix + name: tensor for name, tensor in written.items()}


class _Tracing(TorchFunctionMode):
    """Keeps views from being copied, and notes what was joined."""

    def __init__(self) -> None:
        super().__init__()
        self._joined: dict[int, tuple[Tensor, list[Tensor], int]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.contiguous, Tensor.clone, Tensor.cpu) and args[0].is_meta:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.cat:
            dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
            self._joined[id(result)] = result, list(args[0]), dim
        return result

    def parts(self, tensor: Tensor) -> Iterator[tuple[Tensor, Shape]]:
        """What a tensor was made of, with where in it each part starts."""
        _, parts, dim = self._joined.get(id(tensor), (tensor, [], 0))
        start = [0] * tensor.ndim
        if not parts:
            yield tensor, tuple(start)
        for part in parts:
            yield part, tuple(start)
            start[dim] += part.shape[dim]


def _shard(view: Tensor, at: Shape, whole: Tensor, saved: TensorInfo) -> Shard | None:
    """The box of `whole` that a view shows, read from a place in a saved tensor."""
    if len(saved.shards) != 1:
        return None
    file, offset, _, _, steps = saved.shards[0]
    offset += views.distance(at, steps) * ITEM_SIZES[saved.dtype]
    start = tuple(map(int, np.unravel_index(int(view.storage_offset()), whole.shape)))
    is_flat = views.same_layout(view.shape, steps, views.dense_strides(view.shape))
    if view.numel() == whole.numel() and view.is_contiguous() and is_flat:
        return Shard(file, offset, start, tuple(whole.shape), whole.stride())
    dims = {stride: dim for dim, stride in enumerate(whole.stride()) if whole.shape[dim] > 1}
    shape, strides = [1] * whole.ndim, [1] * whole.ndim
    for size, stride, step in zip(view.shape, view.stride(), steps):
        if size > 1:
            if (dim := dims.pop(stride, None)) is None or start[dim] + size > whole.shape[dim]:
                return None
            shape[dim], strides[dim] = size, step
    return Shard(file, offset, start, tuple(shape), tuple(strides))
