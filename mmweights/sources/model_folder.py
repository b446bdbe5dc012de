"""Find the weights and the config in a folder that transformers, PEFT or diffusers wrote."""

import json
from pathlib import Path

from mmweights.errors import CheckpointError
from mmweights.format.records import Pretrained
from mmweights.format.safetensors import ADAPTER_FILE, INDEX_SUFFIX, MODEL_CONFIG, MODEL_FILE
from mmweights.store import fs

_CONFIG_MARKS = ("model_type", "_class_name")  # Keys that transformers and diffusers write.
# In the order in which transformers looks for them. Each may have an index in its place.
_WEIGHTS = (
    MODEL_FILE,
    "pytorch_model.bin",
    ADAPTER_FILE,
    "adapter_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
)


def weights_in(folder: Path) -> Path | None:
    """Return the file that holds or lists a folder's weights, if it has one."""
    names = fs.list_directory(folder)
    for weights in _WEIGHTS:
        for name in (weights, weights + INDEX_SUFFIX):
            if name in names:
                return folder / name
    return None


def config_beside(file: Path) -> Pretrained | None:
    """Return the config beside a file, if the two make a model's folder.

    Any other config.json may be the settings of a training job, with its secrets.
    """
    path = file.with_name(MODEL_CONFIG)
    if file.name.removesuffix(INDEX_SUFFIX) not in _WEIGHTS or not path.exists():
        return None
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict) or config.keys().isdisjoint(_CONFIG_MARKS):
        return None
    return Pretrained({MODEL_CONFIG: json.dumps(config, indent=2)})
