"""Gather everything that a run needs to continue, without copying or changing any of it."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from mmweights.errors import CheckpointError
from mmweights.format import containers, contents, nodes, values
from mmweights.format.manifest import checksum, pack
from mmweights.format.records import Contents, Header, Node, Pretrained, Shape
from mmweights.state import generators, handlers, pretrained, wrappers
from mmweights.state.handlers import loaders, objects
from mmweights.state.hidden import buffers, gradients, inner, modes
from mmweights.state.hidden.lineage import Lineage
from mmweights.state.live import Live, object_label, optimizer_label
from mmweights.state.modules.capture import capture_module
from mmweights.state.names import prefix_of
from mmweights.state.optimizers.capture import capture_optimizer
from mmweights.state.optimizers.record import parameters, per_parameter_state
from mmweights.store.request import Provenance
from mmweights.tensors import classes, codec
from mmweights.tensors.table import ROLES, Table


@dataclass(frozen=True)
class Snapshot:
    """Contents, which share nothing with live values, and the live tensors that they name."""

    contents: Contents
    table: Table
    parameters: set[str] = field(default_factory=set)  # Their names.
    cleared: bool = False  # No parameter has a gradient.
    lineage: Lineage = field(default_factory=Lineage)

    def complete(self, header: Header) -> Header:
        """Return a draft's header with what a GPU may have had yet to work out at the call."""
        metric = None if header.metric is None else float(header.metric)
        return replace(header, metric=metric, cleared=self.cleared)

    def provenance(self) -> Provenance:
        """Return what a run needs in order to tell this state from any other."""
        model = None
        if not self.contents.converted:  # Another format does not say what is a parameter.
            model = checksum(pack(sorted(self._parameter_shapes().items())))
        return Provenance(
            holds=contents.held(self.contents),
            owned=self.lineage.owned(),
            related=self.lineage.related(),
            model=model,
            resumable=contents.has_optimizer(self.contents),
        )

    def _parameter_shapes(self) -> dict[str, Shape | None]:
        """Return each parameter's shape by name, or each weight's if there are no parameters."""
        shapes = {}
        for name, node in self.contents.weights.items():
            if name in self.parameters or not self.parameters:
                row = nodes.tensor_row(node)
                shapes[name] = None if row is None else self.table.entries[row].info.shape
        return shapes


def of_tree(tree: Any, role_of: Callable[[str], str] | None = None) -> Snapshot:
    """Return the snapshot of any nested value. `role_of` gives a tensor's role by its key path."""
    table = Table()
    node = codec.encode(tree, "tree", table, "model")
    if role_of:
        for row in range(len(table.entries)):
            roles = (role_of(name.removeprefix("tree.")) for name in table.names(row))
            table.change(row, role=min(roles, key=ROLES.index))
    return Snapshot(Contents(is_tree=True, tree=node), table)


def of_training(live: Live, overlap: bool = False) -> Snapshot:
    """Return the snapshot of a run. `overlap` says that training goes on while it is written."""
    table = Table(reuse=overlap)
    captured = _capture_models(live, table)
    captured.buffers.update(buffers.capture(live.names, table))
    for name, optimizer in live.optimizers.items():
        record = capture_optimizer(optimizer, optimizer_label(name), live.names, table)
        captured.optimizers[name] = record | modes.capture(optimizer)
    for key in live.objects:
        captured.objects[key] = _capture_object(key, live, table)
    captured.extra.update(_capture_plain(live.plain, live, table))
    captured.info.update(_capture_info(live, table))
    accumulated = gradients.capture(live, table)
    captured.gradients.update(accumulated.nodes)
    # Last, because asking a data loader for its state can draw a seed.
    captured.rng.update(_capture_generators(live, table))
    if overlap:
        table.late = _late_rows(captured, live)
    lineage = Lineage(live.models.values())
    return Snapshot(captured, table, live.names.parameter_names(), accumulated.cleared, lineage)


def try_out(live: Live) -> Snapshot:
    """Raise what any save of this state would, and return a snapshot of the models alone.

    Unlike a save, this starts no data loader.
    """
    table = Table()
    snapshot = Snapshot(_capture_models(live, table), table)
    doubtful = {key: value for key, value in live.plain.items() if not containers.is_simple(value)}
    _capture_plain(doubtful, live, Table())
    _capture_info(live, Table())
    for name, optimizer in live.optimizers.items():
        label = optimizer_label(name)
        _raise_only_refusals(partial(capture_optimizer, optimizer, label, live.names, Table()))
    for key, value in live.objects.items():
        if loaders.matches(value):
            loaders.require_state(value, object_label(key))
        elif isinstance(value, nn.Module) or not objects.is_iterable(value):
            _raise_only_refusals(partial(_capture_object, key, live, Table()))
    return snapshot


def _raise_only_refusals(capture: Callable[[], object]) -> None:
    try:
        capture()
    except CheckpointError:
        raise
    except Exception:  # An object that has not run yet may have no state to show.
        return


def has_moved_on(live: Live, saved: Contents) -> bool:
    """Return whether a plain value or an object, such as a scheduler, differs from its record.

    Tensors are not compared. Nor is a place in the data, as a loop may fetch a batch and break.
    """
    now = _capture_plain(live.plain, live, Table())
    before = dict(saved.extra)
    for key, record in saved.objects.items():
        is_compared = record.get("kind") in objects.KINDS and not record.get("iterable")
        if is_compared and key in live.objects:
            now[key] = _capture_object(key, live, Table())["state"]
            before[key] = record["state"]
    return pack(nodes.without(now, "tensor")) != pack(nodes.without(before, "tensor"))


def _capture_models(live: Live, table: Table) -> Contents:
    """Return contents that have the models, and as yet nothing else."""
    if layer := modes.merged_adapter(live.names):
        raise values.refuse(
            layer,
            "its adapter is merged into its weight, so a load would apply the adapter twice. "
            "Unmerge it first, as with model.unmerge_adapter().",
        )
    trained = _trained_ids(live) or None
    described = pretrained.describe(live.models[""]) if "" in live.models else None
    left_out: set[str] = set()
    if live.without_base:
        described = (described or Pretrained(files={}))._replace(base_left_out=True)
        # An adapter may take in frozen parameters, such as embeddings with rows for new tokens.
        left_out = pretrained.base_weights(live.models[""]) - {*(described.adapter or {}).values()}
    parts = [part for part in live.models if part]
    captured = Contents(parts=parts, pretrained=described)
    for part, tree in live.models.items():
        saved = capture_module(tree, prefix_of(part), table, "model", trained, left_out)
        captured.weights.update(saved.weights)
        captured.metadata.update(saved.metadata)
    return captured


def _trained_ids(live: Live) -> set[int]:
    """Return the ids of the parameters that the optimizers hold, or hold a master copy of."""
    optimized = [
        parameter for optimizer in live.stepping.values() for parameter in parameters(optimizer)
    ]
    trained = set(map(id, optimized))
    # Nothing says which parameter a master copy is of, so each of its shape counts.
    in_models = live.names.parameters
    outside = (parameter for parameter in optimized if id(parameter) not in in_models)
    master_shapes = {parameter.shape for parameter in outside if not is_lazy(parameter)}
    if master_shapes:
        for tree in live.models.values():
            for parameter in tree.parameters.values():
                if not is_lazy(parameter) and parameter.shape in master_shapes:
                    trained.add(id(parameter))
    return trained


def _capture_object(key: str, live: Live, table: Table) -> dict[str, Node]:
    value = live.objects[key]
    label = object_label(key)
    record = handlers.for_object(value).capture(value, label, live.names, table)
    if label in live.stepping:
        record |= modes.capture(value)
        if key in live.holders:
            record |= inner.capture(value, label, live, table)
    return record


def _capture_plain(plain: dict[str, Any], live: Live, table: Table) -> dict[str, Node]:
    omit = partial(_omit_object, set(map(id, live.objects.values())))
    return {
        key: codec.encode(value, object_label(key), table, "extra", sharded=True, more=omit)
        for key, value in plain.items()
    }


def _capture_info(live: Live, table: Table) -> dict[str, Node]:
    return {
        key: codec.encode(value, f"info.{key}", table, "extra", more=_refuse_object)
        for key, value in live.info.items()
    }


def _refuse_object(value: Any, path: str) -> None:
    if handlers.for_value(value):
        raise values.refuse(path, "info takes plain values. Pass an object with state in extra")


def _omit_object(object_ids: Container[int], value: Any, path: str) -> values.Parts | None:
    """Leave an object out of the plain value that holds it, as it has a record of its own."""
    if id(value) in object_ids:
        return values.OMITTED
    if isinstance(value, DataLoader):
        loaders.require_state(value, path)
    if handlers.for_value(value) and not classes.is_allowed(type(value)):
        raise values.refuse(path, "an object cannot be restored in a set, or as a key")
    return None


def _capture_generators(live: Live, table: Table) -> dict[str, Node]:
    states = generators.capture_globals() | generators.capture_devices(live.names)
    return {key: codec.encode(state, f"rng.{key}", table, "extra") for key, state in states.items()}


def _late_rows(captured: Contents, live: Live) -> set[int]:
    """Return the rows that nothing should change before an optimizer's next step."""
    if not all(map(wrappers.torch_optimizers, live.optimizers.values())):
        return set()  # The step of such an optimizer would not wait for the save.
    weights = {name: captured.weights.get(name) for name in live.names.parameter_names()}
    state = {name: per_parameter_state(record) for name, record in captured.optimizers.items()}
    # These are torch's only layers whose forward pass writes to a parameter.
    renormalised = {
        prefix: weights.get(f"{prefix}weight")
        for prefix, module in live.names.modules()
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None
    }
    return {*nodes.rows(weights), *nodes.rows(state)} - set(nodes.rows(renormalised))
