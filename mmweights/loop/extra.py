"""The plain values of `extra`, as a loop reads and changes them."""

from collections import deque
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from mmweights.format import plain
from mmweights.state import handlers


class PlainValues(MutableMapping[str, Any]):
    """A view of the caller's dict without its objects, so that a change to either is saved."""

    def __init__(self, whole: MutableMapping[str, Any]) -> None:
        self._whole = whole

    def __getitem__(self, key: str) -> Any:
        if handlers.for_value(value := self._whole[key]):
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self._whole[key] = value

    def __delitem__(self, key: str) -> None:
        del self._whole[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key, value in self._whole.items() if not handlers.for_value(value))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


def refilled(live: Any, saved: Any) -> Any:
    """A saved value, in the live one's own containers, and around the objects among them."""
    if handlers.for_value(live):
        return live
    if isinstance(live, Tensor | np.ndarray):  # The load has filled it, if it fits.
        alike = isinstance(saved, Tensor | np.ndarray)
        return live if alike and (live.shape, live.dtype) == (saved.shape, saved.dtype) else saved
    if isinstance(live, dict) and isinstance(saved, dict):
        live.update({key: refilled(live.get(key), value) for key, value in saved.items()})
        return live
    if type(live) in (list, tuple) and type(saved) is type(live):
        items = [*map(refilled, live, saved), *saved[len(live) :]]
        if type(live) is tuple:
            return tuple(items)
        live[:] = items
        return live
    if isinstance(live, set | deque) and type(saved) is type(live):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(saved)
        return live
    # A config comes back as its data.
    is_config = plain.is_record(live) or (plain.has_data(live) and type(saved) in (dict, list))
    if is_config and type(live).__module__ != "builtins" and type(live) is not type(saved):
        with suppress(Exception):
            return live if plain.data_of(live) == saved else plain.rebuild(type(live), saved)
    return saved
