"""Look into a checkpoint's contents without decoding them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from mmweights.errors import join_first_few
from mmweights.format.records import Contents, Node, RankContents
from mmweights.format.values import children, unwrapped

_TENSOR_TAGS = ("tensor", "parameter", "coo", "compressed", "quantized", "subclass")


def _by_path(node: Node) -> Iterator[tuple[str, Node]]:
    """The tensors in a tree of dicts and lists, by dotted key path, in order."""
    pending: list[tuple[str, Node]] = [("", node)]
    while pending:
        path, node = pending.pop()
        node = unwrapped(node)
        tag = node[0] if type(node) is tuple and node and type(node[0]) is str else None
        if tag in _TENSOR_TAGS:
            yield path[1:], node
            continue
        pending += [(f"{path}.{key}", child) for key, child in reversed(children(node))]


def weights(contents: Contents) -> dict[str, Node]:
    """A run's weights by name, or every tensor of a tree by key path."""
    return dict(_by_path(contents.tree if contents.is_tree else contents.weights))


def _tagged(node: Node) -> list[tuple[Any, ...]]:
    found, pending = [], [node]
    while pending:
        node = pending.pop()
        if type(node) is dict:
            pending += node.values()
        elif type(node) is tuple and node and type(node[0]) is str:
            found.append(node)
            pending += node[1:]
    return found


def rows(node: Node) -> list[int]:
    """Every row of the tensor table that a node refers to, at any depth."""
    found, pending = [], [node]
    while pending:
        node = pending.pop()
        if type(node) is dict:
            pending += node.values()
        elif type(node) is tuple and node:
            if node[0] == "tensor" and len(node) == 2 and type(node[1]) is int:
                found.append(node[1])
            elif type(node[0]) is str:
                pending += node[1:]
    return found


def has_key(node: Node, key: str) -> bool:
    """Whether a dict with string keys, at any depth, has this one."""
    pending = [node]
    while pending:
        if type(node := pending.pop()) is dict and key in node:
            return True
        pending += node.values() if type(node) is dict else node if type(node) is tuple else ()
    return False


def tags(node: Node) -> set[str]:
    return {inner[0] for inner in _tagged(node)}


def without(node: Node, tag: str) -> Node:
    """A node with every value of one tag dropped from its dict, or else replaced by None."""
    if type(node) is dict:
        kept = ((k, v) for k, v in node.items() if type(v) is not tuple or v[:1] != (tag,))
        return {key: without(child, tag) for key, child in kept}
    if type(node) is not tuple:
        return node
    return None if node[:1] == (tag,) else tuple(without(child, tag) for child in node)


def held(contents: Contents) -> frozenset[str]:
    """Name the optimizers and the keys of `extra` that the first rank to save had."""
    absent = contents.ranks[0].absent if contents.ranks else {}

    def names(section: str) -> set[str]:
        return contents.sections[section].keys() - set(absent.get(section, ()))

    optimizers = (f"optimizer.{name}".rstrip(".") for name in names("optimizers"))
    return frozenset({*optimizers, *(f"extra.{key}" for key in names("objects") | names("extra"))})


def has_optimizer(contents: Contents) -> bool:
    return bool(contents.optimizers) or any(map(holds_optimizer, contents.objects.values()))


def holds_optimizer(record: dict[str, Node]) -> bool:
    """Return whether an object's record is an optimizer's, or has the state of one within it."""
    return record.get("kind") == "optimizer" or "inner" in record or "order" in record


def saved_by(contents: Contents, rank: int, world: int) -> Contents:
    """What one process captured, as a checkpoint of its own: its generators are only its."""
    own = RankContents(rank, {"rng": contents.rng}, {})
    return replace(contents, rng={}, world=world, ranks=(own,))


class OtherRanks(NamedTuple):
    """What a process does not get of a checkpoint that other ranks saved."""

    withheld: list[tuple[str, str]]  # By section and name.
    differed: list[str]  # Buffers, of which it gets the first rank's.
    is_borrowed: bool  # Another rank saved alone, and this one gets what that one had.
    reason: str


def for_rank(contents: Contents, rank: int, world: int) -> tuple[Contents, OtherRanks]:
    """The contents that belong to one process."""
    sections: dict[str, Any] = {name: dict(found) for name, found in contents.sections.items()}
    ranks, resized = contents.ranks, contents.world != world
    withheld: dict[tuple[str, str], None] = {}
    differed: dict[str, Node] = {}
    if mine := next((r for r in ranks if r.rank == rank and not resized), None):
        for section, names in sections.items():
            names.update(mine.own[section])
            for name in mine.absent[section]:
                names.pop(name, None)
    else:
        for _, own, _ in ranks:
            differed.update(own["weights"])
            withheld.update({("rng", ""): None} if own["rng"] else {})
            for section in ("optimizers", "objects", "extra", "gradients", "buffers"):
                withheld.update({(section, name): None for name in own[section]})
        for name, record in contents.objects.items():
            # One rank's generator may not be the others'. Several that agreed can be trusted.
            if record.get("kind") == "generator" and len(ranks) == 1 and rank != ranks[0].rank:
                withheld["objects", name] = None
            # Even where all ranks agreed on it, a position counts in batches of the old world.
            if record.get("iterable") and resized and ranks:
                withheld["objects", name] = None
        for section, name in withheld:
            sections[section].pop(name, None)
    owners = join_first_few(str(r.rank) for r in ranks)
    reason = f"That state belongs to rank {owners} of {contents.world}, "
    reason += f"and this is rank {rank} of {world}."
    if len(ranks) < contents.world:
        reason += " To keep every rank's, call save_flat on all of them with group=."
    is_borrowed = len(ranks) == 1 < contents.world and rank != ranks[0].rank
    if is_borrowed:
        sections["buffers"] = {}  # What is not persistent may be so because it differs by rank.
    others = OtherRanks([*withheld], [*differed], is_borrowed, reason)
    return replace(contents, **sections), others
