"""Turn a checkpoint's contents into those of a model's or an adapter's folder."""

import json
from dataclasses import replace
from typing import NamedTuple

from mmweights.errors import CheckpointError
from mmweights.format import safetensors
from mmweights.format.records import Pretrained
from mmweights.state.decode import Decoded


class Folder(NamedTuple):
    """What goes into a folder for transformers or PEFT."""

    contents: Decoded  # With the weights under the names that the library expects.
    file_name: str  # Of the weights' file.
    configs: dict[str, str]  # The text of each other file, by its name.


def for_folder(contents: Decoded, dtype: str | None) -> Folder:
    """Return the folder for some contents, whose weights will be cast to `dtype` if it is given."""
    pretrained = contents.pretrained or Pretrained(files={})
    if pretrained.adapter:
        adapter = _only_the_adapter(contents, pretrained.adapter)
        return Folder(adapter, safetensors.ADAPTER_FILE, pretrained.files)
    if is_adapted(contents):
        raise CheckpointError(
            "this checkpoint is of a PEFT model, and does not record its adapter. Load it with "
            "load_flat, and call save_pretrained. A Trainer's checkpoint is such a folder already."
        )
    configs = dict(pretrained.files)
    if not configs:
        contents = contents.with_note(
            "It records no config. Add one with model.config.save_pretrained(FOLDER)."
        )
    if dtype and safetensors.MODEL_CONFIG in configs:
        fields = json.loads(configs[safetensors.MODEL_CONFIG])
        configs[safetensors.MODEL_CONFIG] = json.dumps(fields | {"dtype": dtype}, indent=2)
    return Folder(contents, safetensors.MODEL_FILE, configs)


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
