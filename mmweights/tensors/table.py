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


# The arguments of `Table.add` after the tensor: name, role, steady and is_trained. It is a plain
# tuple because a save makes one for every tensor while training waits.
Label = tuple[str, str, str | None, bool | None]


class _Batch(NamedTuple):
    """What one call of `add_all` was given, and what that added to its table."""

    key: object
    signatures: list[tuple[object, ...]]  # Of each tensor that was given.
    nodes: list[Node]  # For each tensor that was given.
    positions: list[int]  # For each new row, where its tensor first came among those given.
    entries: list[TableEntry]
    row_of_identity: dict[Hashable, int]
    storage_addresses: set[int]
    tied_names: dict[int, tuple[str, ...]]


# The batches of the last two tables that were made with `reuse`, by the row at which each began.
_recent_batches: deque[dict[int, _Batch]] = deque(maxlen=2)


class Table:
    """The tensors of one save, each in a numbered row. Tied tensors share a row.

    With `reuse`, it takes what it can from the tables of the last two saves. That spares an
    overlapped save most of its work for each tensor.
    """

    def __init__(self, reuse: bool = False) -> None:
        self.reuse = reuse
        # These three have an item for each row.
        self.entries: list[TableEntry] = []
        self.wholes: list[Tensor] = []  # As they were given, so some may be DTensors.
        self.parts: list[Tensor] = []  # What this rank holds of each.

        self.late: set[int] = set()  # Nothing should change these before an optimizer's next step.
        self.row_major: set[int] = set()  # These are to be stored so, whatever their strides.
        self.inline_bytes = 0  # Of arrays that the manifest holds itself.
        self._row_of_identity: dict[Hashable, int] = {}  # See `layout.identity`.
        self._storage_addresses: set[int] = set()
        self._tied_names: dict[int, tuple[str, ...]] = {}  # For each row that has several.
        self._batches: dict[int, _Batch] = {}  # By the row at which each began.
        self._earlier_batches = _recent_batches.copy() if reuse else ()
        if reuse:
            _recent_batches.appendleft(self._batches)

    def add(
        self,
        tensor: Tensor,
        name: str,
        role: str,
        steady: str | None = None,
        is_trained: bool | None = None,
    ) -> int:
        """Add a tensor, unless it is tied to one that is there, and return its row."""
        part, start = _checked(tensor, name)
        row = self._row_of_identity.setdefault(layout.identity(tensor), len(self.entries))
        if row < len(self.entries):
            self._add_tie(row, name, role, is_trained)
            return row
        if row >= MAX_TENSORS:
            raise refuse(name, f"a checkpoint holds at most {MAX_TENSORS:,} tensors")
        shape = tuple(tensor.shape)
        dtype = layout.DTYPE_NAMES[tensor.dtype]
        if part.is_cpu:
            info = TensorInfo(name, dtype, shape, (), "cpu", None)
        else:
            device = part.device
            info = TensorInfo(name, dtype, shape, (), device.type, device.index)
        part_shape = shape if part is tensor else tuple(part.shape)
        is_literal = views.is_literal(part)
        self.entries.append(
            TableEntry(info, start, part_shape, part.stride(), is_literal, role, steady, is_trained)
        )
        self.wholes.append(tensor)
        self.parts.append(part)
        self._storage_addresses.add(part.untyped_storage().data_ptr())
        return row

    def _add_tie(self, row: int, name: str, role: str, is_trained: bool | None) -> None:
        """Give a row another name. It takes the earlier role, and is trained if either use is."""
        entry = self.entries[row]
        self._tied_names[row] = (*self.names(row), name)
        self.change(row, role=min(entry.role, role, key=ROLES.index))
        if is_trained or entry.is_trained is None:
            self.change(row, is_trained=is_trained)

    def add_all(
        self, tensors: Sequence[Tensor], labels: Iterable[Label], key: object
    ) -> list[Node]:
        """Add strided tensors that are of no subclass, and return a node for each.

        If they are as they were at an earlier save, that save's entries are used again. `key`
        stands for the labels in that comparison, so it must differ whenever they do.
        """
        first_row = len(self.entries)
        for batches in self._earlier_batches:
            batch = batches.get(first_row)
            if batch and batch.key == key and self._can_repeat(batch, tensors):
                self._batches[first_row] = batch
                self._repeat(batch, tensors)
                return batch.nodes
        rows = [self.add(tensor, *label) for tensor, label in zip(tensors, labels)]
        nodes = [("tensor", row) for row in rows]
        # A tensor that is tied to an earlier row may have changed that row's entry.
        if self.reuse and rows and min(rows) == first_row:
            self._remember_batch(key, tensors, rows, nodes)
        return nodes

    def _can_repeat(self, batch: _Batch, tensors: Sequence[Tensor]) -> bool:
        """Return whether tensors are as they were in a batch, and are tied to no earlier row."""
        return (
            len(tensors) == len(batch.signatures)
            and all(map(eq, map(_signature, tensors), batch.signatures))
            and batch.row_of_identity.keys().isdisjoint(self._row_of_identity.keys())
        )

    def _repeat(self, batch: _Batch, tensors: Sequence[Tensor]) -> None:
        """Add tensors with the entries that an earlier save made for them."""
        one_for_each_row = [tensors[position] for position in batch.positions]
        self.entries += batch.entries
        self.wholes += one_for_each_row
        self.parts += one_for_each_row
        self._row_of_identity.update(batch.row_of_identity)
        self._storage_addresses.update(batch.storage_addresses)
        self._tied_names.update(batch.tied_names)

    def _remember_batch(
        self, key: object, tensors: Sequence[Tensor], rows: list[int], nodes: list[Node]
    ) -> None:
        """Note the tensors that have just been given these rows, for a later table to reuse."""
        first_row = rows[0]
        new_rows = range(first_row, len(self.entries))
        tied_names = {row: self._tied_names[row] for row in new_rows if row in self._tied_names}
        row_of_identity = {}
        # Each new row added one identity, so theirs are the last.
        for identity, row in islice(reversed(self._row_of_identity.items()), len(new_rows)):
            if type(identity) is not int:
                row_of_identity[identity] = row
            elif row in tied_names:
                return  # The tie rests on a bare id(), which means nothing at the next save.
        first_position: dict[int, int] = {}
        for position, row in enumerate(rows):
            first_position.setdefault(row, position)
        new_parts = self.parts[first_row:]
        self._batches[first_row] = _Batch(
            key=key,
            signatures=_compact_signatures(tensors),
            nodes=nodes,
            positions=[first_position[row] for row in new_rows],
            entries=self.entries[first_row:],
            row_of_identity=row_of_identity,
            storage_addresses={part.untyped_storage().data_ptr() for part in new_parts},
            tied_names=tied_names,
        )

    def may_overlap(self) -> bool:
        """Return whether any two rows lie in one storage."""
        return len(self._storage_addresses) < len(self.entries)

    def change(self, row: int, **fields: Any) -> None:
        """Replace some fields of a row's entry."""
        self.entries[row] = self.entries[row]._replace(**fields)

    def release(self) -> None:
        """Let go of the tensors, before a background thread starts.

        Torch gives up the GIL for each one that it frees, and that thread would take it each time.
        """
        self.wholes.clear()
        self.parts.clear()

    def names(self, row: int) -> tuple[str, ...]:
        """Return all the names under which a row's tensor was added."""
        return self._tied_names.get(row) or (self.entries[row].info.name,)

    def outline(self, contents: Contents) -> Outline:
        """Return all of the manifest that is known before the tensors have places in files."""
        ties = [list(self._tied_names[row]) for row in sorted(self._tied_names)]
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


def _compact_signatures(tensors: Sequence[Tensor]) -> list[tuple[object, ...]]:
    """Return the tensors' signatures, with one object for all fields that are equal.

    Comparing with them then stays within the CPU's cache.
    """
    shared: dict[object, object] = {}
    signatures = []
    for tensor in tensors:
        fields = _signature(tensor)
        signatures.append(tuple(map(shared.setdefault, fields, fields)))
    return signatures


def _checked(tensor: Any, name: str) -> tuple[Tensor, Shape]:
    """Return this rank's part of a tensor, and where in the whole it starts.

    Raise if a plain copy of its memory would not store it faithfully.
    """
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
