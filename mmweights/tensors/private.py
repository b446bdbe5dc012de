"""Every use of a torch interface that is not public. tests/tensors/test_private.py guards them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from mmweights.errors import CheckpointError

# Wrappers by class name, with the attribute that holds the real module and whether
# state_dict() shows that attribute in its keys.
_WRAPPERS = {
    "torch.nn.parallel.data_parallel.DataParallel": ("module", True),
    "torch.nn.parallel.distributed.DistributedDataParallel": ("module", True),
    "torch._dynamo.eval_frame.OptimizedModule": ("_orig_mod", True),
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": (
        "_checkpoint_wrapped_module",
        False,
    ),
}
_NORM_LOADERS = (nn.BatchNorm1d._load_from_state_dict, nn.InstanceNorm1d._load_from_state_dict)
EXTRA_STATE = "_extra_state"
_shard_starts: dict[tuple[object, ...], tuple[int, ...]] = {}


def wrapper_attribute(kind: type) -> tuple[str, bool] | None:
    names = (f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)
    return next(filter(None, map(_WRAPPERS.get, names)), None)


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike named_children(), this lists a shared child under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in module._parameters.items() if p is not None}


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The persistent buffers, those that are still unset included."""
    passing = module._non_persistent_buffers_set
    return {name: b for name, b in module._buffers.items() if name not in passing}


def is_norm(module: nn.Module) -> bool:
    """Whether the module's only loading code is torch's upgrade of very old norm layers."""
    return type(module)._load_from_state_dict in _NORM_LOADERS


def sees_loaded_values(module: nn.Module) -> bool:
    """Whether load_state_dict would hand values to code other than torch's plain copy."""
    plain = type(module)._load_from_state_dict is nn.Module._load_from_state_dict
    custom = not (plain or is_norm(module)) or "_load_from_state_dict" in vars(module)
    return custom or bool(module._load_state_dict_pre_hooks)


def has_post_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_post_hooks)


def is_ordinary(kind: type) -> bool:
    """Whether a tensor class leaves all operations to torch, as Parameter does."""
    if kind is Tensor:
        return True
    if not issubclass(kind, nn.Parameter):
        return False
    hooks = ("__torch_function__", "__torch_dispatch__")
    return all(getattr(kind, hook) == getattr(nn.Parameter, hook) for hook in hooks)


def version(tensor: Tensor) -> int | None:
    """Counts the writes to a tensor and its views. Inference mode keeps no count."""
    return None if tensor.is_inference() else tensor._version


def swap(live: Tensor, other: Tensor) -> None:
    """Exchange the contents of two tensors, even between the meta device and a real one."""
    # swap_tensors refuses a tensor with a weak reference, and each weight of an RNN has one.
    alone = live._use_count() == other._use_count() == 1  # type: ignore[attr-defined]
    if alone and weakref.getweakrefs(live):
        torch._C._swap_tensor_impl(live, other)
    else:
        other.__class__ = type(live)
        vars(other).update(vars(live))
        torch.utils.swap_tensors(live, other)


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Unlike indices() and values(), this does not need a coalesced tensor."""
    return tensor._indices(), tensor._values()


def quantized(values: Tensor, scale: Any, zero: Any, axis: int | None) -> Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero)
    return torch._make_per_channel_quantized_tensor(values, scale, zero, axis)


def shard_start(tensor: Any) -> tuple[int, ...]:
    """Where a DTensor's local shard lies in the whole, as torch.distributed.checkpoint sees it."""
    # Torch takes far longer to work this out than a small shard takes to copy.
    mesh = tensor.device_mesh
    key = (tensor.shape, repr(tensor.placements), mesh.shape, repr(mesh.get_coordinate()))
    if key not in _shard_starts:
        _shard_starts[key] = _shard_start(tensor)
    return _shard_starts[key]


def _shard_start(tensor: Any) -> tuple[int, ...]:
    mesh = list(zip(tensor.device_mesh.shape, tensor.placements))
    for at, (size, placement) in enumerate(mesh):
        # A strided shard is one box only where later shards of that dimension undo the stride.
        if size > 1 and hasattr(placement, "split_factor"):
            later = (n for n, p in mesh[at + 1 :] if getattr(p, "dim", None) == placement.dim)
            if placement.split_factor != prod(later):
                raise CheckpointError(
                    f"a DTensor with placements {tensor.placements} is not supported: "
                    "a rank's part is not one box"
                )
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets)


def share_out(wanted: list[Mapping[int, int]]) -> list[set[int]]:
    """Give each numbered block of bytes to one of the ranks that hold it, evenly by size."""
    from torch.distributed.checkpoint import metadata, planner
    from torch.distributed.checkpoint._dedup_save_plans import dedup_save_plans

    items = {}
    for number, size in {n: size for blocks in wanted for n, size in blocks.items()}.items():
        shape = torch.Size([size])
        chunk = metadata.ChunkStorageMetadata(torch.Size([0]), shape)
        data = planner.TensorWriteData(chunk, metadata.TensorProperties(torch.uint8), shape)
        index = metadata.MetadataIndex(str(number))
        items[number] = planner.WriteItem(index, planner.WriteItemType.TENSOR, tensor_data=data)
    plans = dedup_save_plans([planner.SavePlan([items[n] for n in blocks]) for blocks in wanted])
    return [{int(item.index.fqn) for item in plan.items} for plan in plans]


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def group_timeout(group: Any) -> Any:
    """The timeout that the user gave a process group, or torch's default."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, RuntimeError, IndexError):
        return torch.distributed.default_pg_timeout
