"""Modes that change what the weights mean: an optimizer's train mode, and a merged adapter."""

from collections import ChainMap
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from mmweights.errors import ManifestError
from mmweights.format.records import Node
from mmweights.state import wrappers
from mmweights.state.names import Names
from mmweights.state.plan import Phase, Step


def _has_modes(holder: Any) -> bool:
    return hasattr(type(holder), "train") and hasattr(type(holder), "eval")


def can_switch(optimizer: Any) -> bool:
    return any(map(_has_modes, wrappers.optimizers_in(optimizer)))


def _flags(optimizer: Any) -> dict[str, tuple[Any, str]]:
    """Return the holder and the attribute of each flag, by a key that is the same in any process.

    A schedule-free optimizer moves the weights in train() and eval(), and notes where they are.
    """
    found = {}
    for number, holder in enumerate(wrappers.optimizers_in(optimizer)):
        if _has_modes(holder):
            owners = holder, *type(holder).__mro__  # A flag's default may be on the class.
            attributes = ChainMap(*(getattr(owner, "__dict__", {}) for owner in owners))
            for name, value in attributes.items():
                if type(value) is bool and ("train" in name or "eval" in name):
                    found[f"{number}.{name}"] = holder, name
    return found


def capture(optimizer: Any) -> dict[str, Node]:
    """Return the fields to add to an optimizer's record."""
    flags = {key: getattr(holder, name) for key, (holder, name) in _flags(optimizer).items()}
    return {"modes": flags} if flags else {}


def plan(optimizer: Any, record: dict[str, Node]) -> list[Step]:
    saved = record.get("modes", {})
    if type(saved) is not dict or not all(type(flag) is bool for flag in saved.values()):
        raise ManifestError("the manifest holds a malformed optimizer")
    flags = _flags(optimizer).items() if saved else ()
    setters = (partial(setattr, *place, saved[key]) for key, place in flags if key in saved)
    return [Step(Phase.STATE, setter) for setter in setters]


def present(optimizer: Any) -> list[Any]:
    """Return all that tells an optimizer's mode, with what its parameter groups say of it."""
    in_groups = [group.get("train_mode") for group in wrappers.groups_of(optimizer)]
    return [capture(optimizer), *in_groups]


def merged_adapter(names: Names) -> str | None:
    """Return the name of a layer whose adapter has been added into its weight for the moment."""
    can_unmerge: Callable[[Any], bool] = cache(lambda kind: hasattr(kind, "unmerge"))
    for prefix, module in names.modules():
        # PEFT's layers have unmerge(). Those of loralib merge in eval() if they have merge_weights.
        can_merge = can_unmerge(type(module)) or "merge_weights" in vars(module)
        if can_merge and getattr(module, "merged", None) is True:
            return prefix.rstrip(".") or type(module).__name__
    return None
