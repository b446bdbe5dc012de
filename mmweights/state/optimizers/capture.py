"""Turn an optimizer's state_dict into a record, with its tensors in the table."""

from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from mmweights.format import values
from mmweights.format.records import Node
from mmweights.ranks import shards
from mmweights.state.names import Names
from mmweights.state.optimizers.record import (
    names_of,
    parameters,
)
from mmweights.state.originals import function
from mmweights.state.wrappers import inner_optimizer
from mmweights.tensors import codec, layout
from mmweights.tensors.layout import tensors_in
from mmweights.tensors.table import Table


def capture_standard(
    value: Any, whole: Any, label: str, names: Names, table: Table
) -> dict[str, Node]:
    """Return the record of an optimizer whose state_dict, `whole`, is laid out as torch's are."""

    def encode(item: Any, path: str) -> Node:
        return codec.encode(item, path, table, "optimizer", True, function)

    kind, whole = type(inner_optimizer(value)).__name__, dict(whole)
    live, own = parameters(value), [aliases[0] for aliases in names_of(value, names.parameters)]
    groups, state = whole.pop("param_groups"), dict(whole.pop("state", {}))
    ids = [number for group in groups for number in group["params"]]
    for number, parameter, name in zip(ids, live, own):
        if shards.is_sharded(parameter):
            for tensor in tensors_in(state.get(number)):
                if shards.placements(tensor) != shards.state_placements(tensor.shape, parameter):
                    problem = "its state is not sharded like the parameter"
                    raise values.refuse(f"{label}.{name}", problem)
    return describe(kind, label, own, live, groups, state, whole, table, encode, names.parameters)


def describe(
    kind: str,
    label: str,
    names: list[str] | None,
    live: list[Tensor],
    groups: list[dict[str, Any]],
    state: dict[Any, Any],
    rest: dict[str, Any],
    table: Table,
    encode: Callable[[Any, str], Node],
    named: Container[int],
) -> dict[str, Node]:
    """Lay an optimizer's state_dict out by position, with the names where they are known."""
    ids = [number for group in groups for number in group["params"]]
    labels = names or [str(position) for position in range(len(ids))]
    state = dict(state)
    settings = [{key: value for key, value in g.items() if key != "params"} for g in groups]
    held = {at: state.pop(number) for at, number in enumerate(ids) if number in state}
    paths = [f"{label}.{labels[at]}" for at in held]
    nodes = dict(
        zip(held, codec.encode_states([*held.values()], paths, table, "optimizer", encode))
    )
    return {
        "class": kind,
        "kind": "optimizer",
        "names": None if names is None else ("list", *names),
        "dtypes": ("list", *[layout.DTYPE_NAMES.get(p.dtype) for p in live]),
        "sizes": ("list", *(len(group["params"]) for group in groups)),
        "groups": encode(settings, f"{label}.groups"),
        "state": ("list", *map(nodes.get, range(len(ids)))),
        "outside": {
            name: encode(p.detach() if not shards.is_sharded(p) else p, f"{label}.{name}")
            for name, p in zip(labels, live)
            if id(p) not in named
        },
        "other_state": encode(state, f"{label}.state"),
        "other": encode(rest, f"{label}.other"),
    }
