"""What is known of the dict that Lightning saves. Lightning itself is not needed for this."""

from mmweights.format import nodes
from mmweights.format.records import Manifest, Node

VERSION_KEY = "pytorch-lightning_version"  # Only Lightning's checkpoints have this key.
# The plugin adds this key. For each dict of hyperparameters, it has the names of those that were
# OmegaConf's configs, or None if the whole dict was one.
CONFIGS_KEY = "mmweights_omegaconf"

_ROLES = {"state_dict": "model", "optimizer_states": "optimizer"}


def role_of(path: str) -> str:
    """Return whether the tensor at a key path is the model's, the optimizer's or extra."""
    first_key = path.partition(".")[0]
    return _ROLES.get(first_key, "extra")


def is_lightnings(manifest: Manifest) -> bool:
    """Return whether a checkpoint holds the dict of a Lightning Trainer."""
    return VERSION_KEY in _top_level(manifest)


def step_of(manifest: Manifest) -> int | None:
    """Return any checkpoint's step. Lightning's has it in its dict, and not in its header."""
    if is_lightnings(manifest):
        step = _top_level(manifest).get("global_step")
        if type(step) is int:
            return step
    return manifest.header.step


def _top_level(manifest: Manifest) -> dict[str, Node]:
    return dict(nodes.children(manifest.contents.tree))
