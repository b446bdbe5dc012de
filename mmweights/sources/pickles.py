"""Read a pickle as a description, so that nothing that it names is imported or run.

Each class or function that it names gets a stand-in, which only records how it is called.
`rebuild.py` builds values from that description.
"""

import pickle
from typing import Any, BinaryIO

STORAGE = ".storage"  # The name of the calls that stand for torch's storages.

# The modules that other versions of Python call by other names.
_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg", "pathlib._local": "pathlib"}


class Call:
    """An object that the pickle would have made. Its class stands for what it would have called."""

    name = "the result of a call"  # A subclass has the full name of a class or a function.
    args: tuple[Any, ...]
    items: list[Any]  # What was appended to the object.
    pairs: list[tuple[Any, Any]]  # The keys and values that were set in it.
    state: Any = None  # What __setstate__ was given. That is usually its attributes.
    no_init = True  # It was made with __new__ alone.

    def __new__(cls, *args: Any, **keywords: Any) -> "Call":
        self = super().__new__(cls)
        self.args = args
        self.items = []
        self.pairs = []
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
    """Return whether a part of a description is a class or a function that was not called."""
    return isinstance(value, type)


def _stand_in(name: str) -> type[Call]:
    # A class of its own each time, since a pickle can set a class's attributes.
    return type("Named", (Call,), {"name": name})


class Describer(pickle.Unpickler):
    """An unpickler whose `load` returns a description: plain values, containers and `Call`s."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, encoding="latin1")  # For the strings of Python 2.
        self.storages: dict[Any, Call] = {}  # By the key that torch.save gave each.

    def find_class(self, module: str, name: str) -> type[Call]:
        module = _RENAMED.get(module, module).replace("numpy.core", "numpy._core")
        return _stand_in(f"{module}.{name}")

    def persistent_load(self, reference: Any) -> Any:
        """Describe what torch.save keeps outside the pickle, which is nearly always a storage."""
        kind, *fields = reference
        if kind == "module":  # Before torch 1.6, a module's class came with its source.
            return fields[0]
        key = fields[1]
        return self.storages.setdefault(key, _stand_in(STORAGE)(*fields))
