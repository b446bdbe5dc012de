"""Deal with modes that change what the weights mean: an optimizer's train mode, a merged adapter.

A schedule-free optimizer moves the weights in train() and eval(), and notes in a flag where they
are. Those flags are saved and restored. A merged adapter is only found, so that it can be refused.
"""

from collections import ChainMap
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from mmweights.errors import ManifestError
from mmweights.format.records import Node
from mmweights.state import wrappers
from mmweights.state.names import Names
from mmweights.state.plan import Action, Phase


class _Flag(NamedTuple):
    """Where an optimizer notes its mode."""

    owner: Any
    attribute: str


def _has_modes(optimizer: Any) -> bool:
    return hasattr(type(optimizer), "train") and hasattr(type(optimizer), "eval")


def can_switch(optimizer: Any) -> bool:
    """Return whether an optimizer, or any within it, has train() and eval()."""
    return any(map(_has_modes, wrappers.optimizers_in(optimizer)))


def _flags(outermost: Any) -> dict[str, _Flag]:
    """Return the flags of an optimizer and those in it, by keys that are alike in any process."""
    flags = {}
    for number, optimizer in enumerate(wrappers.optimizers_in(outermost)):
        if not _has_modes(optimizer):
            continue
        namespaces = optimizer, *type(optimizer).__mro__  # A flag's default may be on the class.
        attributes = ChainMap(*(getattr(each, "__dict__", {}) for each in namespaces))
        for name, value in attributes.items():
            if type(value) is bool and ("train" in name or "eval" in name):
                flags[f"{number}.{name}"] = _Flag(optimizer, name)
    return flags


def capture(optimizer: Any) -> dict[str, Node]:
    """Return the fields to add to an optimizer's record."""
    flags = {key: getattr(flag.owner, flag.attribute) for key, flag in _flags(optimizer).items()}
    return {"modes": flags} if flags else {}


def plan(optimizer: Any, record: dict[str, Node]) -> list[Action]:
    """Return the actions that set an optimizer's flags as its record has them."""
    saved = record.get("modes", {})
    if type(saved) is not dict or not all(type(flag) is bool for flag in saved.values()):
        raise ManifestError("the manifest holds a malformed optimizer")
    if not saved:
        return []
    return [
        Action(Phase.STATE, partial(setattr, flag.owner, flag.attribute, saved[key]))
        for key, flag in _flags(optimizer).items()
        if key in saved
    ]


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
