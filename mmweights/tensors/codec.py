"""Encode torch's and NumPy's values as manifest nodes, and decode them again.

This adds tags to those of format/values.py. The bulk of a tensor or an array is not in its node,
which only gives a row of the tensor table.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from mmweights.format import nodes, values
from mmweights.format.plain import Placeholder
from mmweights.format.records import Node
from mmweights.format.values import Parts
from mmweights.ranks import shards
from mmweights.tensors import classes, layout, private
from mmweights.tensors.table import Table

Builders = Mapping[str, Callable[..., Any]]  # By tag. Each takes a node's decoded fields.

_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_QUANTIZED_STORAGE = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_LAZY_TYPES = {kind.__name__: kind for kind in (nn.UninitializedParameter, nn.UninitializedBuffer)}
_ONLY_STRINGS = {str}

# NumPy's dtypes that torch has too. An array of any other is stored as a tensor of bytes.
_COMMON_DTYPES = {
    *("bool", "int8", "uint8", "int16", "int32", "int64"),
    *("float16", "float32", "float64"),
}
# NumPy's codes for kinds of dtype.
_NUMBER_KINDS = "biufc"
_STORABLE_KINDS = _NUMBER_KINDS + "mMSUV"  # With times, strings and records.

# A row costs more than a small array does. Those after the first few go in the manifest itself.
_INLINE_AFTER_ROWS = 1000
_INLINE_BYTES_EACH = 1 << 10
_INLINE_BYTES_IN_ALL = 64 << 20


def encode(
    value: Any,
    path: str,
    table: Table,
    role: str,
    sharded: bool = False,
    more: values.Hook | None = None,
    depth: int = 0,
) -> Node:
    """Return a value's node, and put its tensors in the table.

    Args:
        path: The value's key path, which names its tensors.
        role: Which of the checkpoint's files its tensors go in.
        sharded: Whether whoever loads it can take back a DTensor.
        more: Takes apart the values of further types.
        depth: How many containers the node will lie within when it is decoded.
    """

    def take_apart(item: Any, item_path: str) -> Parts | None:
        if isinstance(item, Tensor):
            if not sharded and shards.is_sharded(item):
                raise values.refuse(item_path, "only save_flat can store a DTensor")
            return _tensor_parts(item, item_path, table, role)
        if type(item) in (np.ndarray, np.memmap):
            return _inline_array(item, table) or _array_parts(item, item_path)
        return _other_parts(item, item_path, more)

    return values.encode(value, path, take_apart, depth, peek=partial(_peek, more))


def _peek(more: values.Hook | None, value: Any, path: str) -> Parts | None:
    """Take a value apart only to measure it, and so add nothing to a table."""
    if isinstance(value, Tensor):
        return classes.subclass_fields(value)
    if type(value) in (np.ndarray, np.memmap):
        return _array_parts(value, path) if value.dtype == object else None
    return _other_parts(value, path, more)


def encode_states(
    states: list[Any],
    paths: list[str],
    table: Table,
    role: str,
    encode_other: Callable[[Any, str], Node],
) -> list[Node]:
    """Return a node for an optimizer's state for each parameter.

    Each is usually a dict of ordinary tensors, and those go into the table together, which is
    quicker. `encode_other` takes anything else, with its key path.
    """
    tensor_keys = list(map(_keys_of_plain_tensors, states))
    tensors = [state[key] for state, keys in zip(states, tensor_keys) for key in keys]
    # A generator, since a table that reuses an earlier save's entries needs no labels.
    labels = (
        (f"{path}.{key}", role, None, None)
        for path, keys in zip(paths, tensor_keys)
        for key in keys
    )
    tensor_nodes = iter(table.add_all(tensors, labels, key=(role, paths, tensor_keys)))
    encoded = []
    for state, path, keys in zip(states, paths, tensor_keys):
        node = dict(zip(keys, tensor_nodes))
        if not keys:
            node = encode_other(state, path)
        elif len(keys) < len(state):
            node = {
                key: node.get(key) or encode_other(item, f"{path}.{key}")
                for key, item in state.items()
            }
        encoded.append(node)
    return encoded


def _keys_of_plain_tensors(state: Any) -> list[str]:
    """Return the keys of the ordinary tensors in a dict that has only strings for keys."""
    if type(state) is not dict or not _ONLY_STRINGS.issuperset(map(type, state)):
        return []
    return [key for key, value in state.items() if layout.is_plain(value)]


def _tensor_parts(tensor: Tensor, path: str, table: Table, role: str) -> Parts:
    """Put a strided tensor in the table, or take any other apart into strided ones."""
    kind = type(tensor)
    if kind in _LAZY_TYPES.values():
        return "uninitialized", kind.__name__
    if kind is nn.Parameter:
        return "parameter", tensor.detach(), tensor.requires_grad
    if kind is not Tensor:
        # The table refuses a subclass that would come back as a plain tensor.
        return classes.subclass_fields(tensor) or ("tensor", table.add(tensor, path, role))
    if layout.is_strided(tensor):
        return "tensor", table.add(tensor, path, role)
    if tensor.is_quantized:
        return _quantized_parts(tensor.detach(), path)
    return _sparse_parts(tensor.detach(), path)


def _quantized_parts(tensor: Tensor, path: str) -> Parts:
    if tensor.dtype not in _QUANTIZED_STORAGE:
        raise values.refuse(path, f"{tensor.dtype} is not supported")
    integers = torch.empty(0, dtype=_QUANTIZED_STORAGE[tensor.dtype], device=tensor.device)
    integers.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.qscheme() == torch.per_tensor_affine:
        return "quantized", integers, tensor.q_scale(), tensor.q_zero_point(), None
    scales = tensor.q_per_channel_scales()
    zero_points = tensor.q_per_channel_zero_points()
    return "quantized", integers, scales, zero_points, tensor.q_per_channel_axis()


def _sparse_parts(tensor: Tensor, path: str) -> Parts:
    if tensor.layout is torch.sparse_coo:
        return "coo", tensor.shape, *private.coo_parts(tensor), tensor.is_coalesced()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = tensor.ccol_indices(), tensor.row_indices()
    else:
        raise values.refuse(path, "nested and MKL-DNN tensors are not supported")
    return "compressed", tensor.shape, *indices, tensor.values(), tensor.layout


def _inline_array(array: Any, table: Table) -> values.Encoded | None:
    """Return a node that holds a small array's bytes itself, if the table has many rows already.

    The node is that of a scalar: to NumPy, one scalar of a dtype with a shape is an array.
    """
    if len(table.entries) < _INLINE_AFTER_ROWS or table.inline_bytes >= _INLINE_BYTES_IN_ALL:
        return None
    is_small = array.ndim > 0 and 0 < array.nbytes <= _INLINE_BYTES_EACH
    is_ordinary = type(array) is np.ndarray and array.dtype.kind in _NUMBER_KINDS
    if not (is_small and is_ordinary and array.flags.c_contiguous):
        return None
    table.inline_bytes += array.nbytes
    description = nodes.tagged("tuple", array.dtype.str, nodes.tagged("tuple", *array.shape))
    return values.Encoded(nodes.tagged("numpy.scalar", description, array.tobytes()))


def _array_parts(array: Any, path: str) -> Parts:
    """Take an array apart into a tensor of its own memory, where its layout allows."""
    if type(array) is np.ndarray and array.dtype == object:
        return "numpy.objects", array.shape, list(array.flat)
    description = _describe_dtype(array.dtype, path)
    if _can_be_a_tensor(array):
        return "ndarray", _from_numpy(array)
    flat = np.ascontiguousarray(array).reshape(-1)
    raw = flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8)
    return "ndarray", _from_numpy(raw), description, array.shape


def _can_be_a_tensor(array: np.ndarray[Any, Any]) -> bool:
    if not (array.dtype.name in _COMMON_DTYPES and array.dtype.isnative and array.flags.aligned):
        return False
    return all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)


def _from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():  # Torch warns that it could write to it; we only read.
        warnings.simplefilter("ignore")
        return torch.from_numpy(array)


def _other_parts(value: Any, path: str, more: values.Hook | None) -> Parts | None:
    """Take apart a value that is neither a tensor nor an array, or return None."""
    parts = _small_value_parts(value, path)
    if parts is None and more:
        parts = more(value, path)
    return parts or classes.instance_fields(value)


def _small_value_parts(value: Any, path: str) -> Parts | None:
    """Take apart one of torch's or NumPy's scalars, dtypes, devices and the like."""
    if isinstance(value, np.generic):
        if value.dtype.kind in _NUMBER_KINDS:
            return "numpy.scalar", value.dtype.str, value.tobytes()
        array = np.asarray(value)
        return "numpy.scalar", _describe_dtype(array.dtype, path), array.tobytes()
    if isinstance(value, np.dtype):
        return "numpy.dtype", _describe_dtype(value, path)
    if isinstance(value, _CONSTANT_TYPES):
        return "torch", str(value).removeprefix("torch.")
    if isinstance(value, torch.device):
        return "device", str(value)
    if type(value) is torch.Size:
        return "Size", *value
    if type(value) is TorchVersion:
        return "TorchVersion", str(value)
    return None


def _describe_dtype(dtype: np.dtype[Any], path: str) -> Any:
    """Return a dtype as an .npy file describes it."""
    if dtype.hasobject or dtype.kind not in _STORABLE_KINDS:
        raise values.refuse(path, f"NumPy's dtype {dtype} cannot be stored without pickle")
    return dtype_to_descr(dtype)


def decode(
    node: Node,
    tensor: Callable[[int], Tensor],
    ready: Callable[[], None],
    more: Builders | None = None,
) -> Any:
    """Build a node's value.

    Args:
        tensor: Returns the tensor of a row, which need not have its values yet.
        ready: Gives those tensors their values. It is called before any builder reads them.
        more: Builders for further tags, or in place of the usual ones.
    """

    def build_when_ready(build: Callable[..., Tensor], *fields: Any) -> Tensor:
        ready()
        return build(*fields)

    row = nodes.tensor_row(node)
    if row is not None:
        return tensor(row)
    builders = {**_BUILDERS, **READING, **(more or {}), "tensor": tensor}
    for tag in READING:
        builders[tag] = partial(build_when_ready, builders[tag])
    return values.decode(node, builders)


def _build_dtype(description: Any) -> np.dtype[Any]:
    dtype = descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("a dtype that holds objects")
    return dtype


_cached_dtype = lru_cache(256)(_build_dtype)


def _build_scalar(description: Any, raw: bytes) -> Any:
    # The description of a record is a list, which cannot be a cache's key.
    dtype = _build_dtype(description) if type(description) is list else _cached_dtype(description)
    # The slice refuses a number, for which bytearray would allocate that many bytes.
    return np.ndarray((), dtype, bytearray(raw[:]))[()]


def _build_array(raw: Tensor, description: Any = None, shape: Any = None) -> Any:
    if description is None:
        return raw.numpy()
    return np.ndarray(shape, _build_dtype(description), buffer=raw.numpy())


def _build_coo(shape: Any, indices: Tensor, data: Tensor, is_coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, data, shape, is_coalesced=is_coalesced, check_invariants=True, device=data.device
    )


def _build_compressed(
    shape: Any, compressed: Tensor, plain: Tensor, data: Tensor, kind: torch.layout
) -> Tensor:
    return torch.sparse_compressed_tensor(
        compressed, plain, data, shape, layout=kind, check_invariants=True, device=data.device
    )


def object_array(shape: Any, items: list[Any]) -> Any:
    """Return a NumPy array of dtype object with these items."""
    return np.fromiter(items, object, len(items)).reshape(shape)


def constant(name: str) -> Any:
    """Return torch's dtype, layout, memory format or quantization scheme of this name."""
    found = vars(torch).get(name)  # Not getattr, which imports torch's submodules by name.
    if not isinstance(found, _CONSTANT_TYPES):
        raise ValueError(f"torch.{name} is not a dtype or a layout")
    return found


_FROM_ALLOWED_CLASSES = classes.builders(classes.no_live_class)
_BUILDERS: dict[str, Callable[..., Any]] = {
    "typed": _FROM_ALLOWED_CLASSES["typed"],
    "placeholder": lambda path, name: Placeholder(name),
    "numpy.objects": object_array,
    "parameter": nn.Parameter,
    "uninitialized": lambda name: _LAZY_TYPES[name](),
    "torch": constant,
    "device": torch.device,
    "Size": lambda *sizes: torch.Size(sizes),
    "TorchVersion": TorchVersion,
    "numpy.dtype": _build_dtype,
    "numpy.scalar": _build_scalar,
    "ndarray": _build_array,
}
# The builders that read the values of the tensors that they are given.
READING: dict[str, Callable[..., Tensor]] = {
    "instance": _FROM_ALLOWED_CLASSES["instance"],
    "subclass": _FROM_ALLOWED_CLASSES["subclass"],
    "quantized": private.quantized,
    "coo": _build_coo,
    "compressed": _build_compressed,
}
