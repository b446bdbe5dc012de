"""Read a pickle as a description. Every name in it gets a stand-in, which only takes notes."""

import pickle
from typing import Any, BinaryIO

_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg", "pathlib._local": "pathlib"}


class Call:
    """An object that the pickle would have made. Its class stands for what it would have called."""

    name = "the result of a call"
    args: tuple[Any, ...]
    items: list[Any]
    pairs: list[tuple[Any, Any]]
    state: Any = None
    no_init = True

    def __new__(cls, *args: Any, **keywords: Any) -> "Call":
        self = super().__new__(cls)
        self.args, self.items, self.pairs = args, [], []
        return self

    def __init__(self, *args: Any) -> None:
        self.no_init = False

    def __call__(self, *args: Any) -> "Call":
        return Call(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)


def is_name(value: Any) -> bool:
    return isinstance(value, type)


class Description(pickle.Unpickler):
    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, encoding="latin1")  # For the strings of Python 2.
        self.storages: dict[Any, Call] = {}  # By key.

    def find_class(self, module: str, name: str) -> type[Call]:
        module = _RENAMED.get(module, module).replace("numpy.core", "numpy._core")
        # A class of its own each time, since a pickle can set a class's attributes.
        return type("Named", (Call,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # Before torch 1.6, a module's class came with its source.
            return reference[1]
        storage = self.find_class("", "storage")(*reference[1:])
        return self.storages.setdefault(reference[2], storage)
