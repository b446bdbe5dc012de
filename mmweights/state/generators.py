"""Read, check and set the states of random number generators, the global ones included."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from mmweights.errors import ManifestError
from mmweights.state.names import Names
from mmweights.state.plan import Phase, Step

_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_generator(value: Any) -> bool:
    return isinstance(value, _TYPES)


def _tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8)


def _without_arrays(state: Any) -> Any:
    # In the manifest rather than in a data file: they are small, and would each cost a sync.
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def get_state(generator: Any) -> Any:
    """Takes a generator, or the `random` or `numpy.random` module."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    if hasattr(generator, "get_state"):
        return _without_arrays(generator.get_state(legacy=False))
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(_tensor(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate(state)


def rejects(generator: Any, state: Any) -> str | None:
    """Try a state on a twin of the generator, and say what is wrong with it."""
    if isinstance(generator, torch.Generator):
        twin: Any = torch.Generator(generator.device)
    elif generator is np.random:
        twin = np.random.RandomState(copy.deepcopy(np.random.get_bit_generator()))
    else:
        twin = random.Random() if generator is random else copy.deepcopy(generator)
    try:
        set_state(twin, state)
    except Exception as error:
        return f"the saved state is for another kind of generator ({error})"
    return None


def _globals() -> dict[str, Any]:
    return {"python": random, "numpy": np.random, "torch": torch.default_generator}


def capture_globals() -> dict[str, Any]:
    states = {name: get_state(generator) for name, generator in _globals().items()}
    if torch.cuda.is_initialized():
        states["cuda"] = [state.numpy().tobytes() for state in torch.cuda.get_rng_state_all()]
        states["cuda_device"] = torch.cuda.current_device()
    return states


def plan_globals(states: dict[str, Any], problems: list[str]) -> Callable[[], None]:
    """Check the global generators' states, and return what restores them."""
    usable = []
    for name, generator in _globals().items():
        if problem := rejects(generator, states.get(name)):
            problems.append(f"The {name} generator was not restored: {problem}.")
        else:
            usable.append((generator, states[name]))
    cuda, saved_device = states.get("cuda", []), states.get("cuda_device", 0)
    if type(cuda) is not list or any(type(s) is not bytes or not s for s in cuda):
        raise ManifestError("the manifest holds a malformed CUDA generator state")

    def restore() -> None:
        for generator, state in usable:
            set_state(generator, state)
        if cuda and torch.cuda.is_available():
            try:
                # Torch would queue these until CUDA starts, and then apply an earlier seed.
                torch.cuda.init()
            except RuntimeError:  # As in a forked child, which can then draw nothing from them.
                return
            for device, state in enumerate(cuda[: torch.cuda.device_count()]):
                torch.cuda.set_rng_state(_tensor(state), device)
            if saved_device in range(len(cuda)):
                torch.cuda.set_rng_state(_tensor(cuda[saved_device]))

    return restore


@contextmanager
def preserve_rng_state(others: list[Any]) -> Iterator[None]:
    """Undo what is drawn in this block from the host's global generators, and from some others."""
    states = [(generator, get_state(generator)) for generator in (*_globals().values(), *others)]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)


def other_devices(names: Names) -> list[torch.device]:
    """A device of each kind that the models are on, such as MPS or XPU, but the CPU and CUDA."""
    parameters = (p for tree in names.trees.values() for p in tree.parameters.values())
    found = {p.device.type: p.device for p in parameters if not (p.is_cpu or p.is_cuda)}
    return [device for kind, device in found.items() if kind != "meta"]


def _device_module(device: torch.device) -> Any:
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None


def capture_devices(names: Names) -> dict[str, bytes]:
    return {
        device.type: module.get_rng_state(device).cpu().numpy().tobytes()
        for device in other_devices(names)
        if (module := _device_module(device))
    }


def plan_device(device: torch.device, states: dict[str, Any], problems: list[str]) -> list[Step]:
    state, module = states.get(device.type), _device_module(device)
    if module and type(state) is bytes and state:
        return [Step(Phase.GENERATORS, partial(module.set_rng_state, _tensor(state), device))]
    problems.append(f"The {device.type} generator was not restored: the checkpoint has none.")
    return []


def uses_cudnn_dropout(module: nn.Module) -> bool:
    """cuDNN drops out between a recurrent layer's levels with a generator that nobody can read."""
    if not (isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1):
        return False
    return bool(torch.backends.cudnn.enabled) and any(p.is_cuda for p in module.parameters())
