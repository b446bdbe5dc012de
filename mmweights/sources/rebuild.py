"""Build what a pickle describes, from a fixed table and from the classes that torch trusts.

Anything else becomes its plain data where that is evident, and a placeholder where it is not.
"""

import datetime as dt
import pathlib
import re
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from mmweights.errors import CheckpointError
from mmweights.format.plain import Placeholder
from mmweights.format.records import MAX_NESTING
from mmweights.ranks import shards
from mmweights.sources.pickles import Call, is_name
from mmweights.tensors import classes, codec, private

_MOST_VALUES = 20_000_000  # Counting each use: a few bytes can refer to one list without end.
_FACTORIES: dict[str, type] = {
    f"builtins.{t.__name__}": t for t in (list, dict, set, tuple, int, float, str, bool)
}
_FACTORIES |= {"builtins.long": int, "builtins.unicode": str, "collections.Counter": Counter}


def _tensor(
    storage: Tensor, offset: int, shape: Any, strides: Any, grad: Any = False, *rest: Any
) -> Tensor:
    tensor = storage.as_strided(shape, strides, offset).detach()
    flags = (rest[1:] and rest[1]) or {}
    tensor = tensor.conj() if flags.get("conj") else tensor
    return (-tensor if flags.get("neg") else tensor).requires_grad_(bool(grad))


def _tensor_of_dtype(storage: Tensor, *fields: Any) -> Tensor:
    return _tensor(storage.view(fields[5]), *fields[:5], *fields[6:])


def _quantized(storage: Tensor, offset: int, shape: Any, strides: Any, how: Any, *_: Any) -> Tensor:
    return private.quantized(_tensor(storage, offset, shape, strides), *(*how, None)[1:4])


def _sparse(layout: torch.layout, data: Any) -> Tensor:
    if layout is torch.sparse_coo:
        return codec.READING["coo"](data[2], *data[:2], (*data, None)[3])
    return codec.READING["compressed"](data[3], *data[:3], layout)


def _numpy_dtype(code: str, state: Any) -> Any:
    # Not NumPy's own __setstate__, which can be made to build objects from bytes.
    if not re.fullmatch("[biufcSUO][0-9]{1,9}", code):
        raise ValueError(code)
    return np.dtype("O" if code[0] == "O" else code).newbyteorder(state[1])


def _bytes(raw: Any) -> bytes:
    return raw.encode("latin1") if isinstance(raw, str) else bytes(memoryview(raw))


def _array(raw: Any, dtype: Any, shape: Any, order: Any) -> Any:
    if dtype.hasobject:
        return codec.object_array(shape, raw)
    return np.frombuffer(bytearray(_bytes(raw)), dtype).reshape(shape, order=order)


_BY_ARGUMENTS: dict[str, Callable[..., Any]] = {
    **{classes.name_of(kind): kind for kind in (complex, range, slice, Decimal, Fraction)},
    **{classes.name_of(kind): kind for kind in (dt.date, dt.time, dt.datetime, dt.timedelta)},
    **{classes.name_of(kind): kind for kind in (dt.timezone, torch.Size, torch.device)},
    "builtins.xrange": range,
    "builtins.bytes": lambda raw=b"": _bytes(raw),
    "builtins.bytearray": lambda raw=b"", *_: bytearray(_bytes(raw)),
    "builtins.set": lambda items=(): set(items[:]),
    "builtins.frozenset": lambda items=(): frozenset(items[:]),
    "_codecs.encode": lambda text, _: _bytes(text),
    "collections.Counter": lambda counts: Counter({**counts}),
    "pathlib.PosixPath": pathlib.Path,
    "pathlib.WindowsPath": pathlib.Path,
    "pathlib.PurePosixPath": pathlib.PurePosixPath,
    "pathlib.PureWindowsPath": pathlib.PureWindowsPath,
    "numpy._core.multiarray.scalar": lambda dtype, raw: _array(raw, dtype, (), "C")[()],
    "numpy._core.numeric._frombuffer": _array,
    "torch.torch_version.TorchVersion": TorchVersion,
    "torch.serialization._get_layout": lambda name: codec.constant(name.removeprefix("torch.")),
    "torch.nn.parameter.UninitializedParameter": lambda *_: nn.UninitializedParameter(),
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_of_dtype,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_parameter": lambda data, grad, *_: nn.Parameter(data, grad),
    "torch._utils._rebuild_parameter_with_state": lambda data, grad, *_: nn.Parameter(data, grad),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, dtype, *_: data.to(dtype),
    "torch._utils._rebuild_device_tensor_from_numpy": lambda data, dtype, *_: torch.from_numpy(
        data
    ).to(dtype),
    "torch._utils._rebuild_meta_tensor_no_storage": lambda *_: Placeholder("a meta tensor"),
}
# These take the arguments and the state.
_BY_STATE: dict[str, Callable[[Any, Any], Any]] = {
    "argparse.Namespace": lambda _, state: classes.with_state(Namespace(), state),
    "types.SimpleNamespace": lambda _, state: SimpleNamespace(**(state or {})),
    "uuid.UUID": lambda _, state: UUID(int=state["int"]),
    "numpy.dtype": lambda args, state: _numpy_dtype(args[0], state),
    "numpy._core.multiarray._reconstruct": lambda _, s: _array(s[4], s[2], s[1], "CF"[s[3]]),
}


class Builder:
    """`storage` takes the fields of a reference to a storage, and returns it as a flat tensor."""

    def __init__(self, storage: Callable[..., Tensor]) -> None:
        self._storage, self._allowed = storage, classes.allowed()
        self._built: dict[int, tuple[Any, Any, int]] = {}  # Description, value and size, by id.
        self._count = self._depth = 0

    def build(self, given: Any) -> Any:
        self._count += 1
        if not (isinstance(given, list | tuple | dict | set | frozenset | Call) or is_name(given)):
            return given
        if id(given) in self._built:
            self._count += self._built[id(given)][2]
        elif self._depth < MAX_NESTING // 3:  # A level may take three in a manifest.
            self._built[id(given)] = given, Placeholder("a value that contains itself"), 0
            before, self._depth = self._count, self._depth + 1
            try:
                self._built[id(given)] = given, self._value(given), self._count - before
            finally:
                self._depth -= 1
        else:
            return Placeholder("a value that is nested too deep")
        if self._count > _MOST_VALUES:
            raise CheckpointError(f"it holds over {_MOST_VALUES:,} values")
        return self._built[id(given)][1]

    def _value(self, given: Any) -> Any:
        if is_name(given):
            return self._named(given.name)
        if isinstance(given, dict):
            return self._mapping(given.items())
        if isinstance(given, Call) and given.name == ".storage":
            return self._storage(*given.args)
        try:
            if not isinstance(given, Call):
                return type(given)(map(self.build, given))
            return self._known(given)
        except (CheckpointError, OSError, MemoryError):
            raise
        except Exception:
            return self._unknown(given) if isinstance(given, Call) else Placeholder("a set")

    def _mapping(self, pairs: Any) -> dict[Any, Any]:
        built = ((self.build(key), self.build(value)) for key, value in pairs)
        return {key if isinstance(key, Hashable) else Placeholder("a key"): v for key, v in built}

    def _named(self, name: str) -> Any:
        with suppress(ValueError):
            if name.startswith("torch."):
                return codec.constant(name.removeprefix("torch."))
        return Placeholder(name)

    def _known(self, call: Call) -> Any:
        """Raises anything if it is not."""
        name, args, build = call.name, call.args, self.build
        if name in _BY_ARGUMENTS:
            return _BY_ARGUMENTS[name](*build(args))
        if name in _BY_STATE:
            return _BY_STATE[name](build(args), build(call.state))
        if name == "collections.OrderedDict":
            ordered: Any = OrderedDict(self._mapping([*(args and args[0]), *call.pairs]))
            if "_metadata" in (call.state or ()):
                ordered._metadata = build(call.state["_metadata"])
            return ordered
        if name == "collections.defaultdict":
            factory = _FACTORIES.get(args[0].name) if args else None
            return defaultdict(factory, self._mapping(call.pairs))
        if name == "collections.deque":
            return deque(build([*(args and args[0]), *call.items]), *args[1:])
        if name == "torch._tensor._rebuild_from_type_v2":
            return self._subclass(*args)
        make = self._allowed[name]
        fields = self._whole((args, call.state, call.items, call.pairs))
        return classes.instance(make, call.no_init, *fields)

    def _whole(self, given: Any) -> Any:
        """For a trusted class's own code, which must not be handed a placeholder."""

        def resolved(value: Any) -> Any:
            if type(value) is Placeholder:
                return (self._allowed | _FACTORIES)[value]
            if type(value) is dict:
                return {resolved(key): resolved(item) for key, item in value.items()}
            return type(value)(map(resolved, value)) if type(value) in (list, tuple) else value

        return resolved(self.build(given))

    def _subclass(self, function: Any, kind: Any, args: Any, state: Any) -> Any:
        allowed = self._allowed.get(kind.name, Tensor)
        if function.name != "torch._utils._rebuild_wrapper_subclass":
            tensor = _BY_ARGUMENTS[function.name](*self.build(args))
            if allowed is Tensor:
                return tensor
            return classes.with_state(tensor.as_subclass(allowed), self._whole(state))
        if allowed is Tensor:
            return Placeholder(kind.name)
        _, dtype, shape, strides, offset, *_ = self.build(args)
        tensor = private.empty_wrapper(allowed, shape, strides, offset, dtype)
        if shards.is_sharded(tensor):
            return Placeholder("one rank's part of a DTensor")
        state = self._whole(state)
        if type(tensor).__setstate__ is not Tensor.__setstate__:
            return classes.with_state(tensor, state)
        for attributes in state if isinstance(state, tuple) else (state,):
            for name, value in (attributes or {}).items():
                setattr(tensor, name, value)
        return tensor

    def _unknown(self, call: Call) -> Any:
        state = call.state if isinstance(call.state, dict) else {}
        if call.name.startswith("omegaconf.") and {"_content", "_val"} & state.keys():
            return self.build(state.get("_content", state.get("_val")))
        if _is_module(call):
            return self._state_dict(call)
        # Further down it is part of some object's state, and that object would not take a dict.
        if state.keys() == {"defaults", "state", "param_groups"} and self._depth <= 2:
            with suppress(AttributeError, LookupError, TypeError):
                return self._optimizer_state(state)
        if call.pairs:
            return self._mapping(call.pairs)
        if call.items:
            return self.build(call.items)
        if call.no_init and len(call.args) > 1 and call.state is None:  # A named tuple.
            return self.build(call.args)
        return Placeholder(call.name)

    def _optimizer_state(self, fields: dict[str, Any]) -> Any:
        """The state_dict of an optimizer that was pickled whole, with parameters for keys."""
        groups, state = fields["param_groups"], fields["state"]
        order = (parameter for group in groups for parameter in group["params"])
        numbers = {parameter: number for number, parameter in enumerate(order)}
        pairs = state.pairs if isinstance(state, Call) else state.items()
        return self.build(
            {
                "state": {numbers.get(key, key): own for key, own in pairs},
                "param_groups": [
                    {**g, "params": [numbers[p] for p in g["params"]]} for g in groups
                ],
            }
        )

    def _state_dict(self, module: Call) -> Any:
        """The weights of a module that was pickled whole."""

        def held(name: str) -> Any:
            given = module.state.get(name, {})
            return dict(given.pairs) if isinstance(given, Call) else given

        passing = self.build(module.state.get("_non_persistent_buffers_set", ()))
        own = {**held("_parameters"), **held("_buffers")}.items()
        weights = OrderedDict(
            (n, self.build(t)) for n, t in own if t is not None and n not in passing
        )
        for name, child in held("_modules").items():
            if _is_module(child) and isinstance(inner := self.build(child), dict):
                weights.update({f"{name}.{key}": value for key, value in inner.items()})
        return weights


def _is_module(given: Any) -> bool:
    state = given.state if isinstance(given, Call) else None
    return isinstance(state, dict) and {"_parameters", "_modules"} <= state.keys()


def placeholders_in(tree: Any) -> Iterator[str]:
    pending, seen = [tree], set()
    for value in pending:
        if type(value) is Placeholder:
            yield str(value)
        elif isinstance(value, _CONTAINERS) and id(value) not in seen:
            seen.add(id(value))
            held = vars(value) if isinstance(value, Namespace | SimpleNamespace) else value
            pending += [*held, *held.values()] if isinstance(held, dict) else held
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            pending += value.flat


_CONTAINERS = dict, list, tuple, set, frozenset, deque, Namespace, SimpleNamespace
