"""Small real training runs, and exact comparisons, for all the tests."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

ROOT = Path(__file__).resolve().parent.parent


def tiny_model(seed=0):
    """Has a tie, BatchNorm statistics and dropout."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(11, 8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 11)
    )
    model[4].weight = model[0].weight
    return model


def tiny_run(seed=0, steps=0):
    model = tiny_model(seed)
    opt = torch.optim.AdamW(model.parameters(), lr=0.01)
    train(model, opt, steps)
    return model, opt


def train(model, opt, steps=1):
    for _ in range(steps):
        tokens = torch.randint(11, (6,))
        opt.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens).backward()
        opt.step()


def bits(tensor):
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    size = plain.element_size()
    plain = plain.view(
        {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(size, plain.dtype)
    )
    return plain.numpy().tobytes()


def frozen(value):
    """A copy of nested state that is == another only if types, shapes and bits all agree."""
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided:
            return str(value.layout), frozen(value.to_dense())
        if value.is_quantized:
            return value.qscheme(), frozen(value.int_repr()), frozen(value.dequantize())
        return value.dtype, tuple(value.shape), bits(value)
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), {key: frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [frozen(item) for item in value]
    return type(value), repr(value) if isinstance(value, float | complex) else value


def state_of(*things):
    return [frozen(thing.state_dict()) for thing in things]


def logits_of(model, tokens):
    """A language model's logits, from a copy of it.

    A kernel's last bits may depend on how its weights are aligned, and weights that are mapped from
    a file lie wherever the file has them.
    """
    twin = copy.deepcopy(model).eval()
    for tensor in (*twin.parameters(), *twin.buffers()):
        tensor.data = tensor.data.clone()
    return frozen(twin(tokens).logits)


def steps_in(run):
    return sorted(int(path.name.split("-")[1]) for path in Path(run).glob("step-*"))


def flip(path, offset=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0xFF]))


def python(*args, cwd=ROOT, check=True, **options):
    """Run this interpreter, with the project and its tests importable."""
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def pretrained(name):
    """The folder of a model from the Hugging Face hub. Skips the test if there is no network."""
    import pytest
    from huggingface_hub import errors, snapshot_download

    try:
        patterns = ["config.json", "model.safetensors", "tokenizer.json"]
        return snapshot_download(name, allow_patterns=patterns)
    except errors.LocalEntryNotFoundError as error:  # No connection, and no copy in the cache.
        pytest.skip(f"cannot download {name}: {error}")
