"""Give a pipeline stage what belongs to it by name, wherever the stages were cut when saved."""

from dataclasses import replace

from mmweights.format.contents import OtherRanks
from mmweights.format.records import Contents, Node
from mmweights.format.values import children
from mmweights.state import private
from mmweights.state.live import Live
from mmweights.state.names import Rename, prefix_of
from mmweights.state.optimizers.record import OptimizerRecord, is_wrapped, names_of


def recut(
    saved: Contents, own: Contents, others: OtherRanks, live: Live, rename: Rename, shared: bool
) -> tuple[Contents, OtherRanks, set[str]]:
    """Also return the weights that are left to the other ranks, if the call is `shared`."""
    new_names = {name: new for name in saved.weights if (new := rename(name)) is not None}
    held = {name for name, new in new_names.items() if _holds(live, new, name in own.weights)}
    left = new_names.keys() - held if shared else set[str]()
    names = (held | own.weights.keys()) - left
    if names == own.weights.keys() and not others.withheld:
        return own, others, left
    weights = {n: own.weights.get(n, node) for n, node in saved.weights.items() if n in names}
    optimizers = {n: r for n, r in own.optimizers.items() if n in live.optimizers or not shared}
    pooled = set()
    for name, optimizer in live.optimizers.items():
        wanted = {
            alias for aliases in names_of(optimizer, live.names.parameters) for alias in aliases
        }
        if record := _pool(_records(saved, own, name), wanted, rename, name in own.optimizers):
            optimizers[name] = record
            pooled.add(("optimizers", name))
    # Only the names that this stage has are looked up in these.
    moved = {name: node for name, node in saved.gradients.items() if name not in own.weights}
    own = replace(
        own,
        weights=weights,
        metadata=saved.metadata | own.metadata,
        optimizers=optimizers,
        gradients=moved | own.gradients,
        buffers=saved.buffers | own.buffers,
    )
    return own, others._replace(withheld=[w for w in others.withheld if w not in pooled]), left


def _holds(live: Live, name: str, had_it: bool) -> bool:
    for part, tree in live.models.items():
        if name.startswith(prefix_of(part)):
            place, rest = tree.owner(name.removeprefix(prefix_of(part)))
            leaves = {*private.own_parameters(place.module), *private.own_buffers(place.module)}
            # A load hook may have a use for any name.
            return rest.partition(".")[0] in {*leaves, private.EXTRA_STATE} or (
                had_it and place.hooked
            )
    return False


def _records(saved: Contents, own: Contents, name: str) -> list[dict[str, Node]]:
    """Every rank's optimizers: this rank's first, and then the others of the same name."""
    sections = own.optimizers, saved.optimizers, *(rank.own["optimizers"] for rank in saved.ranks)
    found = sorted((pair for s in sections for pair in s.items()), key=lambda p: p[0] != name)
    return [record for _, record in found]


def _pool(
    records: list[dict[str, Node]], wanted: set[str], rename: Rename, first_is_own: bool
) -> dict[str, Node] | None:
    """One record of the wanted parameters, each in the group that it was saved in."""
    template: dict[str, Node] = {}
    settings: dict[int, Node] = {}
    members: dict[str, tuple[int, Node, Node]] = {}
    for record in records:
        if is_wrapped(record) or "inner" in record:
            return None  # A wrapper's own state cannot be dealt out by name.
        if template and record["class"] != template["class"]:
            continue
        read = OptimizerRecord.read(record, lambda node: dict(children(node)))
        groups = [number for number, size in enumerate(read.sizes) for _ in range(size)]
        for name, group, dtype, state in zip(read.names or (), groups, read.dtypes, read.state):
            # Numbers tell parameters outside the models apart within one rank only.
            outside = first_is_own and record is records[0] and name in wanted
            if outside if name.startswith("#") else rename(name) in wanted:
                template = template or record
                members.setdefault(name, (group, dtype, state))
                settings.setdefault(group, read.groups[group])
    if not template:
        return None
    settings = dict(children(template["groups"])) | settings
    names = sorted(members, key=lambda name: members[name][0])
    places, dtypes, states = zip(*map(members.__getitem__, names))
    numbers = range(max(settings) + 1)
    return template | {
        "names": ("list", *names),
        "dtypes": ("list", *dtypes),
        "sizes": ("list", *map(places.count, numbers)),
        "groups": ("list", *(settings.get(number, {}) for number in numbers)),
        "state": ("list", *states),
    }
