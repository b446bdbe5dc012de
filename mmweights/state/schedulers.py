"""Tell one learning-rate schedule from another. A scheduler itself accepts any dict."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from mmweights.errors import join_first_few

_MAX_DEPTH = 8  # How far into one another to look for schedulers.


def is_schedule(state: Any) -> bool:
    """Return whether a state_dict is that of one of torch's schedulers, or of a chain of them."""
    return isinstance(state, dict) and ("last_epoch" in state or "_schedulers" in state)


def describe(value: Any, depth: int = 0) -> str:
    """Return the classes of the schedulers that an object is, wraps or chains, as "A(B, C)"."""
    inner = ""
    if depth < _MAX_DEPTH:
        inner = ", ".join(describe(scheduler, depth + 1) for scheduler in _schedulers_in(value))
    if not isinstance(value, LRScheduler):
        return inner
    return f"{type(value).__name__}({inner})" if inner else type(value).__name__


def _schedulers_in(value: Any) -> Iterator[LRScheduler]:
    """Yield the schedulers among an object's attributes, and within those that are lists."""
    for attribute in getattr(value, "__dict__", {}).values():
        # No other containers: records hold the description, so it must stay what it was.
        items = attribute if type(attribute) in (list, tuple) else [attribute]
        yield from (item for item in items if isinstance(item, LRScheduler))


def why_another_schedule(value: Any, saved_description: str | None, state: Any) -> str | None:
    """Return why a saved state is not that of an object's schedule, or None if it may be."""
    description = describe(value) if is_schedule(state) else ""
    if not description or description == saved_description:
        return None
    if saved_description:
        return f"saved {saved_description}, given {description}"
    # It was saved as a bare state_dict. Its settings give it away, though a new torch adds some.
    saved_settings = _settings(state)
    live_settings = _settings(value.state_dict())
    unknown = saved_settings - live_settings
    if unknown and live_settings - saved_settings:
        return f"saved with {join_first_few(sorted(unknown))}, unknown to {description}"
    return None


def _settings(keys: Iterable[Any]) -> set[str]:
    return {key for key in map(str, keys) if not key.startswith("_") and key != "verbose"}
