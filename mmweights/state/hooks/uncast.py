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
    """One parameter's state, in a type that torch does not look into."""

    state: Any


def load_state_dict(outermost: Any, state_dict: dict[str, Any]) -> None:
    """Run an optimizer's load_state_dict, with no casts by it or by any optimizer within it."""
    with ExitStack() as patches:
        for optimizer in wrappers.torch_optimizers(outermost):
            # A wrapper often skips Optimizer.__init__, and then has no hooks and casts nothing.
            with suppress(AttributeError):
                patches.enter_context(optimizer.register_load_state_dict_pre_hook(_hide))
                vars(optimizer)["__setstate__"] = partial(_reveal, optimizer)
                patches.callback(vars(optimizer).pop, "__setstate__", None)
        outermost.load_state_dict(state_dict)


def _hide(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any] | None:
    """Return a state_dict with each parameter's state hidden. This is the last pre-hook."""
    if "__setstate__" not in vars(optimizer):
        return None  # A wrapper passed the hook on to an optimizer that would not reveal it.
    hidden = {
        key: state if isinstance(state, _Hidden) else _Hidden(state)
        for key, state in state_dict["state"].items()
    }
    return {**state_dict, "state": hidden}


def _reveal(optimizer: Optimizer, attributes: dict[str, Any]) -> None:
    """Bring the hidden state back, and run the class's own __setstate__."""
    by_parameter = attributes.get("state", {})
    for parameter, state in by_parameter.items():
        if isinstance(state, _Hidden):
            by_parameter[parameter] = state.state
    type(optimizer).__setstate__(optimizer, attributes)
