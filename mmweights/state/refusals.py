"""Decide from a load's report whether to refuse it, and word the error."""

from mmweights.errors import CheckpointError, indented, join_first_few
from mmweights.state.live import object_label
from mmweights.state.plan import LoadContext

NOTHING_CHANGED = "nothing was changed"


def fatal_problems(load: LoadContext) -> list[str]:
    """Return the problems that only strict=False would forgive, unless it does."""
    problems = load.report.problems()
    if problems and (load.strict or _took_no_tensor(load)):
        return problems
    return []


def _took_no_tensor(load: LoadContext) -> bool:
    """Return whether the models have weights, and nothing in the checkpoint is for them."""
    if load.weights.matched or not load.names.parameters or load.manifest.contents.is_pipeline:
        return False
    report = load.report
    not_taken = {*report.unexpected, *report.mismatched, *report.left_out}
    return not_taken.issuperset(load.weights.offered)


def check_fit(load: LoadContext, outcome: str = NOTHING_CHANGED) -> None:
    """Raise if the checkpoint does not fit. `outcome` says what has become of the live objects."""
    problems = load.report.conflicts + fatal_problems(load)
    if not problems:
        return
    lines = [f"{load.loader.reader.path} does not fit this model ({outcome}):", *indented(problems)]
    if not load.report.conflicts:
        lines.append(_advice(load))
    raise CheckpointError(*lines)


def _advice(load: LoadContext) -> str:
    """Return what the caller might pass to get past problems that are not conflicts."""
    report = load.report
    matched = load.weights.matched
    if report.not_passed and any(name.startswith(object_label("")) for name in report.missing):
        keys = join_first_few(map(repr, report.not_passed))
        return f"It holds state for {keys}. Pass each object under the key that it was saved with."
    # With strict=False, parameters that are only named otherwise would stay as they were made.
    if matched and load.names.parameter_names().isdisjoint(report.missing):
        count = sum(weight.name not in report.mismatched for weight in matched)
        return f"Pass strict=False to load the other {count} tensors."
    advice = "If only the names differ, pass rename={'old prefix': 'new prefix'}."
    if matched and report.mismatched:
        advice += " With strict=False, the model's tensors above would get no values."
    return advice


def check_exact(load: LoadContext) -> None:
    """Raise if this is a strict resume that would not continue the saved run exactly."""
    if load.report.inexact and load.strict and load.resuming:
        raise CheckpointError(
            f"a resume from {load.loader.reader.path} would not be the saved run "
            f"({NOTHING_CHANGED}):",
            *indented(load.report.inexact),
            "To resume all the same, pass strict=False.",
        )
