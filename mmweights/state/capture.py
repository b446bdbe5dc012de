"""Gather everything that a run needs to continue, without copying or changing any of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmweights.format.manifest import checksum, pack
from mmweights.format.records import Node
from mmweights.format.values import tensor_index
from mmweights.state import modules, names, objects, optimizers, overlap, rng
from mmweights.tensors import codec
from mmweights.tensors.table import Table


@dataclass(frozen=True)
class Snapshot:
    """A state tree, which shares nothing with live values, and the live tensors that it names."""

    state: dict[str, Any]
    table: Table
    parameters: set[str] = field(default_factory=set)
    late: set[int] = field(default_factory=set)  # Rows that may be copied after the call.

    def fingerprint(self) -> int:
        """Tells one model from another, by the names and shapes of the weights."""
        rows = self.table.rows
        shapes = {
            name: None if (index := tensor_index(node)) is None else rows[index].entry.shape
            for name, node in self.state["weights"].items()
            if name in self.parameters or not self.parameters
        }
        return checksum(pack(sorted(shapes.items())))


def of_tree(tree: Any) -> Snapshot:
    table = Table()
    return Snapshot({"tree": codec.encode(tree, "tree", table, "model")}, table)


def optimizer_label(name: str) -> str:
    return f"optimizer.{name}" if name else "optimizer"


def all_models(models: Mapping[str, names.Tree], found: Mapping[str, Any]) -> dict[str, names.Tree]:
    """The models, then the modules in `extra`, each under the prefix that names its tensors."""
    inside = {key: value for key, value in found.items() if objects.kind_of(value) == "module"}
    return {**models, **{f"extra.{key}": names.Tree(module) for key, module in inside.items()}}


def of_training(
    model: Any, opt: Any, extra: Mapping[str, Any] | None, overlapped: bool = False
) -> Snapshot:
    table, models, opts = Table(), names.trees(model), names.named(opt, "opt")
    plain, found = objects.split(extra)
    every = all_models(models, found)
    stepping = [*opts.values(), *(o for o in found.values() if objects.kind_of(o) == "optimizer")]
    trained = {id(p) for o in stepping for p in optimizers.parameters(optimizers.inner(o))}
    known = names.parameter_names(every)

    weights: dict[str, Node] = {}
    metadata: dict[str, Node] = {}
    for part, tree in models.items():
        own, versions = modules.capture(
            tree, names.prefix_of(part), table, "model", trained or None
        )
        weights.update(own)
        metadata.update(versions)

    def capture_object(value: Any, label: str) -> Node:
        if (kind := objects.kind_of(value)) == "optimizer":
            return {**optimizers.capture(value, label, known, table), "kind": kind}
        if kind != "module":
            return objects.capture(value, label, table)
        own, versions = modules.capture(every[label], f"{label}.", table, "extra", None)
        return {"class": type(value).__name__, "kind": kind, "state": own, "metadata": versions}

    state = {
        "parts": [part for part in models if part],
        "weights": weights,
        "metadata": metadata,
        "optimizers": {
            n: optimizers.capture(o, optimizer_label(n), known, table) for n, o in opts.items()
        },
        "objects": {key: capture_object(value, f"extra.{key}") for key, value in found.items()},
        "extra": {k: codec.encode(v, f"extra.{k}", table, "extra") for k, v in plain.items()},
        # Last, because asking a data loader for its state can draw a seed.
        "rng": {k: codec.encode(v, f"rng.{k}", table, "extra") for k, v in rng.capture().items()},
    }
    late = overlap.late_rows(state, models, opts.values()) if overlapped else set()
    return Snapshot(state, table, {name for aliases in known.values() for name in aliases}, late)
