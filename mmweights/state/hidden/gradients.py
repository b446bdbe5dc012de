"""Gradients that have been accumulated, and that no optimizer's step has used yet.

Many loops clear their gradients only after they save, so a save finds used ones in place. Nothing
in a gradient shows that. So two hooks on all optimizers mark the gradients at each step, and a save
leaves out those that are still as marked. The hooks come with this module, because they have to see
the step before the first save.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from mmweights.format import values
from mmweights.format.records import Node
from mmweights.ranks import shards
from mmweights.state import private, wrappers
from mmweights.state.live import Live
from mmweights.state.optimizers.record import names_of, parameters
from mmweights.state.plan import Load, Phase, Step
from mmweights.tensors import codec, layout
from mmweights.tensors.table import Table
from mmweights.transfer import devices

# The attribute of a gradient that holds its version at the last step. A weak reference would do
# too, but torch then refuses to swap the tensor, as Module.to() may.
_USED = "_mmweights_used_version"


@dataclass
class _Watch:
    """What the hooks have seen of one optimizer."""

    steps: int = 0
    is_stepping: bool = False  # The caller's own hooks may save meanwhile.
    keeps_gradients: bool = False  # The loop zeroes them in place, and does not drop them.


_watches = WeakIdKeyDictionary()  # By optimizer.


@private.outside_compiler
def _before_step(optimizer: Any, *_: Any) -> None:
    if optimizer not in _watches:
        _watches[optimizer] = _Watch()
    _watches[optimizer].is_stepping = True


@private.outside_compiler
def _after_step(optimizer: Any, *_: Any) -> None:
    if seen := _watches.get(optimizer):
        seen.steps, seen.is_stepping = seen.steps + 1, False
        seen.keeps_gradients = _mark_as_used(optimizer) or seen.keeps_gradients


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)


def _mark_as_used(optimizer: Any) -> bool:
    """Mark the gradients, and return whether one of them served an earlier step too."""
    is_reused = False
    for group in getattr(optimizer, "param_groups", ()):
        for gradient in _gradients_of(group["params"]):
            version = private.version_of(gradient)
            is_reused |= getattr(gradient, _USED, version) != version
            setattr(gradient, _USED, version)
    return is_reused


def _is_used(gradient: Tensor) -> bool:
    return getattr(gradient, _USED, None) == private.version_of(gradient)


def _cores(live: Live) -> list[Any]:
    return [
        core for optimizer in live.stepping.values() for core in wrappers.leaf_optimizers(optimizer)
    ]


def watch(live: Live) -> list[_Watch]:
    """Return what the hooks have seen of each optimizer."""
    cores = _cores(live)
    for core in cores:
        if core not in _watches:
            _watches[core] = _Watch()
            if getattr(core, "state", None):  # It stepped before this module was imported.
                _mark_as_used(core)
    return [_watches[core] for core in cores]


def count_as_used(live: Live) -> None:
    """Have saves leave out the present gradients."""
    for core in _cores(live):
        _mark_as_used(core)


def _gradients_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    found = (tensor.grad for tensor in tensors if tensor.is_leaf)
    return [gradient for gradient in found if gradient is not None]


def _trained(live: Live) -> dict[str, Tensor]:
    """Return the optimizers' parameters by name. One that is in no model has a number."""
    found = {}
    for label, optimizer in live.stepping.items():
        for parameter, names in zip(
            parameters(optimizer), names_of(optimizer, live.names.parameters)
        ):
            if parameter.is_leaf:
                found[f"{label}.{names[0]}" if names[0][0] == "#" else names[0]] = parameter
    return found


class Gradients(NamedTuple):
    nodes: dict[str, Node]  # None stands for zeros.
    cleared: bool  # No parameter has one.


def capture(live: Live, table: Table) -> Gradients:
    """This waits for a GPU only if gradients have changed since the last step."""
    watches = watch(live)
    held = _gradients_of(p for optimizer in live.stepping.values() for p in parameters(optimizer))
    if not held or any(seen.is_stepping for seen in watches):
        return Gradients({}, cleared=not held)
    # No hook sees the steps of what is not a torch optimizer, so its gradients are left out.
    unused, to_be_zeroed = set[int](), set[int]()
    for core, seen in zip(_cores(live), watches):
        for gradient in _gradients_of(parameters(core)):
            if not (gradient.is_meta or _is_used(gradient)):
                unused.add(id(gradient))
            elif seen.keeps_gradients:  # An optimizer steps with zeros, and skips None.
                to_be_zeroed.add(id(gradient))
    trained = _trained(live) if unused or to_be_zeroed else {}
    nodes: dict[str, Node] = {n: None for n, p in trained.items() if id(p.grad) in to_be_zeroed}
    pending = {name: p.grad for name, p in trained.items() if id(p.grad) in unused}
    if pending and _are_zero([*pending.values()]):
        return Gradients(nodes | dict.fromkeys(pending), cleared=False)
    for name, summed in pending.items():
        nodes[name] = codec.encode(summed, f"{name}.grad", table, "optimizer", sharded=True)
    return Gradients(nodes, cleared=False)


def _are_zero(gradients: list[Any]) -> bool:
    """Return whether these are as zero_grad(set_to_none=False) leaves them."""
    if not all(map(layout.is_copyable, gradients)):
        return False
    # A shard may be zero by chance, and then its rank must still write it with the others.
    if any(map(shards.is_sharded, gradients)):
        return False
    devices.wait_for_queued_work(devices.accelerators_of(gradients))
    # One is usually enough to tell.
    return not (_is_any_set(gradients[-1:]) or _is_any_set(gradients))


def _is_any_set(tensors: list[Tensor]) -> bool:
    """This waits once for each device."""
    for device, held in devices.by_device(dict(enumerate(tensors))).items():
        answers = torch.empty(len(held), dtype=torch.bool, device=device)
        for answer, tensor in zip(answers, held.values()):
            torch.any(tensor.detach(), out=answer)
        if answers.cpu().any():
            return True
    return False


def plan(live: Live, saved: dict[str, Node], cleared: bool, load: Load) -> list[Step]:
    """Clear all gradients, which may be what a roll-back is escaping, and restore those saved."""
    for seen in watch(live):
        seen.is_stepping = False  # The step that this rolls back may have raised.
    named = (p for tree in live.names.trees.values() for p in tree.parameters.values())
    held = (p for optimizer in live.stepping.values() for p in parameters(optimizer))
    steps = [Step(Phase.WEIGHTS, partial(_clear, [*named, *held], cleared))]
    renamed = {load.rename(name): node for name, node in saved.items()}
    for name, parameter in _trained(live).items() if saved else ():
        aliases = load.names.parameters.get(id(parameter), [name])
        if found := [renamed[alias] for alias in aliases if alias in renamed]:
            steps.append(Step(Phase.STATE, _plan_one(parameter, found[0], load)))
    return steps


def _clear(tensors: list[Tensor], to_none: bool) -> None:
    """A loop that never drops its gradients may depend on their memory, as a CUDA graph does."""
    for tensor in tensors:
        if tensor.is_leaf and tensor.grad is not None:
            if to_none:
                tensor.grad = None
            else:
                tensor.grad.detach().zero_()


def _plan_one(parameter: Tensor, node: Node, load: Load) -> partial[None]:
    row = values.tensor_row(node)
    is_ordinary = layout.is_copyable(parameter) and not (is_lazy(parameter) or load.assign)
    if row is None or not is_ordinary or load.loader.info(row).shape != parameter.shape:
        return partial(_set, parameter, load.loader.value(node))
    if not layout.is_copyable(parameter.grad):
        new = torch.empty_like(parameter, dtype=_dtype_for(parameter))
        return partial(setattr, parameter, "grad", load.loader.fill(row, new))
    load.loader.need(row, parameter.grad)
    return partial(_refill, parameter, parameter.grad, row, load)


def _dtype_for(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def _refill(parameter: Tensor, gradient: Any, row: int, load: Load) -> None:
    load.loader.copy([(row, gradient)])
    parameter.grad = gradient


def _set(parameter: Tensor, gradient: Any) -> None:
    if gradient is None and parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter, dtype=_dtype_for(parameter))
    elif isinstance(gradient, Tensor) and gradient.shape == parameter.shape:
        parameter.grad = gradient.to(parameter.device, _dtype_for(parameter))
