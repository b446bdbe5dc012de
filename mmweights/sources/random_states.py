"""Read the states of the global generators as Accelerate and Hugging Face's Trainer save them."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from mmweights.errors import CheckpointError
from mmweights.state import generators

# By our name for each generator, the Trainer's key and Accelerate's.
_KEYS = {
    "python": ("python", "random_state"),
    "numpy": ("numpy", "numpy_random_seed"),
    "torch": ("cpu", "torch_manual_seed"),
    "cuda": ("cuda", "torch_cuda_manual_seed"),
}


def of(saved: Any, file: Path) -> dict[str, Any]:
    """Return a file's states in the form that `generators.capture_globals` has."""
    try:
        found = {name: saved[key] for name, keys in _KEYS.items() for key in keys if key in saved}
        numpy_generator = np.random.RandomState()
        numpy_generator.set_state(found["numpy"])
        states = {
            "python": found["python"],
            "numpy": generators.get_state(numpy_generator),
            "torch": generators.to_bytes(found["torch"]),
        }
        cuda = found.get("cuda")
        if isinstance(cuda, Tensor):  # Of the current GPU alone.
            states |= {"cuda": [generators.to_bytes(cuda)], "cuda_device": 0}
        elif cuda:
            states |= {"cuda": list(map(generators.to_bytes, cuda)), "cuda_device": None}
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{file} does not hold the generators' states: {error!r}") from None
    return states
