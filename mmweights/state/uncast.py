"""Call Optimizer.load_state_dict without letting it cast anything.

It casts state to the parameter's dtype and garbles strings, yet only it runs the hooks and the
migrations. So each parameter's state is hidden after the last pre-hook, and is back before
__setstate__: torch's casting code is all that never sees it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from mmweights.state.optimizers import inner


@dataclass(frozen=True)
class _Hidden:
    state: Any


def load_state_dict(optimizer: Any, whole: dict[str, Any]) -> None:
    core = inner(optimizer)
    if not isinstance(core, Optimizer):
        optimizer.load_state_dict(whole)
        return

    def hide(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
        return {**given, "state": {key: _Hidden(own) for key, own in given["state"].items()}}

    def reveal(fields: dict[str, Any]) -> None:
        state = fields["state"]
        state.update({key: own.state for key, own in state.items() if isinstance(own, _Hidden)})
        type(core).__setstate__(core, fields)

    with core.register_load_state_dict_pre_hook(hide):
        vars(core)["__setstate__"] = reveal
        try:
            optimizer.load_state_dict(whole)
        finally:
            del vars(core)["__setstate__"]
