"""Save and restore gradients that have been accumulated, and that no optimizer's step has used yet.

Many loops clear their gradients only after they save, so a save finds used ones in place. Nothing
in a gradient shows that. So two hooks on all optimizers mark the gradients at each step, and a save
leaves out those that are still as marked. The hooks come with this module, because they have to see
the step before the first save.
"""

from collections.abc import Callable, Iterable, Iterator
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

from mmweights.format.nodes import tensor_row
from mmweights.format.records import Node
from mmweights.ranks import shards
from mmweights.state import private, wrappers
from mmweights.state.live import Live
from mmweights.state.optimizers.record import is_outside, names_of, parameters
from mmweights.state.plan import Action, LoadContext, Phase
from mmweights.tensors import codec, layout
from mmweights.tensors.table import Table
from mmweights.transfer import devices

# The attribute of a gradient that holds its version at the last step. A weak reference would do
# too, but torch then refuses to swap the tensor, as Module.to() may.
_USED_VERSION = "_mmweights_used_version"


# Watching the optimizers' steps.


@dataclass
class Watch:
    """What the hooks have seen of one optimizer."""

    steps: int = 0
    is_stepping: bool = False  # The caller's own hooks may save meanwhile.
    keeps_gradients: bool = False  # The loop zeroes them in place, and does not drop them.


_watches = WeakIdKeyDictionary()  # By optimizer.


@private.outside_compiler
def _before_step(optimizer: Any, *_: Any) -> None:
    if optimizer not in _watches:
        _watches[optimizer] = Watch()
    _watches[optimizer].is_stepping = True


@private.outside_compiler
def _after_step(optimizer: Any, *_: Any) -> None:
    if seen := _watches.get(optimizer):
        seen.steps += 1
        seen.is_stepping = False
        if _mark_as_used(optimizer):
            seen.keeps_gradients = True


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)


def _mark_as_used(optimizer: Any) -> bool:
    """Mark an optimizer's gradients, and return whether one of them served an earlier step too."""
    is_reused = False
    for group in getattr(optimizer, "param_groups", ()):
        for gradient in _gradients_of(group["params"]):
            version = private.version_of(gradient)
            if getattr(gradient, _USED_VERSION, version) != version:
                is_reused = True
            setattr(gradient, _USED_VERSION, version)
    return is_reused


def _is_used(gradient: Tensor) -> bool:
    return getattr(gradient, _USED_VERSION, None) == private.version_of(gradient)


def watch(live: Live) -> list[Watch]:
    """Return what the hooks have seen of each leaf optimizer."""
    return list(map(_watch_of, _leaf_optimizers(live)))


def _watch_of(optimizer: Any) -> Watch:
    if optimizer not in _watches:
        _watches[optimizer] = Watch()
        if getattr(optimizer, "state", None):  # It stepped before this module was imported.
            _mark_as_used(optimizer)
    return _watches[optimizer]  # type: ignore[no-any-return]


def count_as_used(live: Live) -> None:
    """Have saves leave out the present gradients."""
    for optimizer in _leaf_optimizers(live):
        _mark_as_used(optimizer)


def _leaf_optimizers(live: Live) -> Iterator[Any]:
    for outermost in live.stepping.values():
        yield from wrappers.leaf_optimizers(outermost)


def _optimized_parameters(live: Live) -> list[Tensor]:
    return [parameter for each in live.stepping.values() for parameter in parameters(each)]


def _gradients_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    gradients = (tensor.grad for tensor in tensors if tensor.is_leaf)
    return [gradient for gradient in gradients if gradient is not None]


def _optimized_by_name(live: Live) -> dict[str, Tensor]:
    """Return the optimizers' parameters by name. One in no model is named as "optimizer.#0"."""
    by_name = {}
    for label, optimizer in live.stepping.items():
        names = names_of(optimizer, live.names.parameters)
        for parameter, (name, *_) in zip(parameters(optimizer), names):
            if parameter.is_leaf:
                by_name[f"{label}.{name}" if is_outside(name) else name] = parameter
    return by_name


# Saving.


class Gradients(NamedTuple):
    """What a save holds of the gradients."""

    nodes: dict[str, Node]  # By the parameter's name. None stands for zeros.
    cleared: bool  # No parameter has one.


def capture(live: Live, table: Table) -> Gradients:
    """Return the gradients that a resume needs.

    This waits for a GPU only if gradients have changed since the last step.
    """
    watches = watch(live)
    if not _gradients_of(_optimized_parameters(live)):
        return Gradients({}, cleared=True)
    if any(seen.is_stepping for seen in watches):
        return Gradients({}, cleared=False)
    unused_ids, zeroed_ids = _sort_gradients(live)
    if not (unused_ids or zeroed_ids):
        return Gradients({}, cleared=False)

    by_name = {name: parameter.grad for name, parameter in _optimized_by_name(live).items()}
    captured: dict[str, Node] = {name: None for name in by_name if id(by_name[name]) in zeroed_ids}
    unused = {name: gradient for name, gradient in by_name.items() if id(gradient) in unused_ids}
    if unused and _are_zero(list(unused.values())):
        captured.update(dict.fromkeys(unused))
    else:
        for name, gradient in unused.items():
            captured[name] = codec.encode(
                gradient, f"{name}.grad", table, "optimizer", sharded=True
            )
    return Gradients(captured, cleared=False)


def _sort_gradients(live: Live) -> tuple[set[int], set[int]]:
    """Return the ids of the gradients that no step has used, and of those the loop is yet to zero.

    The second kind matter because an optimizer steps with zeros, and skips None. No hook sees the
    steps of what is not a torch optimizer, so its gradients are in neither.
    """
    unused = set()
    to_be_zeroed = set()
    for optimizer in _leaf_optimizers(live):
        keeps_gradients = _watch_of(optimizer).keeps_gradients
        for gradient in _gradients_of(parameters(optimizer)):
            if not (gradient.is_meta or _is_used(gradient)):
                unused.add(id(gradient))
            elif keeps_gradients:
                to_be_zeroed.add(id(gradient))
    return unused, to_be_zeroed


def _are_zero(gradients: list[Any]) -> bool:
    """Return whether these are as zero_grad(set_to_none=False) leaves them."""
    if not all(map(layout.is_copyable, gradients)):
        return False
    # A shard may be zero by chance, and then its rank must still write it with the others.
    if any(map(shards.is_sharded, gradients)):
        return False
    devices.wait_for_queued_work(devices.accelerators_of(gradients))
    # One is usually enough to tell.
    return not (_has_any_nonzero(gradients[-1:]) or _has_any_nonzero(gradients))


def _has_any_nonzero(tensors: list[Tensor]) -> bool:
    """Return whether any value in some tensors is not zero. This waits once for each device."""
    for device, on_device in devices.by_device(dict(enumerate(tensors))).items():
        answers = torch.empty(len(on_device), dtype=torch.bool, device=device)
        for answer, tensor in zip(answers, on_device.values()):
            torch.any(tensor.detach(), out=answer)
        if answers.cpu().any():
            return True
    return False


# Loading.


def plan(live: Live, saved: dict[str, Node], cleared: bool, load: LoadContext) -> list[Action]:
    """Return the actions that clear all gradients, and then restore those that were saved.

    The present ones may be what a roll-back is escaping. `cleared` says that the saved run had
    dropped its gradients, and had not just zeroed them.
    """
    for seen in watch(live):
        seen.is_stepping = False  # The step that this rolls back may have raised.
    all_parameters = _optimized_parameters(live)
    for tree in live.names.trees.values():
        all_parameters += tree.parameters.values()
    actions = [Action(Phase.WEIGHTS, partial(_clear, all_parameters, to_none=cleared))]
    if not saved:
        return actions
    renamed = {load.rename(name): node for name, node in saved.items()}
    for name, parameter in _optimized_by_name(live).items():
        aliases = load.names.parameters.get(id(parameter), [name])
        saved_name = next((alias for alias in aliases if alias in renamed), None)
        if saved_name is not None:
            actions.append(
                Action(Phase.STATE, _plan_gradient(parameter, renamed[saved_name], load))
            )
    return actions


def _clear(tensors: list[Tensor], to_none: bool) -> None:
    """Drop the gradients of some tensors, or else zero them in place.

    A loop that never drops its gradients may depend on their memory, as a CUDA graph does.
    """
    for tensor in tensors:
        if tensor.is_leaf and tensor.grad is not None:
            if to_none:
                tensor.grad = None
            else:
                tensor.grad.detach().zero_()


def _plan_gradient(parameter: Tensor, node: Node, load: LoadContext) -> Callable[[], None]:
    """Return a function that gives a parameter its saved gradient, in place if it can."""
    row = tensor_row(node)
    is_ordinary = layout.is_copyable(parameter) and not (is_lazy(parameter) or load.assign)
    if row is None or not is_ordinary or load.loader.info(row).shape != parameter.shape:
        return partial(_set_gradient, parameter, load.loader.value(node))
    if not layout.is_copyable(parameter.grad):
        gradient = torch.empty_like(parameter, dtype=_gradient_dtype(parameter))
        return partial(setattr, parameter, "grad", load.loader.fill(row, gradient))
    load.loader.need(row, parameter.grad)
    return partial(_refill_gradient, parameter, parameter.grad, row, load)


def _gradient_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def _refill_gradient(parameter: Tensor, gradient: Any, row: int, load: LoadContext) -> None:
    load.loader.copy([(row, gradient)])
    parameter.grad = gradient  # It may have been dropped since the plan was made.


def _set_gradient(parameter: Tensor, gradient: Any) -> None:
    """Give a parameter a decoded gradient if that fits it, or zeros for None."""
    if gradient is None and parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter, dtype=_gradient_dtype(parameter))
    elif isinstance(gradient, Tensor) and gradient.shape == parameter.shape:
        parameter.grad = gradient.to(parameter.device, _gradient_dtype(parameter))
