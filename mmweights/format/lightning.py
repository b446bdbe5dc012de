"""What is known of the dict that Lightning saves. Lightning itself is not needed for this."""

from dataclasses import replace

from mmweights.format import nodes
from mmweights.format.records import Contents, Manifest, Node

VERSION_KEY = "pytorch-lightning_version"  # Only Lightning's checkpoints have this key.
# The plugin adds this key. For each dict of hyperparameters, it has the names of those that were
# OmegaConf's configs, or None if the whole dict was one.
CONFIGS_KEY = "mmweights_omegaconf"
# And this one describes those that were left out, or that lost their classes, by name.
LOST_KEY = "mmweights_not_stored"

_ROLES = {"state_dict": "model", "optimizer_states": "optimizer"}


def role_of(path: str) -> str:
    """Return whether the tensor at a key path is the model's, the optimizer's or extra."""
    first_key = path.partition(".")[0]
    return _ROLES.get(first_key, "extra")


def is_lightnings(manifest: Manifest) -> bool:
    """Return whether a checkpoint holds the dict of a Lightning Trainer."""
    return VERSION_KEY in _top_level(manifest)


def holds_training(manifest: Manifest) -> bool:
    """Return whether a tree is a Trainer's, or has a "model" as those that Fabric saves do."""
    model = nodes.children(_top_level(manifest).get("model"))
    has_model = any(nodes.tag_of(node) in nodes.TENSOR_TAGS for _, node in model)
    return has_model or is_lightnings(manifest)


def step_of(manifest: Manifest) -> int | None:
    """Return any checkpoint's step. Lightning's has it in its dict, and not in its header."""
    if holds_training(manifest):
        top = _top_level(manifest)
        step = top.get("global_step", top.get("step"))
        if type(step) is int:
            return step
    return manifest.header.step


def as_training(manifest: Manifest) -> Manifest:
    """Return a tree that `holds_training` as `convert` would make one of Lightning's file."""
    extra = _top_level(manifest)
    if is_lightnings(manifest):
        state_dict = nodes.unwrapped(extra.pop("state_dict", {}))
        optimizers = nodes.children(extra.pop("optimizer_states", None))
    else:
        state_dict = nodes.unwrapped(extra.pop("model"))
        optimizers = [(0, extra.pop("optimizer"))] if "optimizer" in extra else []
    versions = nodes.children(nodes.module_versions(state_dict))
    records = {}
    for number, node in optimizers:
        if record := _optimizer_record(node):
            records[str(number)] = record
        else:  # A wrapper's own layout. A load looks for it under these keys.
            extra["optimizer" if number == 0 else str(number)] = node
    contents = Contents(
        weights=dict(nodes.children(state_dict)),
        metadata={f"{layer}.".lstrip("."): version for layer, version in versions},
        optimizers=records,
        extra=extra,
        converted=True,
    )
    header = replace(manifest.header, step=step_of(manifest))
    return replace(manifest, header=header, contents=contents, ties=[])


def _optimizer_record(state_dict: Node) -> dict[str, Node] | None:
    """Return the record for the node of a standard optimizer's state_dict, or None for another."""
    other = dict(nodes.children(state_dict))
    state = dict(nodes.children(other.pop("state", None)))
    groups = [
        dict(nodes.children(node)) for _, node in nodes.children(other.pop("param_groups", None))
    ]
    if not groups or not all("params" in group for group in groups):
        return None
    keys = [[key for _, key in nodes.children(group.pop("params"))] for group in groups]
    by_position = [state.pop(key, None) for in_group in keys for key in in_group]
    return {
        "class": "",
        "kind": "optimizer",
        "dtypes": nodes.list_of([]),
        "sizes": nodes.list_of(map(len, keys)),
        "groups": nodes.list_of(groups),
        "state": nodes.list_of(by_position),
        "other_state": nodes.dict_of(state.items()),
        "other": other,
    }


def _top_level(manifest: Manifest) -> dict[str, Node]:
    return dict(nodes.children(manifest.contents.tree))
