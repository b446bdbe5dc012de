"""Deal an optimizer's state from torch.distributed.checkpoint out to the live optimizers.

That format merges several optimizers into one, and may forget their groups. But it has each
parameter's name and settings, so the live groups can say what belongs together.
"""

from dataclasses import replace
from typing import Any

from mmweights.format import nodes
from mmweights.format.records import Contents, Node
from mmweights.state.live import Live
from mmweights.state.names import Rename
from mmweights.state.optimizers.nested import has_own_shape
from mmweights.state.optimizers.record import OptimizerRecord, is_wrapped, names_of
from mmweights.state.wrappers import groups_of


def for_live_groups(saved: Contents, live: Live, rename: Rename) -> Contents:
    """Return the contents with a record for each live optimizer, if the names allow just that."""
    if len(saved.optimizers) != 1:
        return saved
    (record,) = saved.optimizers.values()
    has_names = not is_wrapped(record) and record.get("names") is not None
    if not has_names or any(map(has_own_shape, live.optimizers.values())):
        return saved
    merged = OptimizerRecord.read_undecoded(record)
    position_of = {rename(name): position for position, name in enumerate(merged.names or ())}
    positions = {
        name: _saved_positions(optimizer, live, position_of)
        for name, optimizer in live.optimizers.items()
    }
    groups = [group for of_optimizer in positions.values() for group in of_optimizer]
    if not _can_deal(merged, groups):
        return saved  # The load goes on to say what does not fit.
    if len(positions) == 1 and list(map(len, groups)) == merged.sizes:
        return saved
    records = {name: _part_of(record, merged, own) for name, own in positions.items()}
    return replace(saved, optimizers=records)


def _saved_positions(
    optimizer: Any, live: Live, position_of: dict[str | None, int]
) -> list[list[int]]:
    """Return the saved position of each parameter, group by group. One that has none gets -1."""
    found = (
        max(position_of.get(alias, -1) for alias in aliases)
        for aliases in names_of(optimizer, live.names.parameters)
    )
    return [[next(found) for _ in group["params"]] for group in groups_of(optimizer)]


def _can_deal(merged: OptimizerRecord, groups: list[list[int]]) -> bool:
    """Return whether the groups take each saved parameter once, and mix no saved groups."""
    taken = sorted(position for group in groups for position in group)
    if not taken or taken != list(range(len(merged.state))):
        return False
    numbers = merged.group_numbers()
    return all(len({numbers[position] for position in group}) <= 1 for group in groups)


def _part_of(
    record: dict[str, Node], merged: OptimizerRecord, groups: list[list[int]]
) -> dict[str, Node]:
    """Return the record of an optimizer that has the parameters at some positions of another."""
    assert merged.names
    numbers = merged.group_numbers()
    positions = [position for group in groups for position in group]
    # An empty group was not saved, and its settings affect no parameter.
    settings = [merged.groups[numbers[(group or positions or [0])[0]]] for group in groups]
    return record | {
        "names": nodes.list_of(merged.names[position] for position in positions),
        "sizes": nodes.list_of(map(len, groups)),
        "groups": nodes.list_of(settings),
        "state": nodes.list_of(merged.state[position] for position in positions),
    }
