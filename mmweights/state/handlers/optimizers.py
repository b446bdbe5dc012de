"""The handler for optimizers, whose state is saved and matched by parameter name."""

from collections.abc import Callable, Container
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from mmweights.format import contents, values
from mmweights.format.records import Node
from mmweights.format.values import Encoded
from mmweights.ranks import shards
from mmweights.state.handlers import nested, positions
from mmweights.state.handlers.optimizer_record import (
    as_state_dict,
    inner_records,
    is_standard,
    is_wrapped,
    names_of,
    parameters,
)
from mmweights.state.handlers.originals import function
from mmweights.state.names import Names
from mmweights.state.plan import Load, Phase, Step
from mmweights.state.wrappers import inner_optimizer, leaf_optimizers
from mmweights.tensors import classes, codec, layout
from mmweights.tensors.layout import tensors_in
from mmweights.tensors.table import Table

KINDS = ("optimizer",)


def matches(value: Any) -> bool:
    return isinstance(value, Optimizer)


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    whole, shown = nested.state_and_sources(value)
    inner: dict[str, Node] = {}

    def set_aside(number: int, core: Any, own: Any, path: str) -> Encoded:
        inner[str(number)] = capture_standard(core, own, path, names, table)
        return Encoded(("optimizer", str(number)))

    def stays_live(item: Any, path: str) -> tuple[Any, ...] | None:
        """A wrapper may show the inner optimizer itself. It is saved below, as one left out."""
        if any(item is core for core in leaf_optimizers(value)):
            return "placeholder", path, classes.name_of(type(item))
        return function(item, path)

    if is_standard(whole, value):
        record = capture_standard(value, whole, label, names, table)
        rest = {key: item for key, item in whole.items() if key not in ("state", "param_groups")}
        if leaf_optimizers(value) != [value] and tensors_in(rest):
            record |= positions.capture(value, rest, {}, names)
    else:
        rest = nested.replace_sources(whole, label, shown, set_aside)
        node = codec.encode(rest, label, table, "optimizer", sharded=True, more=stays_live)
        record = {"class": nested.class_of(value), "kind": "optimizer", "state": ("wrapped", node)}
    for number, core in nested.left_out(value, whole, shown):
        set_aside(number, core, core.state_dict(), f"{label}.inner{number}")
    if is_wrapped(record):
        held = positions.holders(value)
        named = {id(p) for number in inner for p in parameters(held[number])}
        held = {n: core for n, core in held.items() if {*map(id, parameters(core))} - named}
        record |= positions.capture(value, rest, held, names)
    return {**record, "inner": inner} if inner else record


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


def plan(value: Any, label: str, record: dict[str, Node], load: Load) -> list[Step]:
    return [Step(Phase.STATE, nested.NestedLoad(value, label, record, load).apply)]


def moments(record: dict[str, Node]) -> Node:
    """The per-parameter state of the standard optimizers in a record."""
    records = {"": record, **inner_records(record)}
    return {key: own["state"] for key, own in records.items() if not is_wrapped(own)}


def export(record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
    record = contents.without(record, "placeholder")  # Its own functions are not in it.
    if is_wrapped(record):
        inner = inner_records(record)
        states = {number: as_state_dict(own) for number, own in inner.items()}
        return decode(_with_inner(record["state"], states))
    return decode(as_state_dict(record))


def _with_inner(node: Node, states: dict[str, Node]) -> Node:
    if type(node) is dict:
        return {key: _with_inner(child, states) for key, child in node.items()}
    if type(node) is not tuple:
        return node
    if node[:1] == ("optimizer",):
        return states.get(str(node[-1]), node)
    return tuple(_with_inner(child, states) for child in node)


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
