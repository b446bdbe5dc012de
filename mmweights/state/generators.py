"""Read, check and set the states of random number generators, the global ones included.

A generator here may also be the module `random` or `numpy.random`, which stands for its global one.
"""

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
from mmweights.format import containers
from mmweights.state.names import Names

_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_generator(value: Any) -> bool:
    return isinstance(value, _TYPES)


def get_state(generator: Any) -> Any:
    """Return a generator's state, with no tensor or array in it.

    So it goes in the manifest rather than in a data file: it is small, and a file costs a sync.
    """
    if isinstance(generator, torch.Generator):
        return to_bytes(generator.get_state())
    if isinstance(generator, np.random.Generator):
        return _arrays_to_lists(generator.bit_generator.state)
    if hasattr(generator, "get_state"):
        return _arrays_to_lists(generator.get_state(legacy=False))
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    """Give a generator a state that `get_state` returned."""
    if isinstance(generator, torch.Generator):
        generator.set_state(_to_tensor(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate(state)


def to_bytes(state: torch.Tensor) -> bytes:
    return state.cpu().numpy().tobytes()


def _to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8)


def _arrays_to_lists(state: Any) -> Any:
    if isinstance(state, np.ndarray):
        return state.tolist()
    return containers.map_children(state, _arrays_to_lists)


def why_unusable(generator: Any, state: Any) -> str | None:
    """Return why a generator cannot take a state, or None if it can. This changes nothing."""
    twin = _twin_of(generator)
    try:
        set_state(twin, state)
    except Exception as error:
        return f"the saved state is for another kind of generator ({error})"
    return None


def _twin_of(generator: Any) -> Any:
    """Return another generator of the same kind."""
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device)
    if generator is np.random:
        return np.random.RandomState(copy.deepcopy(np.random.get_bit_generator()))
    if generator is random:
        return random.Random()
    return copy.deepcopy(generator)


def _host_globals() -> dict[str, Any]:
    """Return the global generators that are not on an accelerator, by their names in a manifest."""
    return {"python": random, "numpy": np.random, "torch": torch.default_generator}


def capture_globals() -> dict[str, Any]:
    """Return the states of the global generators. CUDA's are among them if it has been started."""
    states = {name: get_state(generator) for name, generator in _host_globals().items()}
    if torch.cuda.is_initialized():
        states["cuda"] = list(map(to_bytes, torch.cuda.get_rng_state_all()))
        states["cuda_device"] = torch.cuda.current_device()
    return states


def plan_globals(states: dict[str, Any], problems: list[str]) -> Callable[[], None]:
    """Check the global generators' states, and return a function that restores them.

    One that cannot be restored gets a line in `problems`.
    """
    usable = []
    for name, generator in _host_globals().items():
        if problem := why_unusable(generator, states.get(name)):
            problems.append(f"The {name} generator was not restored: {problem}.")
        else:
            usable.append((generator, states[name]))
    cuda_states = states.get("cuda", [])
    if type(cuda_states) is not list or not all(map(_is_device_state, cuda_states)):
        raise ManifestError("the manifest holds a malformed CUDA generator state")

    def restore() -> None:
        for generator, state in usable:
            set_state(generator, state)
        if cuda_states and torch.cuda.is_available():
            _restore_cuda(cuda_states, states.get("cuda_device", 0))

    return restore


def _is_device_state(state: Any) -> bool:
    return type(state) is bytes and len(state) > 0


def _restore_cuda(states: list[bytes], saved_device: Any) -> None:
    """Give each GPU its state, and the current one that of the GPU that was current at the save."""
    try:
        # Torch would queue the states until CUDA starts, and then apply an earlier seed.
        torch.cuda.init()
    except RuntimeError:  # As in a forked child, which can then draw nothing from them.
        return
    for device, state in enumerate(states[: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(_to_tensor(state), device)
    if saved_device in range(len(states)):
        torch.cuda.set_rng_state(_to_tensor(states[saved_device]))


@contextmanager
def preserve_rng_state(others: list[Any]) -> Iterator[None]:
    """Undo what is drawn in this block from the host's global generators, and from some others."""
    generators = [*_host_globals().values(), *others]
    states = list(map(get_state, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states):
            set_state(generator, state)


def other_devices(names: Names) -> list[torch.device]:
    """Return a device of each kind that the models are on, such as MPS, but the CPU and CUDA."""
    by_kind = {}
    for tree in names.trees.values():
        for parameter in tree.parameters.values():
            if not (parameter.is_cpu or parameter.is_cuda or parameter.is_meta):
                by_kind[parameter.device.type] = parameter.device
    return list(by_kind.values())


def _module_with_generator(device: torch.device) -> Any:
    """Return torch's module for a kind of device, such as torch.mps, if it has a generator."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None


def capture_devices(names: Names) -> dict[str, bytes]:
    """Return the generator's state for each of the `other_devices`, by its kind."""
    return {
        device.type: to_bytes(module.get_rng_state(device))
        for device in other_devices(names)
        if (module := _module_with_generator(device))
    }


def plan_devices(
    names: Names, states: dict[str, Any], problems: list[str]
) -> list[Callable[[], None]]:
    """Return functions that restore the generators of the `other_devices`.

    One that cannot be restored gets a line in `problems`.
    """
    restorers: list[Callable[[], None]] = []
    for device in other_devices(names):
        module = _module_with_generator(device)
        if module and _is_device_state(states.get(device.type)):
            restorers.append(partial(module.set_rng_state, _to_tensor(states[device.type]), device))
        else:
            problems.append(
                f"The {device.type} generator was not restored: the checkpoint has none."
            )
    return restorers


def uses_cudnn_dropout(module: nn.Module) -> bool:
    """Return whether a module drops out with cuDNN's own generator, which nobody can read.

    cuDNN does so between the levels of a recurrent layer.
    """
    if not (isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1):
        return False
    is_on_cuda = any(parameter.is_cuda for parameter in module.parameters())
    return is_on_cuda and bool(torch.backends.cudnn.enabled)
