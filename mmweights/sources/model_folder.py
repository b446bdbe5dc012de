"""Find the weights, the configs and the tokenizer in the folder of a model or an adapter."""

import json
import re
from pathlib import Path

from mmweights.errors import CheckpointError
from mmweights.format.safetensors import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    INDEX_SUFFIX,
    MODEL_CONFIG,
    MODEL_FILE,
)
from mmweights.store import fs

_CONFIG_MARKS = ("model_type", "_class_name")  # Keys that transformers and diffusers write.
# What serving needs beside the weights. Any other file may be a job's own, with its secrets.
_COMPANION = re.compile(
    r"((adapter|generation|tokenizer|processor|(video_)?preprocessor)_)?config\.json"
    r"|(tokenizer|tekken|vocab|special_tokens_map|added_tokens|normalizer|chat_template)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|spm|sentencepiece[\w.]*)\.model|tokenizer\.model\.v[0-9]+"
    r"|[\w.-]+\.(tiktoken|spm)|bpe\.codes"
    r"|chat_template\.jinja|additional_chat_templates/[\w.-]+\.jinja"
)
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


def is_companion(name: str) -> bool:
    """Return whether a path within a model's folder is that of a config or of the tokenizer."""
    return _COMPANION.fullmatch(name) is not None


def companions_of(path: Path) -> dict[str, bytes]:
    """Return the configs and the tokenizer in a model's folder, given that or its weights' file."""
    if not path.is_dir() and path.name.removesuffix(INDEX_SUFFIX) not in _WEIGHTS:
        return {}
    folder = path if path.is_dir() else path.parent
    files = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    by_name = {file.relative_to(folder).as_posix(): file for file in sorted(files)}
    names = [name for name, file in by_name.items() if is_companion(name) and file.is_file()]
    if MODEL_CONFIG in names and not _is_a_models(folder / MODEL_CONFIG):
        names.remove(MODEL_CONFIG)
    weights = weights_in(folder) if path.is_dir() else path
    if ADAPTER_CONFIG in names and not (weights and weights.name.startswith("adapter_")):
        names.remove(ADAPTER_CONFIG)
    return {name: by_name[name].read_bytes() for name in names}


def _is_a_models(path: Path) -> bool:
    """Return whether a config.json is a model's, and not the settings of a training job."""
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not JSON: {error}") from None
    return isinstance(config, dict) and not config.keys().isdisjoint(_CONFIG_MARKS)
