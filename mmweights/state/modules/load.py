"""Load a module as its plan says, into the tensor objects that it already has."""

from collections import OrderedDict
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmweights.state.hooks import keys
from mmweights.state.hooks.deferred import DeferredCopies
from mmweights.state.hooks.undo import Undo
from mmweights.state.modules.match import ModulePlan
from mmweights.state.modules.record import PLAIN_VERSION
from mmweights.state.names import Tree
from mmweights.state.plan import Action, LoadContext, Phase
from mmweights.tensors.private import swap


def module_actions(plan: ModulePlan, load: LoadContext) -> list[Action]:
    """Return the actions that carry out a module's plan."""
    if plan.needs_load_state_dict:
        deferred = _deferred_copies(plan, load)
        actions = [
            Action(Phase.REMEMBER, partial(_remember, plan.tree, load)),
            Action(Phase.HOOKS, partial(_run_loading_code, plan, deferred, load)),
            Action(Phase.WEIGHTS, deferred.flush),
        ]
    else:
        actions = [Action(Phase.WEIGHTS, partial(_copy_weights, plan, load))]
    return actions + [Action(Phase.STATE, restore) for restore in plan.restorers]


def _copy_weights(plan: ModulePlan, load: LoadContext) -> None:
    """Load a module that has no loading code of its own."""
    _put_new_tensors_in_place(plan, load, undo=None)
    each_tensor_once = {id(tensor): (row, tensor) for row, tensor in plan.copies}
    load.loader.copy(list(each_tensor_once.values()))


def _deferred_copies(plan: ModulePlan, load: LoadContext) -> DeferredCopies:
    undo = load.weights.undo
    return DeferredCopies(
        load.loader,
        before_write=undo.keep_values,
        assigned={(each.row, id(each.tensor)) for each in plan.assignments.values()},
        fill_meta=partial(_materialise, undo) if load.assign else None,
    )


def _remember(tree: Tree, load: LoadContext) -> None:
    """Note a module's present state, if its loading code may yet refuse the checkpoint."""
    if load.strict and load.weights.needs_hooks:
        load.weights.undo.remember(place.module for place in tree.places.values())


def _run_loading_code(plan: ModulePlan, deferred: DeferredCopies, load: LoadContext) -> None:
    """Run load_state_dict, and add its answer to the report. The copies wait in `deferred`."""
    deferred.hold(plan.copies)
    _put_new_tensors_in_place(plan, load, load.weights.undo)
    answer = _load_what_fits(plan, deferred, load)

    def full_name(key: str) -> str:
        return plan.prefix + plan.tree.from_report(key)

    report = load.report
    reported = {*report.missing, *report.mismatched}
    report.missing += [name for name in map(full_name, answer.missing) if name not in reported]
    report.unexpected += map(full_name, answer.unexpected)


def _load_what_fits(
    plan: ModulePlan, deferred: DeferredCopies, load: LoadContext
) -> keys.KeyReport:
    """Run load_state_dict, report the weights of wrong sizes, and return its last answer."""
    tree = plan.tree
    state_dict = _state_dict_of(plan)
    while True:
        answer = keys.load_state_dict(tree.root, state_dict, deferred)
        problems = {tree.from_report(key): problem for key, problem in answer.wrong_sizes.items()}
        load.report.mismatched |= {plan.prefix + name: text for name, text in problems.items()}
        if not (answer.error and tree.has_own_loader and not load.strict):
            return answer
        # An override was cut short by torch's error, and has yet to do the rest of its work.
        unfit_keys = set(map(tree.to_key, problems)) & state_dict.keys()
        if not unfit_keys:
            raise RuntimeError(answer.error)
        for key in unfit_keys:
            del state_dict[key]


def _state_dict_of(plan: ModulePlan) -> Any:
    """Return the saved state under the keys that the live model's wrappers give it."""
    tree = plan.tree
    state_dict: Any = OrderedDict((tree.to_key(name), value) for name, value in plan.state.items())
    if plan.metadata is not None:
        state_dict._metadata = {
            place.path[:-1]: plan.metadata.get(prefix, dict(PLAIN_VERSION))
            for prefix, place in tree.places.items()
        }
    return state_dict


def _put_new_tensors_in_place(plan: ModulePlan, load: LoadContext, undo: Undo | None) -> None:
    """Make a plan's replacements and assignments."""
    for module, attribute, tensor in plan.replacements:
        old = getattr(module, attribute)
        if old is None or old.is_meta:
            setattr(module, attribute, tensor)
        else:
            old.data = tensor
    if load.assign:
        _detach_cached_results(plan.tree)
    # The objects stay and get other memory, since ties and optimizers refer to them.
    for _, live, memory in plan.assignments.values():
        if live.is_meta:
            _swap_memory(live, memory.detach(), undo)
        else:
            live.data = memory.detach()


def _detach_cached_results(tree: Tree) -> None:
    """Detach what the old weight_norm keeps of its last call, whose graph would forbid a swap."""
    for place in tree.places.values():
        for value in vars(place.module).values():
            if isinstance(value, Tensor) and value.is_meta and value.grad_fn:
                with suppress(RuntimeError):  # A view cannot be detached in place.
                    value.detach_()


def _materialise(undo: Undo, live: Tensor, value: Tensor) -> None:
    """Assign a value that a hook renamed or made. It gets memory of its own, not a mapping."""
    memory = torch.empty_like(live, dtype=value.dtype, device=value.device)
    _swap_memory(live, memory.copy_(value.detach()), undo)


def _swap_memory(live: Tensor, memory: Tensor, undo: Undo | None) -> None:
    """Give a tensor on the meta device real memory."""
    swap(live, memory.requires_grad_(live.requires_grad))
    if undo:
        undo.add(partial(swap, live, memory))
