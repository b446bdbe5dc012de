"""Give a pipeline stage what belongs to it by name, wherever the stages were cut when saved."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

from mmweights.format import nodes
from mmweights.format.contents import OtherRanks
from mmweights.format.records import Contents, Node
from mmweights.state import private
from mmweights.state.live import Live
from mmweights.state.names import Rename, prefix_of
from mmweights.state.optimizers.record import OptimizerRecord, is_outside, is_wrapped, names_of


class Stage(NamedTuple):
    """What one rank is to load of a pipeline's checkpoint."""

    contents: Contents
    others: OtherRanks
    left_to_others: set[str]  # The saved names of the weights that other ranks have to take.


def recut(
    saved: Contents, own: Contents, others: OtherRanks, live: Live, rename: Rename, shared: bool
) -> Stage:
    """Return this rank's contents, with what its models hold now taken from any rank's.

    Args:
        saved: The whole checkpoint.
        own, others: What belonged to this rank at the save, and what it does not get.
        shared: Whether all ranks make this call, so that weights can be left to the others.
    """
    held, not_held = _sort_weights(saved, own, live, rename)
    left_to_others = not_held if shared else set()
    taken = (held | own.weights.keys()) - left_to_others
    if taken == own.weights.keys() and not others.withheld:
        return Stage(own, others, left_to_others)

    weights = {
        name: own.weights.get(name, node) for name, node in saved.weights.items() if name in taken
    }
    optimizers = {
        name: record
        for name, record in own.optimizers.items()
        if name in live.optimizers or not shared
    }
    pooled = _pooled_optimizers(saved, own, live, rename)
    # Only the names that this stage has are looked up among the gradients and the buffers.
    gradients = {name: node for name, node in saved.gradients.items() if name not in own.weights}
    contents = replace(
        own,
        weights=weights,
        metadata=saved.metadata | own.metadata,
        optimizers=optimizers | pooled,
        gradients=gradients | own.gradients,
        buffers=saved.buffers | own.buffers,
    )
    withheld = [
        (section, name)
        for section, name in others.withheld
        if section != "optimizers" or name not in pooled
    ]
    return Stage(contents, others._replace(withheld=withheld), left_to_others)


def _sort_weights(
    saved: Contents, own: Contents, live: Live, rename: Rename
) -> tuple[set[str], set[str]]:
    """Return the saved names of the weights that this stage has a place for, and of the others."""
    held = set()
    not_held = set()
    for name in saved.weights:
        new_name = rename(name)
        if new_name is None:
            continue
        if _has_place(live, new_name, had_it=name in own.weights):
            held.add(name)
        else:
            not_held.add(name)
    return held, not_held


def _has_place(live: Live, name: str, had_it: bool) -> bool:
    """Return whether this stage has a place for a weight. `had_it` says that it did at the save."""
    part = "" if "" in live.models else name.partition(".")[0]
    if part not in live.models or not name.startswith(prefix_of(part)):
        return False
    place, rest = live.models[part].owner(name.removeprefix(prefix_of(part)))
    if had_it and place.hooked:
        return True  # A load hook may have a use for any name.
    module = place.module
    attributes = {
        *private.own_parameters(module),
        *private.own_buffers(module),
        private.EXTRA_STATE,
    }
    return rest.partition(".")[0] in attributes


def _pooled_optimizers(
    saved: Contents, own: Contents, live: Live, rename: Rename
) -> dict[str, dict[str, Node]]:
    """Return a record for each live optimizer whose parameters' state some rank saved."""
    sections = [own.optimizers, saved.optimizers, *(rank.own["optimizers"] for rank in saved.ranks)]
    records = [record for section in sections for record in section.values()]
    if any(is_wrapped(record) or "inner" in record for record in records):
        return {}  # A wrapper's own state cannot be dealt out by name.
    pool = _Pool(sections, rename)
    pooled = {}
    for name, optimizer in live.optimizers.items():
        aliases = names_of(optimizer, live.names.parameters)
        wanted = {alias for names in aliases for alias in names}
        if entries := pool.entries_for(name, wanted):
            pooled[name] = _record_of(entries)
    return pooled


class _Entry(NamedTuple):
    """One parameter of one saved optimizer."""

    number: int  # Among all entries of the pool, in the order of its sections.
    is_own: bool  # This rank saved it.
    optimizer_name: str
    record: dict[str, Node]
    name: str
    group: int
    settings: Node  # Of its group.
    dtype: str
    state: Node


class _Pool:
    """The parameters of every rank's optimizers. The first of `sections` is this rank's."""

    def __init__(self, sections: list[dict[str, dict[str, Node]]], rename: Rename) -> None:
        self._sections = sections
        self._rename = rename

    def entries_for(self, optimizer_name: str, wanted: set[str]) -> list[_Entry]:
        """Return the entries of some parameters: those of optimizers of this name first."""
        entries = [entry for name in wanted for entry in self._by_new_name.get(name, ())]
        # Numbers tell parameters outside the models apart within one optimizer of one rank only.
        usable = [
            entry
            for entry in entries
            if not is_outside(entry.name)
            or (entry.is_own and entry.optimizer_name == optimizer_name)
        ]
        return sorted(
            usable, key=lambda entry: (entry.optimizer_name != optimizer_name, entry.number)
        )

    @cached_property
    def _by_new_name(self) -> dict[str | None, list[_Entry]]:
        by_new_name = defaultdict(list)
        for entry in self._entries():
            new_name = entry.name if is_outside(entry.name) else self._rename(entry.name)
            by_new_name[new_name].append(entry)
        return by_new_name

    def _entries(self) -> Iterator[_Entry]:
        numbers = count()
        for position, section in enumerate(self._sections):
            for optimizer_name, record in section.items():
                saved = OptimizerRecord.read_undecoded(record)
                columns = saved.names or (), saved.group_numbers(), saved.dtypes, saved.state
                for name, group, dtype, state in zip(*columns):
                    yield _Entry(
                        number=next(numbers),
                        is_own=position == 0,
                        optimizer_name=optimizer_name,
                        record=record,
                        name=name,
                        group=group,
                        settings=saved.groups[group],
                        dtype=dtype,
                        state=state,
                    )


def _record_of(entries: list[_Entry]) -> dict[str, Node]:
    """Return one record of some parameters, each in the group that it was saved in.

    The first entry decides the optimizer's class, and supplies all that is not per parameter.
    """
    template = entries[0].record
    by_name: dict[str, _Entry] = {}
    settings: dict[int, Node] = {}
    for entry in entries:
        if entry.record["class"] == template["class"]:
            by_name.setdefault(entry.name, entry)
            settings.setdefault(entry.group, entry.settings)
    settings = dict(nodes.children(template["groups"])) | settings
    members = sorted(by_name.values(), key=lambda entry: entry.group)
    sizes = Counter(entry.group for entry in members)
    groups = range(max(settings) + 1)
    return template | {
        "names": nodes.list_of(entry.name for entry in members),
        "dtypes": nodes.list_of(entry.dtype for entry in members),
        "sizes": nodes.list_of(sizes[group] for group in groups),
        "groups": nodes.list_of(settings.get(group, {}) for group in groups),
        "state": nodes.list_of(entry.state for entry in members),
    }
