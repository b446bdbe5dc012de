"""Optimizers inside optimizers: find them, and load a wrapper's state_dict of any shape.

The inner ones are known by their number among `leaf_optimizers`, and are matched by parameter name.
"""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from mmweights.errors import join_first_few
from mmweights.format import contents, values
from mmweights.format.records import Node
from mmweights.state import pairing
from mmweights.state.hooks import uncast
from mmweights.state.hooks.deferred import DeferredCopies
from mmweights.state.optimizers import positions
from mmweights.state.optimizers.load import OptimizerLoad
from mmweights.state.optimizers.record import inner_records, is_standard, is_wrapped
from mmweights.state.originals import Originals
from mmweights.state.plan import Load
from mmweights.state.wrappers import leaf_optimizers
from mmweights.tensors.layout import tensors_in

# An inner optimizer's number, itself, and its groups as saved.
Sources = list[tuple[int, Any, Any]]


def state_and_sources(optimizer: Any) -> tuple[Any, Sources]:
    """A state_dict, and the optimizers that were asked for theirs in making it."""
    inside, shown = leaf_optimizers(optimizer), Sources()
    numbers = {id(core): number for number, core in enumerate(inside)}

    def note(core: Any, whole: Any) -> None:
        if id(core) in numbers:
            shown.append((numbers[id(core)], core, whole.get("param_groups")))

    with ExitStack() as stack:
        for core in inside:
            with suppress(AttributeError):  # A wrapper often skips Optimizer.__init__.
                stack.enter_context(core.register_state_dict_post_hook(note))
        return optimizer.state_dict(), shown


def replace_sources(value: Any, path: str, shown: Sources, by: Callable[..., Any]) -> Any:
    """A copy of a wrapper's state_dict, with `by`'s answer in place of each inner one."""
    if type(value) in (list, tuple):
        items = (replace_sources(v, f"{path}.{n}", shown, by) for n, v in enumerate(value))
        return type(value)(items)
    if type(value) not in (dict, OrderedDict):
        return value
    for number, core, groups in shown if "state" in value and "param_groups" in value else ():
        if value["param_groups"] is groups and is_standard(value, core):
            return by(number, core, value, path)
    return type(value)((k, replace_sources(v, f"{path}.{k}", shown, by)) for k, v in value.items())


def left_out(optimizer: Any, whole: Any, shown: Sources) -> Iterator[tuple[int, Any]]:
    """The inner optimizers whose state is not in their owner's state_dict, as under SAM."""
    covered = {id(core.state) for _, core, _ in shown} | {id(getattr(optimizer, "state", None))}
    for number, core in enumerate(leaf_optimizers(optimizer)):
        if hasattr(core, "state") and id(core.state) not in covered and core is not optimizer:
            covered.add(id(core.state))
            own = set(map(id, tensors_in(core.state)))
            is_absent = not own or own - set(map(id, tensors_in(whole)))
            if is_absent and is_standard(core.state_dict(), core):
                yield number, core


def warn_of_left_out(owner: Any, label: str, load: Load, passed: Container[int]) -> None:
    """For an owner that got its state_dict alone. `passed` are the ids of those that got theirs."""
    absent = (core for _, core in left_out(owner, *state_and_sources(owner)))
    if kinds := [type(core).__name__ for core in absent if id(core) not in passed]:
        load.report.warnings.append(
            f"The {join_first_few(kinds)} inside {label} starts afresh, as its owner's "
            "state_dict leaves it "
            "out, and so did whatever wrote this checkpoint. Later checkpoints will have it."
        )


def class_of(optimizer: Any) -> str:
    prepared = hasattr(optimizer, "gradient_state")  # Accelerate's wrapper only passes state on.
    return type(optimizer.optimizer if prepared else optimizer).__name__


def has_own_shape(optimizer: Any) -> bool:
    """Whether this is a wrapper whose state_dict is not laid out as torch's are."""
    whole = leaf_optimizers(optimizer) != [optimizer] and present_state(optimizer)
    return bool(whole) and not is_standard(whole, optimizer)


def present_state(optimizer: Any) -> Any:
    with suppress(Exception):  # One that has not stepped yet may have none to show.
        return optimizer.state_dict()


class NestedLoad:
    """Plans the load of an optimizer and those in it when made, and changes them in `apply`."""

    def __init__(self, optimizer: Any, label: str, record: dict[str, Node], load: Load) -> None:
        self._optimizer, self._load, self._converted = optimizer, load, not record["class"]
        self._label, self._in_saved_order = label, False
        self._outer: OptimizerLoad | None = None
        self._inner: dict[str, OptimizerLoad] = {}
        self._passed: list[OptimizerLoad] = []  # Those that get their state through the wrapper.
        inside = {str(number): core for number, core in enumerate(leaf_optimizers(optimizer))}
        if problem := _other_kind(optimizer, record, inside):
            load.report.conflicts.append(f"{label}: {problem}; pass opt=None for weights alone")
            return
        paths = _paths(record["state"], label) if is_wrapped(record) else {}
        for number, own in inner_records(record).items():
            path = paths.get(number, f"{label}.inner{number}")
            self._inner[number] = OptimizerLoad(inside[number], path, own, load)
        if not is_wrapped(record):
            self._outer = OptimizerLoad(optimizer, label, record, load)
            self._plan_beside(self._outer, record)
        elif not load.report.conflicts:
            self._plan_wrapper(label, record)

    def _plan_beside(self, outer: OptimizerLoad, record: dict[str, Node]) -> None:
        """A wrapper may keep tensors by position beside a standard state, as Lookaheads do."""
        optimizer, inside = self._optimizer, leaf_optimizers(self._optimizer)
        beside = map(self._load.loader.info, contents.rows(record.get("other")))
        if not outer.moved or inside == [optimizer] or not any(info.shape for info in beside):
            return
        self._in_saved_order = True
        if not (record.get("by_parameter") and outer.saved_order and _linked(optimizer) == inside):
            self._load.report.conflicts.append(f"{self._label}: {positions.MOVED}")

    def _plan_wrapper(self, label: str, record: dict[str, Node]) -> None:
        load, node = self._load, record["state"]
        orders = positions.plan(self._optimizer, record, load)
        stuck = any(
            inner.moved and not (record.get("by_parameter") and inner.saved_order)
            for inner in self._inner.values()
        )
        if (stuck or orders is None) and any(True for _ in contents.rows(node)):
            load.report.conflicts.append(f"{label}: {positions.MOVED}")
        self._orders = orders or []

        def state_of(number: str) -> Any:
            self._passed.append(inner := self._inner.pop(number))
            return inner.state_dict(in_saved_order=True)

        more = Originals(self._optimizer.state_dict, label, load).builders
        self._sharded = {}
        if load.is_sharded:
            self._sharded = pairing.sharded_targets(node, present_state(self._optimizer), load)
        homes = pairing.homes(node, self._optimizer.state_dict, load)
        self._state = load.loader.value(node, homes, {**more, "optimizer": state_of}, self._sharded)

    def apply(self) -> None:
        optimizer, inside = self._optimizer, leaf_optimizers(self._optimizer)
        linked = _linked(optimizer)
        for inner in self._inner.values():
            inner.apply()
        if self._outer:
            self._outer.apply(self._in_saved_order)
        else:
            self._apply_wrapper()
        # A load makes new groups. Those that were shared must stay so, for a scheduler's sake.
        for core in linked:
            if [*map(id, core.param_groups)] != [*map(id, optimizer.param_groups)]:
                core.param_groups = optimizer.param_groups
        if self._converted and any(core is not optimizer for core in inside):
            warn_of_left_out(optimizer, self._label, self._load, ())

    def _apply_wrapper(self) -> None:
        self._load.loader.copy([*self._sharded.items()])
        with positions.arranged(self._orders), ExitStack() as stack:
            for inner in self._passed:
                stack.enter_context(inner.loading(in_saved_order=True))
            with DeferredCopies(self._load.loader, []) as copies:
                if self._converted:  # Torch then moves the state to its parameters' devices.
                    self._optimizer.load_state_dict(self._state)
                else:
                    uncast.load_state_dict(self._optimizer, self._state)
            copies.flush()


def _linked(optimizer: Any) -> list[Any]:
    """Those inside an optimizer that have its very groups."""
    groups = [*map(id, getattr(optimizer, "param_groups", ()))]
    return [core for core in leaf_optimizers(optimizer) if [*map(id, core.param_groups)] == groups]


def _other_kind(optimizer: Any, record: dict[str, Node], inside: dict[str, Any]) -> str | None:
    saved, given = record["class"], class_of(optimizer)
    if saved not in ("", given) if is_wrapped(record) else has_own_shape(optimizer):
        return f"saved {saved or 'a plain optimizer'}, given {given}"
    if not inner_records(record).keys() <= inside.keys():
        return f"saved with more optimizers inside than this {given} has"
    return None


def _paths(node: Node, path: str) -> dict[str, str]:
    """Where in a wrapper's state each inner optimizer's is."""
    if type(node) is tuple and len(node) == 2 and node[0] == "optimizer":
        return {str(node[1]): path}
    below = (_paths(child, f"{path}.{key}") for key, child in values.children(node))
    return {number: found for paths in below for number, found in paths.items()}
