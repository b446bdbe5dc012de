"""Torch and NumPy values to manifest nodes and back. Their bulk goes in the tensor table."""

import warnings
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from mmweights.format import values
from mmweights.format.plain import Placeholder
from mmweights.format.records import Node
from mmweights.ranks import shards
from mmweights.tensors import classes, layout, private
from mmweights.tensors.table import Table

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_QUANTIZED = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_LAZY = {t.__name__: t for t in (nn.UninitializedParameter, nn.UninitializedBuffer)}
_STRINGS = {str}
_NUMERIC = {"bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"}

# A row costs more than a small array does. Those after the first few go in the manifest itself.
_INLINE_AFTER_ROWS, _INLINE_SIZE, _INLINE_TOTAL = 1000, 1 << 10, 64 << 20

Builders = Mapping[str, Callable[..., Any]]


def encode(
    value: Any,
    path: str,
    table: Table,
    role: str,
    sharded: bool = False,
    more: values.Hook | None = None,
) -> Node:
    """Encode a value. `sharded` says that whoever loads it can take back a DTensor."""

    def hook(item: Any, where: str) -> tuple[Any, ...] | None:
        if type(item) is np.ndarray and (inline := _inline(item, table)):
            return inline
        if isinstance(item, Tensor):
            if not sharded and shards.is_sharded(item):
                raise values.refuse(where, "only save_flat can store a DTensor")
            return _tensor(item, where, table, role)
        known = _other(item, where) or (more(item, where) if more else None)
        return known or classes.instance_fields(item)

    return values.encode(value, path, hook)


def encode_states(
    states: list[Any],
    paths: list[str],
    table: Table,
    role: str,
    encode_other: Callable[[Any, str], Node],
) -> list[Node]:
    """Encode an optimizer's state for each parameter.

    Each is usually a dict of ordinary tensors, and those go into the table together.
    """
    keys = list(map(_plain_keys, states))
    tensors = [state[key] for state, own in zip(states, keys) for key in own]
    labels = ((f"{path}.{key}", role, None, None) for path, own in zip(paths, keys) for key in own)
    added = iter(table.add_all(tensors, labels, key=(role, paths, keys)))
    nodes = []
    for state, path, own in zip(states, paths, keys):
        node = dict(zip(own, added))
        if not own:
            node = encode_other(state, path)
        elif len(own) < len(state):
            node = {k: node.get(k) or encode_other(v, f"{path}.{k}") for k, v in state.items()}
        nodes.append(node)
    return nodes


def _plain_keys(state: Any) -> list[str]:
    """Return the keys of the ordinary tensors in a dict that has only strings for keys."""
    if type(state) is not dict or not _STRINGS.issuperset(map(type, state)):
        return []
    return [key for key, value in state.items() if layout.is_plain(value)]


def _tensor(tensor: Tensor, path: str, table: Table, role: str) -> tuple[Any, ...]:
    if type(tensor) in _LAZY.values():
        return "uninitialized", type(tensor).__name__
    if type(tensor) is nn.Parameter:
        return "parameter", tensor.detach(), tensor.requires_grad
    if type(tensor) is not Tensor and (fields := classes.subclass_fields(tensor)):
        return fields
    if layout.is_strided(tensor) or type(tensor) is not Tensor:
        return "tensor", table.add(tensor, path, role)
    tensor = tensor.detach()
    if tensor.is_quantized:
        if tensor.dtype not in _QUANTIZED:
            raise values.refuse(path, f"{tensor.dtype} is not supported")
        raw = torch.empty(0, dtype=_QUANTIZED[tensor.dtype], device=tensor.device)
        raw.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        if tensor.qscheme() == torch.per_tensor_affine:
            return "quantized", raw, tensor.q_scale(), tensor.q_zero_point(), None
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return "quantized", raw, scales, zeros, tensor.q_per_channel_axis()
    if tensor.layout is torch.sparse_coo:
        return "coo", tensor.shape, *private.coo_parts(tensor), tensor.is_coalesced()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = tensor.ccol_indices(), tensor.row_indices()
    else:
        raise values.refuse(path, "nested and MKL-DNN tensors are not supported")
    return "compressed", tensor.shape, *indices, tensor.values(), tensor.layout


def _inline(array: np.ndarray[Any, Any], table: Table) -> values.Encoded | None:
    """To NumPy, one scalar of a dtype that has a shape is an array of that shape."""
    crowded = len(table.entries) >= _INLINE_AFTER_ROWS and table.inline_bytes < _INLINE_TOTAL
    small = 0 < array.nbytes <= _INLINE_SIZE and array.ndim and array.dtype.kind in "biufc"
    if not (crowded and small and array.flags.c_contiguous):
        return None
    table.inline_bytes += array.nbytes
    descr = "tuple", array.dtype.str, ("tuple", *array.shape)
    return values.Encoded(("numpy.scalar", descr, array.tobytes()))


def _other(value: Any, path: str) -> tuple[Any, ...] | None:
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return "numpy.scalar", value.dtype.str, value.tobytes()
    if isinstance(value, _CONSTANTS):
        return "torch", str(value).removeprefix("torch.")
    if isinstance(value, torch.device):
        return "device", str(value)
    if type(value) is torch.Size:
        return "Size", *value
    if type(value) is TorchVersion:
        return "TorchVersion", str(value)
    if isinstance(value, np.dtype):
        return "numpy.dtype", _descr(value, path)
    if isinstance(value, np.generic):
        raw = np.asarray(value)
        return "numpy.scalar", _descr(raw.dtype, path), raw.tobytes()
    if type(value) is np.ndarray and value.dtype == object:
        return "numpy.objects", value.shape, list(value.flat)
    if type(value) in (np.ndarray, np.memmap):
        descr = _descr(value.dtype, path)
        usable = all(s >= 0 and s % value.itemsize == 0 for s in value.strides if value.itemsize)
        if value.dtype.name in _NUMERIC and value.dtype.isnative and value.flags.aligned and usable:
            return "ndarray", _from_numpy(value)
        flat = np.ascontiguousarray(value).reshape(-1)
        raw = flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8)
        return "ndarray", _from_numpy(raw), descr, value.shape
    return None


def _descr(dtype: np.dtype[Any], path: str) -> Any:
    if dtype.hasobject or dtype.kind not in "biufcmMSUV":
        raise values.refuse(path, f"NumPy's dtype {dtype} cannot be stored without pickle")
    return dtype_to_descr(dtype)


def _from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():  # Torch warns that it could write to it; we only read.
        warnings.simplefilter("ignore")
        return torch.from_numpy(array)


def _dtype(descr: Any) -> np.dtype[Any]:
    dtype = descr_to_dtype(descr)
    if dtype.hasobject:
        raise ValueError("a dtype that holds objects")
    return dtype


_simple_dtype = lru_cache(256)(_dtype)


def _scalar(descr: Any, raw: bytes) -> Any:
    dtype = _dtype(descr) if type(descr) is list else _simple_dtype(descr)
    return np.ndarray((), dtype, bytearray(raw[:]))[()]


def object_array(shape: Any, items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def constant(name: str) -> Any:
    # Not getattr, which imports torch's submodules by name.
    if not isinstance(found := vars(torch).get(name), _CONSTANTS):
        raise ValueError(f"torch.{name} is not a dtype or a layout")
    return found


def _array(raw: Tensor, descr: Any = None, shape: Any = None) -> Any:
    if descr is None:
        return raw.numpy()
    return np.ndarray(shape, _dtype(descr), buffer=raw.numpy())


def decode(
    node: Node,
    tensor: Callable[[int], Tensor],
    ready: Callable[[], None],
    more: Builders | None = None,
) -> Any:
    """Build a node's value. `tensor` gives a row's tensor, whose values are there after `ready`."""

    def after_ready(build: Callable[..., Tensor], *fields: Any) -> Tensor:
        ready()
        return build(*fields)

    if (row := values.tensor_row(node)) is not None:
        return tensor(row)
    builders = {**_BUILDERS, **READING, **(more or {}), "tensor": tensor}
    builders.update({tag: partial(after_ready, builders[tag]) for tag in READING})
    return values.decode(node, builders)


_CLASSES = classes.builders(lambda name: None)
_BUILDERS: dict[str, Callable[..., Any]] = {
    "typed": _CLASSES["typed"],
    "placeholder": lambda path, name: Placeholder(name),
    "numpy.objects": object_array,
    "parameter": nn.Parameter,
    "uninitialized": lambda name: _LAZY[name](),
    "torch": constant,
    "device": torch.device,
    "Size": lambda *sizes: torch.Size(sizes),
    "TorchVersion": TorchVersion,
    "numpy.dtype": _dtype,
    "numpy.scalar": _scalar,
    "ndarray": _array,
}
# These look at the values of their parts.
READING: dict[str, Callable[..., Tensor]] = {
    "instance": _CLASSES["instance"],
    "subclass": _CLASSES["subclass"],
    "quantized": private.quantized,
    "coo": lambda shape, indices, data, coalesced: torch.sparse_coo_tensor(
        indices, data, shape, is_coalesced=coalesced, check_invariants=True, device=data.device
    ),
    "compressed": lambda shape, outer, inner, data, kind: torch.sparse_compressed_tensor(
        outer, inner, data, shape, layout=kind, check_invariants=True, device=data.device
    ),
}
