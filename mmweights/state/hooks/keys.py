"""Run a module's load_state_dict, and find out what it thought of the names and sizes."""

import inspect
import re
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import nn

_SIZE = re.compile(
    r"size mismatch for (.+): copying a param with shape torch.Size\((.*)\) from checkpoint, "
    r"the shape in current model is torch.Size\((.*)\)"
)
_NAMES = ("Missing key(s) in state_dict", "Unexpected key(s) in state_dict")


@dataclass(frozen=True)
class KeyReport:
    missing: list[str]
    unexpected: list[str]
    sizes: dict[str, str]
    raised: str  # Torch's message, if it ended in an error about these.


def load_state_dict(
    module: nn.Module, state: Any, around: AbstractContextManager[Any]
) -> KeyReport:
    load, result, raised = module.load_state_dict, None, ""
    accepted = inspect.signature(load).parameters
    lenient = "strict" in accepted or any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    # An override may return nothing, and an error leaves nothing to return: a hook still hears.
    heard: list[Any] = []
    listener = nn.Module.register_load_state_dict_post_hook(
        module, lambda _, keys: heard.append(keys)
    )
    try:
        with listener, around, warnings.catch_warnings():
            # Under assign, such a copy does give the tensor its value. Otherwise it was refused.
            warnings.filterwarnings("ignore", "for .*: copying from a non-meta parameter")
            result = load(state, strict=False) if lenient else load(state)
    except RuntimeError as error:
        # Torch reports sizes only in words, and only after it has been through everything.
        raised = str(error)
        lines = raised.split("\n\t")[1:]
        if not lines or not all(_SIZE.match(line) or line.startswith(_NAMES) for line in lines):
            raise
    keys = result if hasattr(result, "missing_keys") or not heard else heard[-1]
    sizes = {key: f"saved {saved}, model has {live}" for key, saved, live in _SIZE.findall(raised)}
    missing, unexpected = getattr(keys, "missing_keys", []), getattr(keys, "unexpected_keys", [])
    return KeyReport(missing, unexpected, sizes, raised)
