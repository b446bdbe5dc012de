"""Answer questions about a checkpoint's contents without decoding them, and deal them to ranks."""

from dataclasses import replace
from typing import Any, NamedTuple

from mmweights.errors import join_first_few
from mmweights.format import nodes
from mmweights.format.nodes import rows as rows
from mmweights.format.nodes import tags as tags
from mmweights.format.records import Contents, Node, RankContents

# Where the ranks differed in one of these, a rank that did not save gets nothing under that name.
_WITHHELD_SECTIONS = ("optimizers", "objects", "extra", "gradients", "buffers")


def weights(contents: Contents) -> dict[str, Node]:
    """Return a run's weights by name, or every tensor of a tree by key path."""
    whole = contents.tree if contents.is_tree else contents.weights
    return {path.removeprefix("."): node for path, node in nodes.find(whole, nodes.TENSOR_TAGS)}


def held(contents: Contents) -> frozenset[str]:
    """Return the labels of the optimizers and the keys of `extra` that the first rank saved."""
    absent = contents.ranks[0].absent if contents.ranks else {}

    def names_in(section: str) -> set[str]:
        return contents.sections[section].keys() - set(absent.get(section, ()))

    optimizers = {f"optimizer.{name}".rstrip(".") for name in names_in("optimizers")}
    extra = {f"extra.{key}" for key in names_in("objects") | names_in("extra")}
    return frozenset(optimizers | extra)


def has_optimizer(contents: Contents) -> bool:
    """Return whether a checkpoint has an optimizer's state, be it from `opt` or from `extra`."""
    return bool(contents.optimizers) or any(map(holds_optimizer, contents.objects.values()))


def holds_optimizer(record: dict[str, Node]) -> bool:
    """Return whether an object's record is an optimizer's, or has the state of one within it."""
    return record.get("kind") == "optimizer" or "inner" in record or "order" in record


def saved_by(contents: Contents, rank: int, world: int) -> Contents:
    """Return what one process captured as a whole checkpoint, whose generators are that rank's."""
    generators = RankContents(rank, own={"rng": contents.rng}, absent={})
    return replace(contents, rng={}, world=world, ranks=(generators,))


class OtherRanks(NamedTuple):
    """What a process does not get of a checkpoint that other ranks saved."""

    withheld: list[tuple[str, str]]  # By section and name.
    differed: list[str]  # Buffers, of which it gets the first rank's.
    is_borrowed: bool  # Another rank saved alone, and this one gets what that one had.
    reason: str


def for_rank(contents: Contents, rank: int, world: int) -> tuple[Contents, OtherRanks]:
    """Return the contents that belong to one process, and an account of what it does not get."""
    sections: dict[str, Any] = {name: dict(section) for name, section in contents.sections.items()}
    withheld: list[tuple[str, str]] = []
    differed: list[str] = []
    this_rank = next((saver for saver in contents.ranks if saver.rank == rank), None)
    if this_rank and contents.world == world:
        _apply_differences(sections, this_rank)
    else:
        differed = list(dict.fromkeys(_differing_weights(contents)))
        withheld = _differing_state(contents) + _objects_of_other_ranks(contents, rank, world)
        withheld = list(dict.fromkeys(withheld))
        for section, name in withheld:
            sections[section].pop(name, None)
    is_borrowed = contents.world > 1 and _another_saved_alone(contents, rank)
    if is_borrowed:
        sections["buffers"] = {}  # What is not persistent may be so because it differs by rank.
    others = OtherRanks(withheld, differed, is_borrowed, _why_withheld(contents, rank, world))
    return replace(contents, **sections), others


def for_first_rank(contents: Contents) -> Contents:
    """Return the contents as the first of the ranks that saved them had them."""
    first_rank = contents.ranks[0].rank if contents.ranks else 0
    own, _ = for_rank(contents, first_rank, contents.world)
    return own


def _apply_differences(sections: dict[str, dict[str, Node]], saver: RankContents) -> None:
    """Change the common sections into those that one rank had."""
    for section, by_name in sections.items():
        by_name.update(saver.own[section])
        for name in saver.absent[section]:
            by_name.pop(name, None)


def _differing_weights(contents: Contents) -> list[str]:
    return [name for saver in contents.ranks for name in saver.own["weights"]]


def _differing_state(contents: Contents) -> list[tuple[str, str]]:
    """Return the section and the name of all but weights that some rank had its own value for."""
    differing = []
    for saver in contents.ranks:
        if saver.own["rng"]:
            differing.append(("rng", ""))
        for section in _WITHHELD_SECTIONS:
            differing += [(section, name) for name in saver.own[section]]
    return differing


def _objects_of_other_ranks(contents: Contents, rank: int, world: int) -> list[tuple[str, str]]:
    """Return the section and the name of the objects that are not this rank's, though common."""
    is_resized = bool(contents.ranks) and contents.world != world
    found = []
    for name, record in contents.objects.items():
        # One rank's generator may not be the others'. Several that agreed can be trusted.
        is_anothers = record.get("kind") == "generator" and _another_saved_alone(contents, rank)
        # Even where all ranks agreed on it, a position counts in batches of the old world.
        is_outdated = record.get("iterable") and is_resized
        if is_anothers or is_outdated:
            found.append(("objects", name))
    return found


def _another_saved_alone(contents: Contents, rank: int) -> bool:
    return len(contents.ranks) == 1 and contents.ranks[0].rank != rank


def _why_withheld(contents: Contents, rank: int, world: int) -> str:
    savers = join_first_few(str(saver.rank) for saver in contents.ranks)
    reason = (
        f"That state belongs to rank {savers} of {contents.world}, "
        f"and this is rank {rank} of {world}."
    )
    if len(contents.ranks) < contents.world:
        reason += " To keep every rank's, call save_flat on all of them with group=."
    return reason
