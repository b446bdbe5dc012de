"""Gather everything that a run needs to continue, without copying or changing any of it."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from mmweights.errors import CheckpointError
from mmweights.format import containers, contents, values
from mmweights.format.manifest import checksum, pack
from mmweights.format.records import Contents, Header, Node, Pretrained
from mmweights.format.values import tensor_row
from mmweights.state import generators, handlers, pretrained, wrappers
from mmweights.state.handlers import loaders, modules, objects, optimizers
from mmweights.state.hidden import buffers, gradients, inner, modes
from mmweights.state.hidden.lineage import Lineage
from mmweights.state.live import Live, optimizer_label
from mmweights.state.modules.capture import capture_weights
from mmweights.state.names import prefix_of
from mmweights.state.optimizers.record import parameters
from mmweights.store.admission import Claim
from mmweights.tensors import classes, codec
from mmweights.tensors.table import ROLES, Table


@dataclass(frozen=True)
class Snapshot:
    """Contents, which share nothing with live values, and the live tensors that they name."""

    contents: Contents
    table: Table
    parameters: set[str] = field(default_factory=set)
    cleared: bool = False  # No parameter has a gradient.
    lineage: Lineage = field(default_factory=Lineage)

    def complete(self, header: Header) -> Header:
        """Return a draft's header with what a GPU may have had yet to work out at the call."""
        metric = None if header.metric is None else float(header.metric)
        return replace(header, metric=metric, cleared=self.cleared)

    def for_request(self) -> dict[str, Any]:
        """Return the fields of a Request by which a run tells this state from any other."""
        shapes = {
            name: None if (row := tensor_row(node)) is None else self.table.entries[row].info.shape
            for name, node in self.contents.weights.items()
            if name in self.parameters or not self.parameters
        }
        lineage = self.lineage
        return {
            "model": checksum(pack(sorted(shapes.items()))),
            "resumable": contents.has_optimizer(self.contents),
            "claim": Claim(contents.held(self.contents), lineage.owned(), lineage.related()),
        }


def of_tree(tree: Any, role_of: Callable[[str], str] | None = None) -> Snapshot:
    """`role_of` takes a tensor's key path."""
    node = codec.encode(tree, "tree", table := Table(), "model")
    if role_of:
        for row in range(len(table.entries)):
            names = (name.removeprefix("tree.") for name in table.names(row))
            table.change(row, role=min(map(role_of, names), key=ROLES.index))
    return Snapshot(Contents(is_tree=True, tree=node), table)


def of_training(live: Live, overlap: bool = False) -> Snapshot:
    table, names = Table(reuse=overlap), live.names
    found = _of_models(live, table)
    found.buffers.update(buffers.capture(names, table))
    for name, optimizer in live.optimizers.items():
        record = optimizers.capture(optimizer, optimizer_label(name), names, table)
        found.optimizers[name] = record | modes.capture(optimizer)
    for key, value in live.objects.items():
        found.objects[key] = _of_object(key, value, live, table)
    found.extra.update(_of_plain(live.plain, live, table))
    pending = gradients.capture(live, table)
    found.gradients.update(pending.nodes)
    # Last, because asking a data loader for its state can draw a seed.
    for key, value in (generators.capture_globals() | generators.capture_devices(names)).items():
        found.rng[key] = codec.encode(value, f"rng.{key}", table, "extra")
    if overlap:
        table.late = _late_rows(found, live)
    parameter_names = {name for own in names.parameters.values() for name in own}
    lineage = Lineage(live.models.values())
    return Snapshot(found, table, parameter_names, pending.cleared, lineage)


def try_out(live: Live) -> Snapshot:
    """Raise what any save of this state would. Unlike a save, this starts no data loader."""
    table = Table()
    snapshot = Snapshot(_of_models(live, table), table)
    uncertain = {key: v for key, v in live.plain.items() if not containers.is_simple(v)}
    _of_plain(uncertain, live, Table())
    for name, optimizer in live.optimizers.items():
        label = optimizer_label(name)
        _if_it_has_state(partial(optimizers.capture, optimizer, label, live.names, Table()))
    for key, value in live.objects.items():
        if loaders.matches(value):
            loaders.require_state(value, f"extra.{key}")
        elif modules.matches(value) or not hasattr(value, "__iter__"):
            _if_it_has_state(partial(_of_object, key, value, live, Table()))
    return snapshot


def has_moved_on(live: Live, saved: Contents) -> bool:
    """Return whether a plain value or an object, such as a scheduler, differs from its record.

    Tensors are not compared. Nor is a place in the data, as a loop may fetch a batch and break.
    """
    now, before = _of_plain(live.plain, live, Table()), dict(saved.extra)
    for key, record in saved.objects.items():
        is_compared = record.get("kind") in objects.KINDS and not record.get("iterable")
        if is_compared and key in live.objects:
            now[key] = _of_object(key, live.objects[key], live, Table())["state"]
            before[key] = record["state"]
    return pack(contents.without(now, "tensor")) != pack(contents.without(before, "tensor"))


def _if_it_has_state(capture: Callable[[], object]) -> None:
    try:
        capture()
    except CheckpointError:
        raise
    except Exception:  # An object that has not run yet may have no state to show.
        return


def _of_models(live: Live, table: Table) -> Contents:
    if layer := modes.merged_adapter(live.names):
        raise values.refuse(
            layer,
            "its adapter is merged into its weight, so a load would apply the adapter twice. "
            "Unmerge it first, as with model.unmerge_adapter().",
        )
    trained = _trained_ids(live)
    lone = pretrained.describe(live.models[""]) if "" in live.models else None
    found = Contents(parts=[part for part in live.models if part], pretrained=lone)
    left_out = pretrained.base_weights(live.models[""]) if live.without_base else set()
    if left_out:
        # An adapter may take in frozen parameters, such as embeddings that were resized.
        whole = lone if lone and left_out.isdisjoint((lone.adapter or {}).values()) else None
        found = replace(found, pretrained=(whole or Pretrained({}))._replace(base_left_out=True))
    for part, tree in live.models.items():
        weights, metadata = capture_weights(
            tree, prefix_of(part), table, "model", trained or None, left_out
        )
        found.weights.update(weights)
        found.metadata.update(metadata)
    return found


def _of_object(key: str, value: Any, live: Live, table: Table) -> dict[str, Node]:
    label, handler = f"extra.{key}", handlers.for_value(value)
    assert handler
    record = handler.capture(value, label, live.names, table)
    if label in live.stepping:
        record |= modes.capture(value)
        if key in live.holders:
            record |= inner.capture(value, label, live, table)
    return record


def _of_plain(plain: dict[str, Any], live: Live, table: Table) -> dict[str, Node]:
    omit = partial(_omit_object, set(map(id, live.objects.values())))
    return {
        key: codec.encode(value, f"extra.{key}", table, "extra", sharded=True, more=omit)
        for key, value in plain.items()
    }


def _omit_object(ids: Container[int], value: Any, path: str) -> tuple[Any, ...] | None:
    """An object within a plain value has a record of its own."""
    if id(value) in ids:
        return values.OMITTED
    if handlers.for_value(value) and not classes.is_allowed(type(value)):
        raise values.refuse(path, "an object cannot be restored in a set, or as a key")
    return None


def _trained_ids(live: Live) -> set[int]:
    """Return the ids of the parameters that the optimizers hold, or hold a master copy of."""
    held = [
        parameter for optimizer in live.stepping.values() for parameter in parameters(optimizer)
    ]
    trained = set(map(id, held))
    outside = {p.shape for p in held if id(p) not in live.names.parameters and not is_lazy(p)}
    if outside:
        named = (p for tree in live.models.values() for p in tree.parameters.values())
        trained.update(id(p) for p in named if not is_lazy(p) and p.shape in outside)
    return trained


def _late_rows(found: Contents, live: Live) -> set[int]:
    """The rows that nothing should change before an optimizer's next step."""
    if not all(map(wrappers.torch_optimizers, live.optimizers.values())):
        return set()  # Its step would not wait.
    named = {n: found.weights.get(n) for own in live.names.parameters.values() for n in own}
    # These are torch's only layers whose forward pass writes to a parameter.
    renormalised = {
        prefix: named.get(f"{prefix}weight")
        for prefix, module in live.names.modules()
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None
    }
    state = {name: optimizers.moments(record) for name, record in found.optimizers.items()}
    return {*contents.rows(named), *contents.rows(state)} - {*contents.rows(renormalised)}
