"""Save and restore small buffers that are not persistent.

After to_empty(), nothing else gives them values. A buffer may be a cache that goes with a number on
its module, such as a length. So those numbers are saved too, as "BUFFER.ATTRIBUTE", to be compared.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mmweights.errors import join_first_few
from mmweights.format import nodes
from mmweights.format.records import Node
from mmweights.state import private
from mmweights.state.names import Names
from mmweights.state.pairing import why_unfit
from mmweights.state.plan import Action, Copy, LoadContext, Phase
from mmweights.tensors import layout
from mmweights.tensors.table import Table
from mmweights.transfer import views

# A larger one is a mask or a cache, which its module keeps out of checkpoints for its size.
_MAX_BYTES_EACH = 1 << 20
_MAX_BYTES_IN_ALL = 8 << 20
_UNREAD = "?"  # Stands for a number in a tensor, as reading it could wait for a GPU.


class _Buffer(NamedTuple):
    name: str
    module: nn.Module
    attribute: str
    tensor: Tensor


def _buffers(names: Names) -> Iterator[_Buffer]:
    """Yield the buffers that are not persistent, and of a kind that a checkpoint can hold."""
    for prefix, module in names.modules():
        for attribute, tensor in private.non_persistent_buffers(module).items():
            if layout.is_plain(tensor) and tensor.dtype in layout.DTYPE_NAMES:
                yield _Buffer(prefix + attribute, module, attribute, tensor)


def _numbers(module: nn.Module) -> dict[str, Node]:
    """Return a module's numeric attributes, such as the length that it has made a cache for."""
    numbers: dict[str, Node] = {}
    for attribute, value in vars(module).items():
        if type(value) is float or (type(value) is int and abs(value) < 1 << 63):
            numbers[attribute] = value
        elif isinstance(value, Tensor) and value.ndim == 0:
            numbers[attribute] = _UNREAD
    return numbers


def capture(names: Names, table: Table) -> dict[str, Node]:
    """Return nodes for the buffers that fit the limits, the smallest first, and their numbers.

    Call this once the table has the weights, as a buffer that shares their memory is left out.
    """
    small = [buffer for buffer in _buffers(names) if buffer.tensor.nbytes <= _MAX_BYTES_EACH]
    if not small:
        return {}
    weight_storages = set(map(layout.storage_of, table.parts))
    captured: dict[str, Node] = {}
    counted = set()  # Tied buffers count once.
    total_bytes = 0
    for name, module, _, tensor in sorted(small, key=lambda buffer: buffer.tensor.nbytes):
        if tensor.is_meta or views.is_freed(tensor) or layout.storage_of(tensor) in weight_storages:
            continue
        if layout.identity(tensor) not in counted:
            if total_bytes + tensor.nbytes > _MAX_BYTES_IN_ALL:
                continue
            counted.add(layout.identity(tensor))
            total_bytes += tensor.nbytes
        captured[name] = nodes.tensor(table.add(tensor.detach(), name, "extra"))
        for attribute, number in _numbers(module).items():
            captured[f"{name}.{attribute}"] = number
    return captured


def most_bytes(roots: Iterable[nn.Module]) -> int:
    """Return the most that a save takes of these modules' buffers. It needs only their sizes."""
    sizes = {}  # By id.
    for root in roots:
        for module in root.modules():
            for tensor in private.non_persistent_buffers(module).values():
                if tensor.layout is torch.strided and tensor.nbytes <= _MAX_BYTES_EACH:
                    sizes[id(tensor)] = tensor.nbytes
    return min(_MAX_BYTES_IN_ALL, sum(sizes.values()))


def plan(saved: dict[str, Node], load: LoadContext) -> list[Action]:
    """Return the actions that restore the buffers.

    A resume restores them all. Any other load only fills those that `assign` would leave empty.
    """
    if not saved or not (load.resuming or load.assign):
        return []
    renamed = {new_name: node for name, node in saved.items() if (new_name := load.rename(name))}
    actions = []
    to_restore = []
    for buffer in _buffers(load.names):
        row = nodes.tensor_row(renamed.get(buffer.name))
        if row is None or why_unfit(load.loader.info(row), buffer.tensor):
            continue
        if buffer.tensor.is_meta:
            if load.assign:
                assign = partial(setattr, buffer.module, buffer.attribute, load.loader.owned(row))
                actions.append(Action(Phase.WEIGHTS, assign))
        elif load.resuming and layout.storage_of(buffer.tensor) not in load.weights.storages:
            to_restore.append((row, buffer))
    copies = _plan_copies(to_restore, renamed, load)
    return [*actions, Action(Phase.WEIGHTS, partial(load.loader.copy, copies))]


def _plan_copies(
    rows_and_buffers: list[tuple[int, _Buffer]], saved: dict[str, Node], load: LoadContext
) -> list[Copy]:
    """Return the copies into the buffers whose modules' numbers are as saved. Warn of the others.

    Such a buffer may be a cache for a number, which a load does not restore.
    """
    copies = {}  # By the buffer's id.
    kept = []
    for row, buffer in rows_and_buffers:
        attribute = _changed_number(buffer, saved)
        if attribute is None:
            load.loader.need(row, buffer.tensor)
            copies[id(buffer.tensor)] = row, buffer.tensor.detach()
        elif not _has_saved_values(buffer.tensor, row, load):
            kept.append(f"{buffer.name} (see {attribute})")
    if kept:
        load.report.warnings.append(
            "These buffers keep the values that they have, as their modules have other settings "
            f"than when they were saved: {join_first_few(kept)}. After to_empty(), give them "
            "values yourself."
        )
    return list(copies.values())


def _changed_number(buffer: _Buffer, saved: dict[str, Node]) -> str | None:
    """Return the name of a number beside a buffer that is not known to have its saved value."""
    for attribute, number in _numbers(buffer.module).items():
        key = f"{buffer.name}.{attribute}"
        # By their text, so that NaN equals NaN.
        if key in saved and (number == _UNREAD or repr(saved[key]) != repr(number)):
            return attribute
    return None


def _has_saved_values(tensor: Tensor, row: int, load: LoadContext) -> bool:
    saved = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    load.loader.need(row, saved)
    load.loader.copy([(row, saved)])
    return torch.equal(saved, tensor.cpu())
