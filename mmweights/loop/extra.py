"""The plain values of `extra`, as a loop reads and changes them."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from mmweights.state import handlers


class PlainValues(MutableMapping[str, Any]):
    """A view of the caller's dict without its objects, so that a change to either is saved."""

    def __init__(self, whole: MutableMapping[str, Any]) -> None:
        self._whole = whole

    def __getitem__(self, key: str) -> Any:
        value = self._whole[key]
        if handlers.for_value(value):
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
