"""Turn a checkpoint's contents into those of a model's or an adapter's folder."""

import json
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mmweights.errors import CheckpointError
from mmweights.export import casts
from mmweights.format import safetensors
from mmweights.format.records import Pretrained
from mmweights.state.decode import Decoded

_DTYPE_KEYS = ("dtype", "torch_dtype")  # The second is from before transformers 4.56.
_PROCESSORS = ("tokenizer", "preprocessor", "processor")  # How their files' names begin.


class Folder(NamedTuple):
    """What goes into a folder for transformers or PEFT."""

    contents: Decoded  # With the weights under the names that the library expects.
    file_name: str  # Of the weights' file.
    files: dict[str, bytes]  # The other files, by name.


def for_folder(contents: Decoded, companions: dict[str, bytes], dtype: str | None) -> Folder:
    """Return the folder for some contents, whose weights will be cast to `dtype` if it is given.

    `companions` are the configs and the tokenizer that lay beside the weights.
    """
    pretrained = contents.pretrained or Pretrained(files={})
    recorded = {name: text.encode() for name, text in pretrained.files.items()}
    files = {name: _as_utf8(name, data) for name, data in (recorded | companions).items()}
    if not any(name.startswith(_PROCESSORS) for name in files):
        contents = contents.with_note(
            "The source has no tokenizer. Add one with tokenizer.save_pretrained(FOLDER)."
        )
    if pretrained.adapter:
        return Folder(
            _only_the_adapter(contents, pretrained.adapter), safetensors.ADAPTER_FILE, files
        )
    if contents.converted and safetensors.ADAPTER_CONFIG in files:  # As PEFT wrote it.
        return Folder(contents, safetensors.ADAPTER_FILE, files)
    if is_adapted(contents):
        raise CheckpointError(
            "this checkpoint is of a PEFT model, and does not record its adapter. Load it with "
            "load_flat, and call save_pretrained."
        )
    if config := files.get(safetensors.MODEL_CONFIG):
        fields = _with_dtype(json.loads(config), dtype or _main_dtype(contents))
        files[safetensors.MODEL_CONFIG] = json.dumps(fields, indent=2).encode()
    else:
        contents = contents.with_note(
            "It records no config. Add one with model.config.save_pretrained(FOLDER)."
        )
    return Folder(contents, safetensors.MODEL_FILE, files)


def _as_utf8(name: str, data: bytes) -> bytes:
    """Return a file's bytes. JSON in another encoding becomes UTF-8, which alone is read."""
    if not name.endswith(".json"):
        return data
    try:
        json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"the source's {name} is not JSON: {error}") from None
    return data.decode(json.detect_encoding(data)).encode()


def _main_dtype(contents: Decoded) -> str | None:
    """Return the ordinary float dtype that most of the weights' values have."""
    counts: Counter[torch.dtype] = Counter()
    for weight in contents.weights.values():
        if isinstance(weight, torch.Tensor) and weight.dtype in casts.FLOATS:
            counts[weight.dtype] += weight.numel()
    return str(counts.most_common(1)[0][0]).removeprefix("torch.") if counts else None


def _with_dtype(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """Return a config in which every mention of the weights' dtype names this one."""
    if dtype is None:
        return config
    return _with_mentions_of(config, dtype) | {"dtype": dtype}


def _with_mentions_of(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    changed: dict[str, Any] = {key: dtype for key in _DTYPE_KEYS if config.get(key)}
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:  # Such as a text_config.
            changed[key] = _with_mentions_of(value, dtype)
    return config | changed


def _only_the_adapter(contents: Decoded, names: dict[str, str]) -> Decoded:
    """Keep an adapter's weights, under PEFT's names. `names` maps those to the model's."""
    if not all(name in contents.weights for name in names.values()):
        raise CheckpointError(
            "--pretrained writes the adapter of a whole PEFT model, and not of a part"
        )
    weights = {peft_name: contents.weights[name] for peft_name, name in names.items()}
    return replace(contents, weights=weights)


def is_adapted(contents: Decoded) -> bool:
    """Return whether these are a PEFT model's weights. If no save says so, their names do."""
    if contents.pretrained and not contents.converted:
        return bool(contents.pretrained.adapter or contents.pretrained.base_left_out)
    return any(name.startswith("base_model.") or ".lora_" in name for name in contents.weights)
