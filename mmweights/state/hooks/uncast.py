"""Call Optimizer.load_state_dict without letting it cast anything.

It casts state to the parameter's dtype and garbles strings, yet only it runs the hooks and the
migrations. So each parameter's state is hidden after the last pre-hook, and is back before
__setstate__: torch's casting code is all that never sees it.
"""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.optim import Optimizer

from mmweights.state import wrappers


@dataclass(frozen=True)
class _Hidden:
    state: Any


def load_state_dict(optimizer: Any, whole: dict[str, Any]) -> None:
    with ExitStack() as stack:
        for core in wrappers.torch_optimizers(optimizer):
            # A wrapper often skips Optimizer.__init__, and then has no hooks and casts nothing.
            with suppress(AttributeError):
                stack.enter_context(core.register_load_state_dict_pre_hook(_hide))
                vars(core)["__setstate__"] = partial(_reveal, core)
                stack.callback(vars(core).pop, "__setstate__", None)
        optimizer.load_state_dict(whole)


def _hide(core: Optimizer, whole: dict[str, Any]) -> dict[str, Any] | None:
    if "__setstate__" not in vars(core):
        return None  # A wrapper passed the hook on to an optimizer that would not reveal it.
    state = whole["state"].items()
    hidden = {key: own if isinstance(own, _Hidden) else _Hidden(own) for key, own in state}
    return {**whole, "state": hidden}


def _reveal(core: Optimizer, fields: dict[str, Any]) -> None:
    state = fields.get("state", {})
    state.update({key: own.state for key, own in state.items() if isinstance(own, _Hidden)})
    type(core).__setstate__(core, fields)
