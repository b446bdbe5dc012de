"""Collect the tensors of a save, and refuse those that cannot be stored."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from operator import eq
from typing import Any, NamedTuple

from torch import Tensor

from mmweights.format.outline import Outline
from mmweights.format.records import MAX_DIMENSIONS, MAX_TENSORS, Contents, Node, Shape, TensorInfo
from mmweights.format.values import how_to_allow, refuse, type_name
from mmweights.ranks import shards
from mmweights.tensors import layout, private
from mmweights.transfer import views

# A tensor with two roles goes in the earlier one's file, so that weights load without the rest.
ROLES = ("model", "extra", "optimizer")


class TableEntry(NamedTuple):
    """All that a save knows of one tensor but its values. It refers to nothing live."""

    info: TensorInfo  # With no shards yet.
    start: Shape  # Where this rank's part begins. For a plain tensor the part is the whole.
    shape: Shape
    strides: Shape
    is_literal: bool
    role: str
    steady: str | None  # "frozen" or "buffer": likely to be the same at the next save.
    is_trained: bool | None  # None for anything but a model's parameter.


Label = tuple[str, str, str | None, bool | None]  # A tensor's name, role, steady and is_trained.


class _Batch(NamedTuple):
    """What `add_all` was given, and what that added to a table."""

    key: object
    signatures: list[tuple[object, ...]]
    nodes: list[Node]
    firsts: list[int]  # Of each new row, the position of its tensor among those given.
    entries: list[TableEntry]
    known: dict[Hashable, int]
    storages: set[int]
    ties: dict[int, tuple[str, ...]]


# The batches of the last two tables that were made with `reuse`, by the row at which each began.
_recent_batches: deque[dict[int, _Batch]] = deque(maxlen=2)


class Table:
    """Tensors by row. With `reuse`, it takes what it can from the tables of earlier saves."""

    def __init__(self, reuse: bool = False) -> None:
        self.reuse = reuse
        self.entries: list[TableEntry] = []
        self.wholes: list[Tensor] = []
        self.parts: list[Tensor] = []  # What this rank holds of each.
        self.late: set[int] = set()  # Nothing should change these before an optimizer's next step.
        self.row_major: set[int] = set()  # These are to be stored so, whatever their strides.
        self.inline_bytes = 0  # Of arrays that the manifest holds itself.
        self._earlier = _recent_batches.copy() if reuse else ()
        self._batches: dict[int, _Batch] = {}
        if reuse:
            _recent_batches.appendleft(self._batches)
        self._known: dict[Hashable, int] = {}  # The row of each identity.
        self._storages: set[int] = set()  # By address.
        self._ties: dict[int, tuple[str, ...]] = {}  # The names of each row that has several.

    def add(
        self,
        tensor: Tensor,
        name: str,
        role: str,
        steady: str | None = None,
        is_trained: bool | None = None,
    ) -> int:
        """Return a tensor's row, which tied tensors share."""
        part, start = _checked(tensor, name)
        row = self._known.setdefault(layout.identity(tensor), len(self.entries))
        if row < len(self.entries):
            self._ties[row] = (*self.names(row), name)
            self.change(row, role=min(self.entries[row].role, role, key=ROLES.index))
            if is_trained or self.entries[row].is_trained is None:
                self.change(row, is_trained=is_trained)
            return row
        if row >= MAX_TENSORS:
            raise refuse(name, f"a checkpoint holds at most {MAX_TENSORS:,} tensors")
        device, dtype, shape = part.device, layout.DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
        kind, index = ("cpu", None) if part.is_cpu else (device.type, device.index)
        info = TensorInfo(name, dtype, shape, (), kind, index)
        own = shape if part is tensor else tuple(part.shape)
        is_literal = views.is_literal(part)
        self.entries.append(
            TableEntry(info, start, own, part.stride(), is_literal, role, steady, is_trained)
        )
        self.wholes.append(tensor)
        self.parts.append(part)
        self._storages.add(part.untyped_storage().data_ptr())
        return row

    def add_all(
        self, tensors: Sequence[Tensor], labels: Iterable[Label], key: object
    ) -> list[Node]:
        """Add strided tensors that are of no subclass, and return a node for each.

        If they are as they were at an earlier save, that save's entries are used again. `key`
        stands for the labels in that comparison, so it must differ whenever they do.
        """
        start = len(self.entries)
        for batches in self._earlier:
            batch = batches.get(start)
            if batch and batch.key == key and self._fits(batch, tensors):
                self._batches[start] = batch
                self._add_again(batch, tensors)
                return batch.nodes
        rows = [self.add(tensor, *label) for tensor, label in zip(tensors, labels)]
        nodes = [("tensor", row) for row in rows]
        # A tensor that is tied to an earlier row may have changed that row's entry.
        if self.reuse and rows and min(rows) == start:
            self._remember(key, tensors, nodes)
        return nodes

    def _fits(self, batch: _Batch, tensors: Sequence[Tensor]) -> bool:
        return (
            len(tensors) == len(batch.signatures)
            and all(map(eq, map(_signature, tensors), batch.signatures))
            and batch.known.keys().isdisjoint(self._known.keys())
        )

    def _add_again(self, batch: _Batch, tensors: Sequence[Tensor]) -> None:
        own = [tensors[first] for first in batch.firsts]
        self.entries += batch.entries
        self.wholes += own
        self.parts += own
        self._known.update(batch.known)
        self._storages.update(batch.storages)
        self._ties.update(batch.ties)

    def _remember(self, key: object, tensors: Sequence[Tensor], nodes: list[Node]) -> None:
        """Note the batch that has just been added, for a later table to reuse."""
        start = nodes[0][1]
        rows = range(start, len(self.entries))
        known = dict(islice(reversed(self._known.items()), len(rows)))
        ties = {row: self._ties[row] for row in rows if row in self._ties}
        # An identity that is a bare id() means nothing at the next save.
        if any(type(identity) is int and row in ties for identity, row in known.items()):
            return
        first_of = {row: position for position, (_, row) in reversed([*enumerate(nodes)])}
        # Equal fields share one object, so that comparing them stays within the CPU's cache.
        shared: dict[object, object] = {}
        self._batches[start] = _Batch(
            key=key,
            signatures=[tuple(map(shared.setdefault, s, s)) for s in map(_signature, tensors)],
            nodes=nodes,
            firsts=[first_of[row] for row in rows],
            entries=self.entries[start:],
            known={identity: row for identity, row in known.items() if type(identity) is not int},
            storages={part.untyped_storage().data_ptr() for part in self.parts[start:]},
            ties=ties,
        )

    def may_overlap(self) -> bool:
        """Return whether any two rows lie in one storage."""
        return len(self._storages) < len(self.entries)

    def change(self, row: int, **fields: Any) -> None:
        self.entries[row] = self.entries[row]._replace(**fields)

    def release(self) -> None:
        """Let go of the tensors, before a background thread starts.

        Torch gives up the GIL for each one that it frees, and that thread would take it each time.
        """
        self.wholes.clear()
        self.parts.clear()

    def names(self, row: int) -> tuple[str, ...]:
        return self._ties.get(row) or (self.entries[row].info.name,)

    def outline(self, contents: Contents) -> Outline:
        ties = [list(self._ties[row]) for row in sorted(self._ties)]
        return Outline(contents, [entry.info for entry in self.entries], ties)


def _signature(tensor: Tensor) -> tuple[object, ...]:
    """Return all that `add` looks at in a tensor. One that is replaced or resized shows in it."""
    return (
        tensor.data_ptr(),
        tensor.storage_offset(),
        tensor.untyped_storage().nbytes(),
        tensor.device,
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.is_conj(),
        tensor.is_neg(),
    )


def _checked(tensor: Any, name: str) -> tuple[Tensor, Shape]:
    """Return the local part of a tensor that a plain copy of its memory would store faithfully."""
    if reason := shards.why_unsaveable(tensor):
        raise refuse(name, reason)
    local, start = shards.local_part(tensor)
    if not private.is_ordinary(type(local)):
        problem = f"the tensor subclass {type_name(local)} would come back as a plain tensor"
        if local is tensor and private.holds_its_values(type(local)):
            problem += f". If you trust it, {how_to_allow(type(local).__name__)}."
        raise refuse(name, problem)
    if local.is_meta:
        raise refuse(name, "it is on the meta device, and has no values")
    if not layout.is_strided(local):
        raise refuse(name, "nested and MKL-DNN tensors are not supported")
    if local.dtype not in layout.DTYPE_NAMES or local.ndim > MAX_DIMENSIONS:
        raise refuse(name, f"a {local.ndim}-dimensional tensor of {local.dtype} is not supported")
    if views.is_freed(local):
        raise refuse(name, "its storage has been freed")
    return local, start
