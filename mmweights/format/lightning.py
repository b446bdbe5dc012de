"""What is known of the dict that Lightning saves."""

from mmweights.format.records import Manifest
from mmweights.format.values import children

VERSION_KEY = "pytorch-lightning_version"
CONFIGS_KEY = "mmweights_omegaconf"  # Ours: by key, the hyperparameters that were OmegaConf's.


def role_of(path: str) -> str:
    return {"state_dict": "model", "optimizer_states": "optimizer"}.get(
        path.partition(".")[0], "extra"
    )


def is_lightnings(manifest: Manifest) -> bool:
    return VERSION_KEY in dict(children(manifest.contents.tree))


def step_of(manifest: Manifest) -> int | None:
    """Of any checkpoint. The header of a tree has none."""
    step = dict(children(manifest.contents.tree)).get("global_step")
    return step if type(step) is int and is_lightnings(manifest) else manifest.header.step
