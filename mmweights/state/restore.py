"""Carry out the plan of a load. Only here do live objects change."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from mmweights.errors import CheckpointError, join_first_few
from mmweights.state import refusals
from mmweights.state.hidden.lineage import Lineage
from mmweights.state.hooks.undo import Undo
from mmweights.state.match import Plan
from mmweights.state.names import Names
from mmweights.state.plan import LoadContext, Phase

_HOOKS_RAN = "found by its load hooks, so the load was partial: they have run"


def apply(plan: Plan, untaken: list[str]) -> None:
    """Run a plan's actions, close the checkpoint's files, and complete the plan's report.

    `untaken` are the weights of a pipeline that no rank has a place for.
    """
    load = plan.load
    if load.resuming:
        plan.report.unexpected += untaken
    else:
        plan.report.left_out += untaken
    refusals.check_fit(load)
    try:
        _run_hooks(plan)
        _run(plan, Phase.WEIGHTS, Phase.STATE)
    finally:
        _release_saved_tensors(plan)
    load.loader.reader.close()
    _run(plan, Phase.CLOSED, Phase.GENERATORS)
    if plan.live.refilled:
        with _failure_means_partial(load):
            plan.live.refilled.refill(plan.extra, load.filled)
    Lineage(plan.live.models.values()).add(load.manifest.header.id)
    _complete_report(load)


def _run_hooks(plan: Plan) -> None:
    """Run the modules' own loading code. If that finds a misfit, undo what it did, and raise."""
    load = plan.load
    _run(plan, Phase.REMEMBER, Phase.HOOKS)
    if refusals.fatal_problems(load):
        plan.actions.clear()
        with _failure_means_partial(load):
            is_undone = load.strict and load.weights.needs_hooks and load.weights.undo.run()
        refusals.check_fit(load, refusals.NOTHING_CHANGED if is_undone else _HOOKS_RAN)
    load.weights.undo = Undo()  # The old values are no longer needed.


def _run(plan: Plan, *phases: Phase) -> None:
    with _failure_means_partial(plan.load):
        for phase in phases:
            for action in plan.actions:
                if action.phase is phase:
                    action.run()


def _release_saved_tensors(plan: Plan) -> None:
    """Drop our references to views of the files, and copy those that somebody else has kept."""
    load = plan.load
    plan.actions[:] = [action for action in plan.actions if action.phase >= Phase.CLOSED]
    load.weights.assigned.clear()
    load.weights.undo = Undo()
    load.loader.detach_kept_views()


@contextmanager
def _failure_means_partial(load: LoadContext) -> Iterator[None]:
    """Add to any error in this block that some live objects may have changed."""
    text = f"the load of {load.loader.reader.path} was partial, so load again before training on"
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, f"{error.strerror}; {text}", error.filename) from error
        raise CheckpointError(f"{text}: {type(error).__name__}: {error}") from error


def _complete_report(load: LoadContext) -> None:
    """Make `missing` and `unexpected` the full lists that the caller gets."""
    report = load.report
    still_meta = _meta_tensors(load.names) if load.assign else []
    if still_meta:
        report.warnings.append(
            f"Still on the meta device, with no values: {join_first_few(still_meta)}"
        )
    missing = [*report.missing, *report.mismatched, *report.unrestored, *still_meta]
    report.missing = list(dict.fromkeys(missing))
    report.unexpected += [*report.mismatched, *report.left_out]


def _meta_tensors(names: Names) -> list[str]:
    """Return the names of the parameters and buffers that are on the meta device."""
    found = []
    for prefix, module in names.modules():
        tensors = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        found += [prefix + name for name, tensor in tensors if tensor.is_meta]
    return found
