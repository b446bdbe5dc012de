"""Turn the state_dicts of another format into a snapshot, with no live objects."""

from collections.abc import Container
from typing import Any

from torch import nn

from mmweights.errors import CheckpointError
from mmweights.format.records import Contents, Node
from mmweights.state import capture
from mmweights.state.capture import Snapshot
from mmweights.state.decode import LABELS_KEY, Decoded
from mmweights.state.live import object_label, optimizer_label
from mmweights.state.optimizers import capture as optimizers
from mmweights.state.optimizers.record import other_items
from mmweights.state.wrappers import bare_name
from mmweights.tensors import codec
from mmweights.tensors.table import Table


def of_decoded(decoded: Decoded) -> Snapshot:
    """Return the snapshot of decoded contents, marked as converted unless they are a tree."""
    if decoded.is_tree:
        return capture.of_tree(decoded.tree)
    table = Table()
    weights = _encode_weights(decoded.weights, table)
    metadata = _encode_metadata(decoded.metadata, table)
    records = {}
    for name, state_dict in decoded.optimizers.items():
        names = _parameter_names(state_dict, weights, decoded.parts)
        records[name] = _encode_optimizer(name, state_dict, names, table)
    contents = Contents(
        weights=weights,
        metadata=metadata,
        optimizers=records,
        extra=_encode_extra(decoded, table),
        rng={key: codec.encode(state, key, table, "extra") for key, state in decoded.rng.items()},
        info={
            key: codec.encode(value, f"info.{key}", table, "extra")
            for key, value in decoded.info.items()
        },
        parts=decoded.parts,
        converted=True,
    )
    return Snapshot(contents, table)


def _encode_weights(weights: dict[str, Any], table: Table) -> dict[str, Node]:
    encoded = {}
    for saved_name, value in weights.items():
        name = bare_name(saved_name)
        if name in encoded:
            raise CheckpointError("some weights have the same name but for torch.compile's prefix")
        data = value.detach() if type(value) is nn.Parameter else value
        encoded[name] = codec.encode(data, name, table, "model")
    return encoded


def _encode_metadata(metadata: dict[str, Any], table: Table) -> dict[str, Node]:
    """Return each layer's version by the prefix of its weights.

    Every version is kept, even 1: in a converted checkpoint, none at all means unknown.
    """
    encoded = {}
    for layer, version in metadata.items():
        prefix = f"{bare_name(layer)}.".lstrip(".")
        encoded[prefix] = codec.encode(version, f"{prefix}_metadata", table, "model")
    return encoded


def _parameter_names(
    state_dict: dict[str, Any], weights: Container[str], parts: list[str]
) -> list[str] | None:
    """Return the weights that an optimizer's state is of, if its keys are names, as in DCP."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    if not all(type(key) is str for key in keys):
        return None
    names = list(map(bare_name, keys))
    prefixes = ["", *(f"{part}." for part in parts)]
    fitting = [prefix for prefix in prefixes if all(prefix + name in weights for name in names)]
    return [fitting[0] + name for name in names] if len(fitting) == 1 and names else None


def _encode_optimizer(
    name: str, state_dict: dict[str, Any], names: list[str] | None, table: Table
) -> dict[str, Node]:
    """Return the record of a state_dict, which does not name its class."""

    def encode(value: Any, path: str) -> Node:
        return codec.encode(value, path, table, "optimizer")

    return optimizers.describe(
        class_name="",
        label=optimizer_label(name),
        names=names,
        live=[],
        groups=state_dict["param_groups"],
        state=state_dict["state"],
        other=other_items(state_dict),
        table=table,
        encode=encode,
        in_models=(),
    )


def _encode_extra(decoded: Decoded, table: Table) -> dict[str, Node]:
    extra = dict(decoded.extra)
    if decoded.labels:
        extra[LABELS_KEY] = decoded.labels
    return {
        key: codec.encode(value, object_label(key), table, "extra") for key, value in extra.items()
    }
