"""Match the class and the parameter groups of a saved optimizer against those of a live one."""

from contextlib import suppress
from typing import Any, NamedTuple

from mmweights.errors import join_first_few
from mmweights.format import plain
from mmweights.state.optimizers.record import OptimizerRecord
from mmweights.state.plan import Report
from mmweights.state.wrappers import inner_optimizer

# The settings that schedulers add to a group. They say nothing of the optimizer's class.
_FROM_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
_FROM_LOADING = {"differentiable"}  # Any optimizer has this once it has been loaded or copied.


class GroupMatch(NamedTuple):
    """The settings that each live group is to get, and what does not fit."""

    settings: list[dict[str, Any]]
    problems: Report


def match_groups(optimizer: Any, label: str, saved: OptimizerRecord) -> GroupMatch:
    """Match the groups by their order. If their number differs, the live settings stay."""
    optimizer = inner_optimizer(optimizer)
    live_groups = optimizer.param_groups
    problems = Report()
    if problem := _why_another_class(optimizer, saved):
        problems.conflicts.append(f"{label}: {problem}")
    if len(saved.groups) != len(live_groups):
        problem = f"saved {len(saved.groups)} parameter groups, given {len(live_groups)}"
        problems.mismatched[label] = problem
        return GroupMatch([dict(group) for group in live_groups], problems)
    saved_groups = saved.groups
    if not saved.class_name:
        saved_groups = list(map(_with_live_types, saved_groups, live_groups))
    return GroupMatch(list(map(_settings_to_load, saved_groups, live_groups)), problems)


def _why_another_class(optimizer: Any, saved: OptimizerRecord) -> str | None:
    class_name = type(optimizer).__name__
    if saved.class_name and saved.class_name != class_name:
        return f"saved {saved.class_name}, given {class_name}; pass opt=None for weights alone"
    if saved.class_name or not saved.groups:
        return None
    # A converted checkpoint does not say its class, but its settings give it away.
    # An optimizer may add settings at its first step, so it has to lack some of the live ones too.
    saved_keys = saved.groups[0].keys()
    live_keys = optimizer.param_groups[0].keys() - {"params"}
    unknown = saved_keys - live_keys - _FROM_SCHEDULERS - {"param_names"}
    not_saved = (live_keys & set(getattr(optimizer, "defaults", ()))) - saved_keys - _FROM_LOADING
    if unknown and not_saved:
        return f"saved with {join_first_few(sorted(map(str, unknown)))}, unknown to {class_name}"
    return None


def _settings_to_load(saved: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    """Return a group's saved settings, but for those that describe this process and not the run."""
    settings = {key: value for key, value in saved.items() if key != "param_names"}
    for key in ("capturable", "param_names"):
        if key in live:
            settings[key] = live[key]
    # torch.compile turns this on by itself, but only while the optimizer has no state.
    if saved.get("capturable") and all(each.is_cuda or each.is_xpu for each in live["params"]):
        settings["capturable"] = True
    return settings


def _with_live_types(saved: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    """Return a group's settings with each config in it rebuilt as the live one's class.

    Another format gives a config as bare data, without the name of its class.
    """
    settings = dict(saved)
    for key in saved.keys() & live.keys():
        is_config = type(live[key]) not in (dict, list, tuple, str) and plain.has_data(live[key])
        if is_config and type(saved[key]) in (dict, list):
            with suppress(Exception):  # The data may not suit the class.
                settings[key] = plain.rebuild(type(live[key]), saved[key])
    return settings
