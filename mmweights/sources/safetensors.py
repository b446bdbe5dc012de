"""Read safetensors files."""

from pathlib import Path
from typing import Any

from mmweights.errors import CheckpointError
from mmweights.format.records import Contents


def package() -> Any:
    try:
        import safetensors.torch
    except ImportError:
        raise CheckpointError(
            "this format needs the safetensors package: pip install safetensors"
        ) from None
    return safetensors


def read(path: Path) -> Contents:
    safetensors = package()
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            labels = dict(file.metadata() or {})
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise CheckpointError(f"cannot read {path}: it is damaged or cut short ({error})") from None
    labels.pop("format", None)
    # safetensors.torch.save_model records a tie as {dropped name: kept name}, as `convert` does.
    for alias, kept in sorted(labels.items()):
        if kept in weights and alias not in weights:
            weights[alias] = weights[labels.pop(alias)]
    step = labels.get("step", "")
    if step.isdecimal() and len(step) < 19:
        return Contents(weights, step=int(labels.pop("step")), labels=labels)
    return Contents(weights, labels=labels)
