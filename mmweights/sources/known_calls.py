"""The calls in a pickle that are known to be harmless, each with the function that stands for it.

These functions are given whatever a file says. Any error means that the call was not as expected.
"""

import datetime as dt
import pathlib
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from mmweights.format.plain import Placeholder
from mmweights.tensors import classes, codec, private

# What the factory of a defaultdict may be, by name.
FACTORIES: dict[str, type] = {
    **{classes.name_of(kind): kind for kind in (list, dict, set, tuple, int, float, str, bool)},
    "builtins.long": int,  # This and the next are from Python 2.
    "builtins.unicode": str,
    "collections.Counter": Counter,
}


# Tensors. The arguments are those of the functions in torch._utils that the table below names.


def _tensor(
    storage: Tensor,
    offset: int,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    flags: Any = None,
    *_: Any,
) -> Tensor:
    tensor = storage.as_strided(shape, strides, offset).detach()
    if flags and flags.get("conj"):
        tensor = tensor.conj()
    if flags and flags.get("neg"):
        tensor = -tensor
    return tensor.requires_grad_(bool(requires_grad))


def _tensor_with_dtype(
    storage: Tensor,
    offset: int,
    shape: Any,
    strides: Any,
    requires_grad: Any,
    hooks: Any,
    dtype: torch.dtype,
    *rest: Any,
) -> Tensor:
    return _tensor(storage.view(dtype), offset, shape, strides, requires_grad, hooks, *rest)


def _quantized(
    storage: Tensor, offset: int, shape: Any, strides: Any, quantizer: Any, *_: Any
) -> Tensor:
    _scheme, scale, zero_point, *per_channel = quantizer
    axis = per_channel[0] if per_channel else None
    return private.quantized(_tensor(storage, offset, shape, strides), scale, zero_point, axis)


def _sparse(layout: torch.layout, fields: Any) -> Tensor:
    if layout is torch.sparse_coo:
        indices, values, shape, *rest = fields
        is_coalesced = rest[0] if rest else None  # Older files do not say.
        return codec.READING["coo"](shape, indices, values, is_coalesced)
    compressed_indices, plain_indices, values, shape = fields
    return codec.READING["compressed"](shape, compressed_indices, plain_indices, values, layout)


def _parameter(data: Tensor, requires_grad: bool, *_: Any) -> Tensor:
    return nn.Parameter(data, requires_grad)


def _device_tensor(data: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return data.to(dtype)


def _device_tensor_from_array(data: Any, dtype: torch.dtype, *_: Any) -> Tensor:
    return torch.from_numpy(data).to(dtype)


# Bytes and NumPy's values.


def _bytes(raw: Any = b"") -> bytes:
    """Return the bytes that a pickle has as such, or, up to protocol 2, as text."""
    # The view refuses a number, for which bytes() would allocate that many.
    return raw.encode("latin1") if isinstance(raw, str) else bytes(memoryview(raw))


def _array(raw: Any, dtype: Any, shape: Any, order: Any) -> Any:
    if dtype.hasobject:
        return codec.object_array(shape, raw)
    return np.frombuffer(bytearray(_bytes(raw)), dtype).reshape(shape, order=order)


def _scalar(dtype: Any, raw: Any) -> Any:
    return _array(raw, dtype, (), "C")[()]


def _array_from_state(args: Any, state: Any) -> Any:
    _version, shape, dtype, is_fortran, raw = state
    return _array(raw, dtype, shape, "F" if is_fortran else "C")


def _dtype_from_state(args: Any, state: Any) -> Any:
    # Not NumPy's own __setstate__, which can be made to build objects from bytes.
    code = args[0]
    byte_order = state[1]
    if not re.fullmatch("[biufcSUO][0-9]{1,9}", code):
        raise ValueError(code)
    return np.dtype("O" if code.startswith("O") else code).newbyteorder(byte_order)


_CALLED_AS_THEY_ARE = (
    *(complex, range, slice, Decimal, Fraction),
    *(dt.date, dt.time, dt.datetime, dt.timedelta, dt.timezone),
    *(torch.Size, torch.device),
)
# By the name that a pickle calls. Each takes that call's arguments.
BY_ARGUMENTS: dict[str, Callable[..., Any]] = {
    **{classes.name_of(kind): kind for kind in _CALLED_AS_THEY_ARE},
    "builtins.xrange": range,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda raw=b"", *_: bytearray(_bytes(raw)),
    "builtins.set": lambda items=(): set(items[:]),
    "builtins.frozenset": lambda items=(): frozenset(items[:]),
    "_codecs.encode": lambda text, encoding: _bytes(text),
    "collections.Counter": lambda counts: Counter({**counts}),
    "pathlib.PosixPath": pathlib.Path,
    "pathlib.WindowsPath": pathlib.Path,
    "pathlib.PurePosixPath": pathlib.PurePosixPath,
    "pathlib.PureWindowsPath": pathlib.PureWindowsPath,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _array,
    "torch.torch_version.TorchVersion": TorchVersion,
    "torch.serialization._get_layout": lambda name: codec.constant(name.removeprefix("torch.")),
    "torch.nn.parameter.UninitializedParameter": lambda *_: nn.UninitializedParameter(),
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": _device_tensor_from_array,
    "torch._utils._rebuild_meta_tensor_no_storage": lambda *_: Placeholder("a meta tensor"),
}
# Each of these takes the tuple of the arguments, and the state that the object was then given.
BY_STATE: dict[str, Callable[[Any, Any], Any]] = {
    "argparse.Namespace": lambda args, state: classes.with_state(Namespace(), state),
    "types.SimpleNamespace": lambda args, state: SimpleNamespace(**(state or {})),
    "uuid.UUID": lambda args, state: UUID(int=state["int"]),
    "numpy.dtype": _dtype_from_state,
    "numpy._core.multiarray._reconstruct": _array_from_state,
}
