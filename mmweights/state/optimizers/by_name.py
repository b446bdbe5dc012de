"""Pair a live optimizer's parameters with the saved ones by name, whatever their order now."""

from dataclasses import dataclass, field
from typing import Any

from torch.optim import LBFGS

from mmweights.state.optimizers.record import OptimizerRecord, group_numbers, is_outside
from mmweights.state.plan import LoadContext, Report
from mmweights.state.wrappers import bare_name, inner_optimizer


@dataclass(frozen=True)
class Pairing:
    """Which saved parameter each live one gets its state from, and what does not fit."""

    sources: dict[int, int] = field(default_factory=dict)  # Saved positions, by live position.
    moved: bool = False  # The parameters are not those that were saved, in their saved order.
    # The live positions in their saved order, if nothing but the order within groups has changed.
    saved_order: list[int] | None = None
    problems: Report = field(default_factory=Report)


def pair_parameters(
    optimizer: Any, label: str, names: list[list[str]], saved: OptimizerRecord, load: LoadContext
) -> Pairing:
    """Pair the parameters. `names` has those of each live one, by position."""
    if saved.names is None:
        return _pair_by_position(optimizer, label, saved)
    sources = _find_sources(optimizer, names, saved.names, saved.groups, load)
    live_groups = group_numbers(optimizer)
    saved_groups = saved.group_numbers()
    problems = _report_live_parameters(label, names, sources, live_groups, saved_groups)

    used = set(sources.values())
    unused = [name for position, name in enumerate(saved.names) if position not in used]
    problems.unexpected += [
        f"{label}.{name}" for name in unused if _new_name(name, load) is not None
    ]
    moved = bool(unused) or any(position != source for position, source in sources.items())
    if moved and isinstance(inner_optimizer(optimizer), LBFGS):
        problems.conflicts.append(
            f"{label}: LBFGS's flat history needs the same parameters in the same order"
        )
    order = sorted(sources, key=lambda position: sources[position])
    keeps_groups = [live_groups[position] for position in order] == live_groups == saved_groups
    return Pairing(sources, moved, order if keeps_groups and not unused else None, problems)


def _pair_by_position(optimizer: Any, label: str, saved: OptimizerRecord) -> Pairing:
    """Pair the parameters of a checkpoint of another format, which has no names for them."""
    if saved.group_numbers() == group_numbers(optimizer):
        return Pairing({position: position for position in range(len(saved.state))})
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    problem = f"saved groups of {saved.sizes} parameters, given {sizes}"
    return Pairing(problems=Report(mismatched={label: problem}))


def _find_sources(
    optimizer: Any,
    names: list[list[str]],
    saved_names: list[str],
    saved_groups: list[dict[str, Any]],
    load: LoadContext,
) -> dict[int, int]:
    """Return the saved position of each live parameter that has one, by live position."""
    by_name = _saved_positions(saved_names, load)
    # A parameter outside the models has only a number, unless the optimizer was given names.
    by_given_name = {
        given_name: position
        for position, given_name in enumerate(_given_names(saved_groups)[: len(saved_names)])
        if is_outside(saved_names[position])
    }
    given_names = _given_names(optimizer.param_groups)
    sources = {}
    for position, aliases in enumerate(names):
        source = next((by_name[name] for name in aliases if name in by_name), None)
        if position < len(given_names) and is_outside(aliases[0]):
            source = by_given_name.get(given_names[position], source)
        if source is not None:
            sources[position] = source
    return sources


def _saved_positions(saved_names: list[str], load: LoadContext) -> dict[str | None, int]:
    """Return the position of each saved parameter, by any name that it may have now."""
    positions = {_new_name(name, load): position for position, name in enumerate(saved_names)}
    # Weights that were tied when saved have one state, under one of their names.
    for position, name in enumerate(saved_names):
        for tied_name in load.tied_names.get(bare_name(name), ()):
            positions.setdefault(load.rename_weight(tied_name), position)
    return positions


def _new_name(saved_name: str, load: LoadContext) -> str | None:
    return saved_name if is_outside(saved_name) else load.rename_weight(bare_name(saved_name))


def _given_names(groups: list[dict[str, Any]]) -> list[str]:
    """Return the names that the user gave an optimizer with its parameters, if all differ."""
    names: list[str] = []
    for group in groups:
        given = group.get("param_names")
        if not given:
            return []
        if isinstance(given, list):
            names += map(str, given)
    return names if len(set(names)) == len(names) else []


def _report_live_parameters(
    label: str,
    names: list[list[str]],
    sources: dict[int, int],
    live_groups: list[int],
    saved_groups: list[int],
) -> Report:
    """Return a report of the live parameters that were not saved, or were in another group."""
    report = Report()
    for position, aliases in enumerate(names):
        if position not in sources:
            report.missing.append(f"{label}.{aliases[0]}")
            continue
        saved_group = saved_groups[sources[position]]
        if saved_group != live_groups[position]:
            problem = f"saved in group {saved_group}, given in group {live_groups[position]}"
            report.mismatched[f"{label}.{aliases[0]}"] = problem
    return report
