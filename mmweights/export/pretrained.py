"""Turn a checkpoint's contents into those of a model's or an adapter's folder."""

import json
from dataclasses import replace

from mmweights.errors import CheckpointError
from mmweights.format.records import Contents


def for_folder(
    contents: Contents, dtype: str | None, notes: list[str]
) -> tuple[Contents, str, dict[str, str]]:
    """Return the weights to write, the name of their file, and the configs that go beside it."""
    known, weights = contents.pretrained, contents.weights
    if known and known.adapter:
        if not weights.keys() >= {*known.adapter.values()}:
            raise CheckpointError(
                "--pretrained writes the adapter of a whole PEFT model, and not of a part"
            )
        adapter = {name: weights[own] for name, own in known.adapter.items()}
        return replace(contents, weights=adapter), "adapter_model.safetensors", known.files
    if is_adapted(contents):
        raise CheckpointError(
            "this checkpoint is of a PEFT model, and does not record its adapter. Load it with "
            "load_flat, and call save_pretrained. A Trainer's checkpoint is such a folder already."
        )
    files = dict(known.files) if known else {}
    if not files:
        notes.append("It records no config. Add one with model.config.save_pretrained(FOLDER).")
    elif dtype and "config.json" in files:
        files["config.json"] = json.dumps(
            json.loads(files["config.json"]) | {"dtype": dtype}, indent=2
        )
    return contents, "model.safetensors", files


def is_adapted(contents: Contents) -> bool:
    if contents.pretrained:
        return bool(contents.pretrained.adapter or contents.pretrained.base_left_out)
    return any(name.startswith("base_model.") or ".lora_" in name for name in contents.weights)
