"""Work out which part of a DTensor a rank holds.

These functions take plain tensors too, as a single shard that is the whole.
"""

import sys
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmweights.errors import CheckpointError
from mmweights.format.records import Shape
from mmweights.ranks import private

_DTENSOR_MODULE = "torch.distributed.tensor"


class _Cut(NamedTuple):
    """One dimension of the mesh, as it cuts one dimension of a tensor."""

    parts: int
    chosen: int  # The part that this rank gets.


def is_sharded(tensor: Any) -> bool:
    """Return whether a value is a DTensor."""
    if type(tensor) is Tensor:
        return False
    # Whoever has a DTensor has imported its module, which is slow to import for the rest.
    module = sys.modules.get(_DTENSOR_MODULE)
    return module is not None and isinstance(tensor, module.DTensor)


def in_use() -> bool:
    """Return whether this process can have DTensors at all."""
    return _DTENSOR_MODULE in sys.modules and torch.distributed.is_initialized()


def gathers(kind: type) -> bool:
    """Return whether a module's class is FSDP2's.

    After a forward pass, such a module may be showing whole copies in place of its DTensors.
    """
    return any(base.__name__ == "FSDPModule" for base in kind.__mro__)


def any_sharded(models: Iterable[nn.Module]) -> bool:
    """Return whether any of some models has a DTensor, even one that FSDP2 is hiding now."""
    for model in models:
        kinds = set(map(type, model.modules()))
        if any(map(gathers, kinds)):
            return True
        if any(map(is_sharded, (*model.parameters(), *model.buffers()))):
            return True
    return False


def mesh_size(tensor: Any) -> int:
    """Return how many ranks a tensor is spread over, or 0 for a plain one."""
    return int(tensor.device_mesh.size()) if is_sharded(tensor) else 0


def why_unsaveable(tensor: Any) -> str | None:
    """Return the reason why this rank cannot save a DTensor, or None if there is none."""
    if not is_sharded(tensor):
        return None
    if any(placement.is_partial() for placement in tensor.placements):
        return "a DTensor with a Partial placement has no value until it is reduced"
    if tensor.device_mesh.get_coordinate() is None:
        return "this rank is not part of the DTensor's mesh"
    return None


def local_part(tensor: Any) -> tuple[Tensor, Shape]:
    """Return the part of a tensor that this rank holds, and where in the whole it starts."""
    if not is_sharded(tensor):
        return tensor, (0,) * tensor.ndim
    mesh = tensor.device_mesh
    with torch.no_grad():
        local = tensor.to_local()
    coordinate = tuple(mesh.get_coordinate() or ())
    start, shape = _box(
        tuple(tensor.shape), tuple(tensor.placements), tuple(mesh.shape), coordinate
    )
    # The shapes of two empty parts need not agree.
    if local.shape != shape and (local.numel() or prod(shape)):
        raise CheckpointError(
            f"a DTensor of shape {list(tensor.shape)} with placements {tensor.placements} is not "
            f"supported: this rank should hold {list(shape)} of it, and holds {list(local.shape)}"
        )
    return local, start


@lru_cache(4096)
def _box(
    whole: Shape, tensor_placements: tuple[Any, ...], mesh: Shape, coordinate: Shape
) -> tuple[Shape, Shape]:
    """Return the start and the shape of the part that the rank at a coordinate of the mesh holds.

    Each dimension of the mesh cuts what it is given as torch.chunk does. Torch's own answer is
    wrong where FSDP2 cuts uneven parts from tensor parallelism.
    """
    ndim = len(whole)
    if not coordinate:  # The rank is outside the mesh, and holds nothing.
        return (0,) * ndim, (0,) * ndim
    start = [0] * ndim
    shape = list(whole)
    for dim in range(ndim):
        for cut in _cuts(dim, ndim, tensor_placements, mesh, coordinate):
            chunk_size = (shape[dim] + cut.parts - 1) // cut.parts
            skipped = min(chunk_size * cut.chosen, shape[dim])
            start[dim] += skipped
            shape[dim] = min(chunk_size, shape[dim] - skipped)
    return tuple(start), tuple(shape)


def _cuts(
    dim: int, ndim: int, tensor_placements: tuple[Any, ...], mesh: Shape, coordinate: Shape
) -> list[_Cut]:
    """Return the cuts of one dimension of a tensor, in the order in which they are made.

    That is the order of the mesh, except that a strided shard comes after the later ones that it
    strides over.
    """
    cuts: list[_Cut] = []
    for placement, parts, chosen in reversed(list(zip(tensor_placements, mesh, coordinate))):
        if parts == 1 or not hasattr(placement, "dim") or placement.dim % ndim != dim:
            continue
        # For each place in the list, how many parts the cuts before that place have made.
        parts_before = list(accumulate((cut.parts for cut in cuts), mul, initial=1))
        factor = private.split_factor(placement)
        if factor not in parts_before:
            raise CheckpointError(
                f"a DTensor with placements {tensor_placements} is not supported: "
                "a rank's part is not one box"
            )
        cuts.insert(parts_before.index(factor), _Cut(parts, chosen))
    return cuts


def placements(tensor: Any) -> tuple[Any, ...] | None:
    """Return a DTensor's placements, or None for any other value."""
    return tuple(tensor.placements) if is_sharded(tensor) else None


def state_placements(shape: Shape, parameter: Any) -> tuple[Any, ...] | None:
    """Return the placements of a parameter's optimizer state of this shape, when it is loaded.

    Return None if that state is a plain tensor.
    """
    if not shape or not is_sharded(parameter) or len(shape) != parameter.ndim:
        return None
    from torch.distributed.tensor import Replicate

    # A factored moment is sharded along the dimensions that it has in full.
    result = []
    for placement in parameter.placements:
        is_kept = placement.is_replicate() or shape[placement.dim] == parameter.shape[placement.dim]
        result.append(placement if is_kept else Replicate())
    return tuple(result)


def empty_state(shape: Shape, dtype: torch.dtype, parameter: Any) -> Any:
    """Return a new DTensor for a parameter's optimizer state, or None if that is a plain tensor."""
    wanted = state_placements(shape, parameter)
    if not wanted:
        return None
    if shape == parameter.shape:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    from torch.distributed.tensor import empty

    return empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=wanted)
