"""Run a module's load_state_dict, and find out which names and sizes it objected to."""

import inspect
import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import nn

# The lines of torch's error. It reports sizes only there, once it has been through everything.
_SIZE_LINE = re.compile(
    r"size mismatch for (.+): copying a param with shape torch.Size\((.*)\) from checkpoint, "
    r"the shape in current model is torch.Size\((.*)\)"
)
_NAME_LINES = ("Missing key(s) in state_dict", "Unexpected key(s) in state_dict")


@dataclass(frozen=True)
class KeyReport:
    """What load_state_dict found, by the keys that it uses."""

    missing: list[str]
    unexpected: list[str]
    wrong_sizes: dict[str, str]  # What is wrong with each.
    error: str  # Torch's message, if it ended in an error about these.


def load_state_dict(
    module: nn.Module, state_dict: Any, around: AbstractContextManager[Any]
) -> KeyReport:
    """Run a module's load_state_dict within `around`. Raise any error but one about keys."""
    options = {"strict": False} if _accepts_strict(module.load_state_dict) else {}
    # An override may return nothing, and an error leaves nothing to return. A hook is still told.
    told_to_hook: list[Any] = []
    hook = nn.Module.register_load_state_dict_post_hook(
        module, lambda _, keys: told_to_hook.append(keys)
    )
    keys = None
    message = ""
    try:
        with hook, around, warnings.catch_warnings():
            # Under assign, such a copy does give the tensor its value. Otherwise it was refused.
            warnings.filterwarnings("ignore", "for .*: copying from a non-meta parameter")
            keys = module.load_state_dict(state_dict, **options)
    except RuntimeError as error:
        message = str(error)
        if not _is_about_keys(message):
            raise
    if told_to_hook and not hasattr(keys, "missing_keys"):
        keys = told_to_hook[-1]
    return KeyReport(
        missing=getattr(keys, "missing_keys", []),
        unexpected=getattr(keys, "unexpected_keys", []),
        wrong_sizes={
            key: f"saved {saved}, model has {live}"
            for key, saved, live in _SIZE_LINE.findall(message)
        },
        error=message,
    )


def _accepts_strict(function: Callable[..., Any]) -> bool:
    accepted = inspect.signature(function).parameters
    kinds = {parameter.kind for parameter in accepted.values()}
    return "strict" in accepted or inspect.Parameter.VAR_KEYWORD in kinds


def _is_about_keys(message: str) -> bool:
    """Return whether an error is torch's own, and lists only names and sizes."""
    lines = message.split("\n\t")[1:]
    are_known = (_SIZE_LINE.match(line) or line.startswith(_NAME_LINES) for line in lines)
    return bool(lines) and all(are_known)
