"""DTensors: which part of the whole a rank holds. To all of this a plain tensor is one shard."""

import sys
from collections.abc import Iterable
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from mmweights.errors import CheckpointError
from mmweights.format.records import Shape
from mmweights.ranks import private

_starts: dict[tuple[object, ...], Shape] = {}


def is_sharded(tensor: Any) -> bool:
    # Whoever has a DTensor has imported its module, which is slow to import for the rest.
    module = type(tensor) is not Tensor and sys.modules.get("torch.distributed.tensor")
    return bool(module and isinstance(tensor, module.DTensor))


def gathers(kind: type) -> bool:
    """After a forward pass, FSDP2's modules may be showing whole copies in place of DTensors."""
    return any(base.__name__ == "FSDPModule" for base in kind.__mro__)


def any_sharded(models: Iterable[nn.Module]) -> bool:
    return any(
        any(map(gathers, set(map(type, model.modules()))))
        or any(map(is_sharded, (*model.parameters(), *model.buffers())))
        for model in models
    )


def mesh_size(tensor: Any) -> int:
    """How many ranks a tensor is spread over; 0 for a plain one."""
    return int(tensor.device_mesh.size()) if is_sharded(tensor) else 0


def why_unsaveable(tensor: Any) -> str | None:
    if is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements):
        return "a DTensor with a Partial placement has no value until it is reduced"
    if is_sharded(tensor) and tensor.device_mesh.get_coordinate() is None:
        return "this rank is not part of the DTensor's mesh"
    return None


def local_part(tensor: Any) -> tuple[Tensor, Shape]:
    """The part of a tensor that this rank holds, and where in the whole it starts."""
    if not is_sharded(tensor):
        return tensor, (0,) * tensor.ndim
    # Torch takes far longer to work this out than a small shard takes to copy.
    mesh = tensor.device_mesh
    key = (tensor.shape, repr(tensor.placements), mesh.shape, repr(mesh.get_coordinate()))
    if key not in _starts:
        _starts[key] = _start(tensor)
    with torch.no_grad():
        return tensor.to_local(), _starts[key]


def _start(tensor: Any) -> Shape:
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
    return private.shard_start(tensor)


def placements(tensor: Any) -> tuple[Any, ...] | None:
    return tuple(tensor.placements) if is_sharded(tensor) else None


def state_placements(shape: Shape, parameter: Any) -> tuple[Any, ...] | None:
    """How a parameter's state of this shape is sharded when loaded; None for a plain tensor."""
    if not shape or not is_sharded(parameter) or len(shape) != parameter.ndim:
        return None
    from torch.distributed.tensor import Replicate

    # A factored moment is sharded along the dimensions that it has in full.
    return tuple(
        p if p.is_replicate() or shape[p.dim] == parameter.shape[p.dim] else Replicate()
        for p in parameter.placements
    )


def empty_state(shape: Shape, dtype: torch.dtype, parameter: Any) -> Any:
    """A new DTensor for a parameter's state, or None if that is a plain tensor."""
    if not (placed := state_placements(shape, parameter)):
        return None
    if shape == parameter.shape:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    from torch.distributed.tensor import empty

    return empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placed)
