"""DTensors: which part of the whole a rank holds. To all of this a plain tensor is one shard."""

import sys
from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from mmweights.errors import CheckpointError
from mmweights.format.records import Shape
from mmweights.ranks import private


def is_sharded(tensor: Any) -> bool:
    # Whoever has a DTensor has imported its module, which is slow to import for the rest.
    module = type(tensor) is not Tensor and sys.modules.get("torch.distributed.tensor")
    return bool(module and isinstance(tensor, module.DTensor))


def in_use() -> bool:
    return "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized()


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
    mesh = tensor.device_mesh
    with torch.no_grad():
        local = tensor.to_local()
    place = tuple(mesh.get_coordinate() or ())
    start, shape = _box(tuple(tensor.shape), tuple(tensor.placements), tuple(mesh.shape), place)
    if local.shape != shape and (local.numel() or prod(shape)):
        raise CheckpointError(
            f"a DTensor of shape {list(tensor.shape)} with placements {tensor.placements} is not "
            f"supported: this rank should hold {list(shape)} of it, and holds {list(local.shape)}"
        )
    return local, start


@lru_cache(4096)
def _box(whole: Shape, placed: tuple[Any, ...], mesh: Shape, place: Shape) -> tuple[Shape, Shape]:
    """A rank's start and shape. Each mesh dimension cuts what it is given as torch.chunk does.

    Torch's own answer is wrong where FSDP2 cuts uneven parts from tensor parallelism.
    """
    if not place:
        return (0,) * len(whole), (0,) * len(whole)
    start, shape = [0] * len(whole), list(whole)
    for dim in range(len(whole)):
        for parts, index in _cuts(dim, len(whole), placed, mesh, place):
            most = -(-shape[dim] // parts)
            first = min(most * index, shape[dim])
            start[dim], shape[dim] = start[dim] + first, min(most, shape[dim] - first)
    return tuple(start), tuple(shape)


def _cuts(
    dim: int, ndim: int, placed: tuple[Any, ...], mesh: Shape, place: Shape
) -> list[tuple[int, int]]:
    """In their order. A strided shard comes after those later in the mesh that it strides over."""
    cuts: list[tuple[int, int]] = []
    for placement, parts, index in reversed([*zip(placed, mesh, place)]):
        if parts > 1 and hasattr(placement, "dim") and placement.dim % ndim == dim:
            before = [prod(n for n, _ in cuts[:at]) for at in range(len(cuts) + 1)]
            if (factor := private.split_factor(placement)) not in before:
                raise CheckpointError(
                    f"a DTensor with placements {placed} is not supported: "
                    "a rank's part is not one box"
                )
            cuts.insert(before.index(factor), (parts, index))
    return cuts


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
