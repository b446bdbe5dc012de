"""Small buffers that are not persistent. After to_empty(), nothing else gives them values."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from mmweights.errors import join_first_few
from mmweights.format.records import Node
from mmweights.format.values import tensor_row
from mmweights.state import private
from mmweights.state.modules.load import difference
from mmweights.state.names import Names
from mmweights.state.plan import Load, Phase, Step
from mmweights.tensors import layout
from mmweights.tensors.table import Table
from mmweights.transfer import views

# A larger one is a mask or a cache, which its module keeps out of checkpoints for its size.
_LARGEST, _TOTAL = 1 << 20, 8 << 20
_UNREAD = "?"  # Stands for a number in a tensor, as reading it could wait for a GPU.


def _buffers(names: Names) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Yield each one's name, its module, its name there, and itself."""
    for prefix, module in names.modules():
        for leaf, buffer in private.passing_buffers(module).items():
            if layout.is_plain(buffer) and buffer.dtype in layout.DTYPE_NAMES:
                yield prefix + leaf, module, leaf, buffer


def _numbers(module: nn.Module) -> dict[str, Node]:
    """Return a module's numeric attributes, such as the length that it has made a cache for."""
    found: dict[str, Node] = {}
    for name, value in vars(module).items():
        if type(value) is float or (type(value) is int and abs(value) < 1 << 63):
            found[name] = value
        elif isinstance(value, Tensor) and value.ndim == 0:
            found[name] = _UNREAD
    return found


def _changed_number(name: str, module: nn.Module, saved: dict[str, Node]) -> str | None:
    """Return the name of a number beside a buffer that is not known to have its saved value."""
    for attribute, value in _numbers(module).items():
        key = f"{name}.{attribute}"
        if key in saved and (value == _UNREAD or repr(saved[key]) != repr(value)):
            return attribute
    return None


def capture(names: Names, table: Table) -> dict[str, Node]:
    """Call this once the table has the weights. The smallest are taken first."""
    found = [(n, module, b) for n, module, _, b in _buffers(names) if b.nbytes <= _LARGEST]
    if not found:
        return {}
    weights = set(map(layout.storage_of, table.parts))
    nodes: dict[str, Node] = {}
    taken, total = set(), 0
    for name, module, buffer in sorted(found, key=lambda entry: entry[2].nbytes):
        if buffer.is_meta or views.is_freed(buffer) or layout.storage_of(buffer) in weights:
            continue
        if layout.identity(buffer) not in taken:
            if total + buffer.nbytes > _TOTAL:
                continue
            taken.add(layout.identity(buffer))
            total += buffer.nbytes
        nodes[name] = "tensor", table.add(buffer.detach(), name, "extra")
        nodes.update({f"{name}.{key}": number for key, number in _numbers(module).items()})
    return nodes


def most_bytes(roots: Iterable[nn.Module]) -> int:
    """Return the most that a save takes of these modules' buffers. It needs only their sizes."""
    modules = (module for root in roots for module in root.modules())
    held = (buffer for module in modules for buffer in private.passing_buffers(module).values())
    sizes = {id(buffer): buffer.nbytes for buffer in held if buffer.layout is torch.strided}
    return min(_TOTAL, sum(size for size in sizes.values() if size <= _LARGEST))


def plan(saved: dict[str, Node], load: Load) -> list[Step]:
    """A resume restores them. Any other load only fills those that `assign` would leave empty."""
    if not (saved and (load.resuming or load.assign)):
        return []
    renamed = {new: node for name, node in saved.items() if (new := load.rename(name))}
    weights = {layout.storage_of(tensor) for *_, tensor in load.weights.matched}
    copies, steps, kept = {}, [], []
    for name, module, leaf, buffer in _buffers(load.names):
        row = tensor_row(renamed.get(name))
        if row is None or difference(load.loader.info(row), buffer):
            continue
        if buffer.is_meta and load.assign:
            steps.append(partial(setattr, module, leaf, load.loader.owned(row)))
        elif load.resuming and not buffer.is_meta and layout.storage_of(buffer) not in weights:
            if attribute := _changed_number(name, module, renamed):
                # The buffer may be a cache for that number, which a load does not restore.
                if not _has_saved_values(buffer, row, load):
                    kept.append(f"{name} (see {attribute})")
            else:
                load.loader.need(row, buffer)
                copies[id(buffer)] = row, buffer.detach()
    if kept:
        load.report.warnings.append(
            f"These buffers keep the values that they have, as their modules have other settings "
            f"than when they were saved: {join_first_few(kept)}. After to_empty(), give them "
            "values yourself."
        )
    steps.append(partial(load.loader.copy, [*copies.values()]))
    return [Step(Phase.WEIGHTS, step) for step in steps]


def _has_saved_values(buffer: Tensor, row: int, load: Load) -> bool:
    saved = torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu")
    load.loader.need(row, saved)
    load.loader.copy([(row, saved)])
    return torch.equal(saved, buffer.cpu())
