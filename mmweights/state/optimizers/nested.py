"""Find out which of the optimizers inside an object its state_dict covers, and where.

An inner optimizer is known by its number, which is its position among `leaf_optimizers`.
"""

from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from mmweights.errors import join_first_few
from mmweights.format import containers, values
from mmweights.state.optimizers.record import is_standard
from mmweights.state.plan import LoadContext
from mmweights.state.wrappers import leaf_optimizers
from mmweights.tensors.layout import tensors_in


class Source(NamedTuple):
    """An inner optimizer whose state_dict() was called while its owner made its own."""

    number: int
    optimizer: Any
    groups: Any  # The very list that it gave as "param_groups". Its state_dict is known by this.


def inner_optimizers(owner: Any) -> dict[str, Any]:
    """Return the leaf optimizers in an object by their numbers, as strings like a record's."""
    return {str(number): leaf for number, leaf in enumerate(leaf_optimizers(owner))}


def inner_label(owner_label: str, number: str) -> str:
    return f"{owner_label}.inner{number}"


def has_inner_optimizers(optimizer: Any) -> bool:
    """Return whether an optimizer is anything but one of torch's with no other inside it."""
    return leaf_optimizers(optimizer) != [optimizer]


def has_own_shape(optimizer: Any) -> bool:
    """Return whether this is a wrapper whose state_dict is not laid out as torch's are."""
    if not has_inner_optimizers(optimizer):
        return False
    state_dict = present_state(optimizer)
    return bool(state_dict) and not is_standard(state_dict, optimizer)


def present_state(optimizer: Any) -> Any:
    """Return an optimizer's state_dict, or None if it has none to show before its first step."""
    with suppress(Exception):
        return optimizer.state_dict()
    return None


def state_and_sources(owner: Any) -> tuple[Any, list[Source]]:
    """Return an object's state_dict, and the optimizers that were asked for theirs in making it."""
    leaves = leaf_optimizers(owner)
    numbers = {id(leaf): number for number, leaf in enumerate(leaves)}
    sources = []

    def note(optimizer: Any, state_dict: Any) -> None:
        if id(optimizer) in numbers:
            groups = state_dict.get("param_groups")
            sources.append(Source(numbers[id(optimizer)], optimizer, groups))

    with ExitStack() as hooks:
        for leaf in leaves:
            with suppress(AttributeError):  # A wrapper often skips Optimizer.__init__.
                hooks.enter_context(leaf.register_state_dict_post_hook(note))
        return owner.state_dict(), sources


def replace_sources(
    state_dict: Any,
    label: str,
    sources: list[Source],
    replacement: Callable[[Source, Any, str, int], Any],
) -> Any:
    """Return a copy of a wrapper's state_dict, with something else in place of each inner one.

    `replacement` is given the source, its state_dict, the key path of that, and how many
    containers lie around it.
    """
    by_groups = {id(source.groups): source for source in reversed(sources)}

    def replace(value: Any, path: str, depth: int) -> Any:
        if not containers.is_standard(value) or containers.is_simple(value):
            return value
        values.check_depth(depth, path)
        children = containers.children(value)
        if "state" in children and "param_groups" in children:
            source = by_groups.get(id(children["param_groups"]))
            if source and is_standard(value, source.optimizer):
                return replacement(source, value, path, depth)
        new = {key: replace(child, f"{path}.{key}", depth + 1) for key, child in children.items()}
        return containers.with_children(value, new)

    values.check_sharing(state_dict, label, containers.stored_values)
    return replace(state_dict, label, 0)


def left_out(owner: Any, state_dict: Any, sources: list[Source]) -> dict[str, Any]:
    """Return, by number, the inner optimizers whose state their owner's state_dict lacks.

    SAM's is such a state_dict.
    """
    # Several optimizers may have one and the same dict of state.
    covered_states = {id(source.optimizer.state) for source in sources}
    covered_states.add(id(getattr(owner, "state", None)))
    candidates = {}
    for number, leaf in inner_optimizers(owner).items():
        if leaf is not owner and hasattr(leaf, "state") and id(leaf.state) not in covered_states:
            covered_states.add(id(leaf.state))
            candidates[number] = leaf
    if not candidates:
        return {}
    shown_tensors = set(map(id, tensors_in(state_dict)))
    return {
        number: leaf
        for number, leaf in candidates.items()
        if not _is_state_among(leaf, shown_tensors) and is_standard(leaf.state_dict(), leaf)
    }


def _is_state_among(optimizer: Any, tensor_ids: set[int]) -> bool:
    """Return whether an optimizer's state has tensors, and all of them are among these."""
    state_tensors = tensors_in(optimizer.state)
    return bool(state_tensors) and tensor_ids.issuperset(map(id, state_tensors))


def warn_of_left_out(owner: Any, label: str, load: LoadContext, restored: Container[int]) -> None:
    """Warn of the inner optimizers that their owner's state_dict has not restored.

    `restored` has the ids of those that got their state in another way.
    """
    state_dict, sources = state_and_sources(owner)
    optimizers = left_out(owner, state_dict, sources).values()
    class_names = [type(each).__name__ for each in optimizers if id(each) not in restored]
    if class_names:
        load.report.warnings.append(
            f"The {join_first_few(class_names)} inside {label} starts afresh, as its owner's "
            "state_dict leaves it out, and so did whatever wrote this checkpoint. Later "
            "checkpoints will have it."
        )
