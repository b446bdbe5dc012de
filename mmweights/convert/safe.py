"""Read and write safetensors files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor

from mmweights.convert import scratch
from mmweights.convert.training import Training
from mmweights.errors import CheckpointError, some
from mmweights.tensors import layout
from mmweights.transfer import views


def package() -> Any:
    try:
        import safetensors.torch
    except ImportError:
        raise CheckpointError(
            "this format needs the safetensors package: pip install safetensors"
        ) from None
    return safetensors


def read(path: Path) -> Training:
    safetensors = package()
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            labels = dict(file.metadata() or {})
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise CheckpointError(f"cannot read {path}: it is damaged or cut short ({error})") from None
    labels.pop("format", None)
    # safetensors.torch.save_model records a tie as {dropped name: kept name}, as `prepare` does.
    for alias, kept in sorted(labels.items()):
        if kept in weights and alias not in weights:
            weights[alias] = weights[labels.pop(alias)]
    step = labels.get("step", "")
    if step.isdecimal() and len(step) < 19:
        return Training(weights, step=int(labels.pop("step")), labels=labels)
    return Training(weights, labels=labels)


def prepare(
    weights: dict[str, Any], directory: Path, notes: list[str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return tensors that are contiguous and share nothing, and the names tied to them."""
    if unfit := [
        name
        for name, value in weights.items()
        if not isinstance(value, Tensor) or not layout.is_strided(value) or value.is_meta
    ]:
        raise CheckpointError(
            f"safetensors holds only dense tensors, which these are not: {some(unfit)}. "
            "Convert to a .pt file instead."
        )
    # The first name is the one that transformers looks for: the embedding, not the output head.
    first = scratch.first_names(weights)
    tensors = {name: weights[name] for name in first.values()}
    names = list(tensors)
    overlapping = [names[n] for group in layout.overlaps([*tensors.values()]) for n in group]
    if overlapping:
        notes.append(f"These overlapped in memory and are now separate: {some(overlapping)}.")
    awkward = {name: tensors[name] for name in overlapping} | {
        name: t
        for name, t in tensors.items()
        if not (t.is_contiguous() and views.is_literal(t) and t.numel()) or 0 in t.stride()
    }
    ties = {name: kept for name, kept in first.items() if name != kept}
    return tensors | scratch.copies(awkward, directory, notes), ties


def write(tensors: dict[str, Tensor], ties: dict[str, str], training: Training, path: Path) -> None:
    labels = {**training.labels, "format": "pt"}  # Transformers checks this one.
    labels |= {"step": str(training.step)} if training.step else {}
    labels |= {name: kept for name, kept in ties.items() if kept in tensors}
    safetensors = package()
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(tensors, path, labels)
    except KeyError as error:
        raise CheckpointError(f"safetensors has no dtype {error}; use a .pt file") from None
    except (safetensors.SafetensorError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"cannot write {path.name}: {error}") from None
    path.chmod(mode)  # Some versions write through a temporary file that only its owner can read.
