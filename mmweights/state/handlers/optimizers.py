"""The handler for optimizers, whose state is saved and matched by parameter name."""

from collections.abc import Callable, Container
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from mmweights.format import values
from mmweights.format.records import Node
from mmweights.ranks import shards
from mmweights.state.handlers.optimizer_load import OptimizerLoad
from mmweights.state.handlers.optimizer_record import OptimizerRecord, names_of, parameters
from mmweights.state.names import Names
from mmweights.state.plan import Load, Phase, Step
from mmweights.state.wrappers import inner_optimizer
from mmweights.tensors import codec, layout
from mmweights.tensors.layout import tensors_in
from mmweights.tensors.table import Table

KINDS = ("optimizer",)


def matches(value: Any) -> bool:
    return isinstance(value, Optimizer)


def capture(value: Any, label: str, names: Names, table: Table) -> dict[str, Node]:
    def encode(item: Any, path: str) -> Node:
        return codec.encode(item, f"{label}.{path}", table, "optimizer", sharded=True)

    kind, whole = type(inner_optimizer(value)).__name__, dict(value.state_dict())
    live, own = parameters(value), [aliases[0] for aliases in names_of(value, names.parameters)]
    groups, state = whole.pop("param_groups", None), dict(whole.pop("state", {}))
    ids = [number for group in groups or () for number in group["params"]]
    if groups is None or len(ids) != len(live):
        raise values.refuse(label, "its state_dict() does not list its parameter groups")
    for number, parameter, name in zip(ids, live, own):
        for tensor in tensors_in(state.get(number)) if shards.is_sharded(parameter) else ():
            if shards.placements(tensor) != shards.state_placements(tensor.shape, parameter):
                raise values.refuse(
                    f"{label}.{name}", "its state is not sharded like the parameter"
                )
    return describe(kind, own, live, groups, state, whole, encode, names.parameters)


def plan(value: Any, label: str, record: dict[str, Node], load: Load) -> list[Step]:
    return [Step(Phase.STATE, OptimizerLoad(value, label, record, load).apply)]


def export(record: dict[str, Node], label: str, decode: Callable[[Node], Any]) -> Any:
    saved = OptimizerRecord.read(record, decode)
    numbers = iter(range(len(saved.state)))
    groups = [
        {**group, "params": [next(numbers) for _ in range(size)]}
        for group, size in zip(saved.groups, saved.sizes)
    ]
    state = {n: decode(node) for n, node in enumerate(saved.state) if node is not None}
    whole = {**saved.other, "state": {**saved.other_state, **state}, "param_groups": groups}
    if saved.outside:  # Parameters that are in no model. load_state_dict ignores the key.
        whole["outside"] = {name: decode(node) for name, node in saved.outside.items()}
    return whole


def describe(
    kind: str,
    names: list[str] | None,
    live: list[Tensor],
    groups: list[dict[str, Any]],
    state: dict[Any, Any],
    rest: dict[str, Any],
    encode: Callable[[Any, str], Node],
    named: Container[int],
) -> dict[str, Node]:
    """Lay an optimizer's state_dict out by position, with the names where they are known."""
    ids = [number for group in groups for number in group["params"]]
    labels = names or [str(position) for position in range(len(ids))]
    state = dict(state)
    return {
        "class": kind,
        "kind": "optimizer",
        "names": None if names is None else ("list", *names),
        "dtypes": ("list", *(layout.DTYPE_NAMES.get(p.dtype) for p in live)),
        "sizes": ("list", *(len(group["params"]) for group in groups)),
        "groups": encode([{k: v for k, v in g.items() if k != "params"} for g in groups], "groups"),
        "state": (
            "list",
            *(encode(state.pop(n), label) if n in state else None for n, label in zip(ids, labels)),
        ),
        "outside": {
            label: encode(p.detach() if not shards.is_sharded(p) else p, label)
            for label, p in zip(labels, live)
            if id(p) not in named
        },
        "other_state": encode(state, "state"),
        "other": encode(rest, "other"),
    }
