"""Turn state_dicts into a snapshot, with no live objects, as another format has them."""

from typing import Any

from torch import nn

from mmweights.errors import CheckpointError
from mmweights.format.records import Contents, Node
from mmweights.state import wrappers
from mmweights.state.capture import Snapshot
from mmweights.state.live import optimizer_label
from mmweights.state.optimizers import capture as optimizers
from mmweights.tensors import codec
from mmweights.tensors.table import Table

LABELS = "safetensors_metadata"  # The key in `extra` of a converted file's labels.


def of_decoded(given: Contents) -> Snapshot:
    """From state_dicts, with no live objects, as another format has them."""
    table, bare = Table(), wrappers.bare_name

    def weight(name: str, value: Any) -> Node:
        return codec.encode(
            value.detach() if type(value) is nn.Parameter else value, name, table, "model"
        )

    def optimizer(name: str, whole: dict[str, Any]) -> Node:
        def encode(value: Any, path: str) -> Node:
            return codec.encode(value, path, table, "optimizer")

        rest = {key: value for key, value in whole.items() if key not in ("state", "param_groups")}
        label, groups, state = optimizer_label(name), whole["param_groups"], whole["state"]
        return optimizers.describe("", label, None, [], groups, state, rest, table, encode, ())

    weights = {bare(name): weight(bare(name), value) for name, value in given.weights.items()}
    if len(weights) < len(given.weights):
        raise CheckpointError("some weights have the same name but for torch.compile's prefix")
    # Every version is kept, even 1: in a converted checkpoint, none at all means unknown.
    versions = {f"{bare(name)}.".lstrip("."): v for name, v in given.metadata.items()}
    extra = {**given.extra, **({LABELS: given.labels} if given.labels else {})}
    found = Contents(
        weights,
        {name: weight(f"{name}_metadata", v) for name, v in versions.items()},
        {name: optimizer(name, whole) for name, whole in given.optimizers.items()},
        extra={key: codec.encode(v, f"extra.{key}", table, "extra") for key, v in extra.items()},
        parts=given.parts,
        converted=True,
    )
    return Snapshot(found, table)
