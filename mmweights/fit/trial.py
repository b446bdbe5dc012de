"""Build a model and train it on fake tensors, for its peak memory and its checkpoint's size."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from mmweights.fit import private
from mmweights.fit.ledger import Ledger, Peak
from mmweights.fit.simulation import Simulation
from mmweights.format.records import ALIGNMENT
from mmweights.state import names, wrappers
from mmweights.state.hidden import buffers
from mmweights.state.optimizers.record import parameters
from mmweights.tensors import classes
from mmweights.tensors.layout import tensors_in
from mmweights.transfer.views import byte_range

# Allowances for the manifest: its frame with the random number generators, and a tensor's record.
_FIXED_BYTES = 16 << 10
_RECORD_BYTES = 256


@dataclass(frozen=True)
class Trial:
    """What training on some batches needed."""

    peak: Peak
    worst_batch: int  # The position of the batch that reached the peak.
    checkpoint_size: int
    caveats: tuple[str, ...]


@dataclass(frozen=True)
class _Training:
    """What the user's `build` made."""

    built: tuple[Any, ...]  # As it was returned, and as `step` takes it.
    saved: list[Any]  # The models, the optimizers and the values of `extra`.
    modules: list[nn.Module]  # Those among all these.
    optimizers: list[Any]  # Likewise, and without their wrappers.


def run(build: Callable[[], Any], step: Callable[..., Any], batches: Sequence[Any]) -> Trial:
    """Call `build`, and then `step` for each batch, all in a simulation."""
    simulation = Simulation()
    ledger = simulation.ledger
    with torch.inference_mode(False), torch.enable_grad(), simulation.running():
        training = _sort_out(_call_build(build))
        _forget_weights(training.modules, simulation)
        yet_to_step = _watch_steps(training.optimizers, ledger)
        peaks = []
        with private.usual_paths():
            ledger.start()
            # This makes the optimizer's state, which all later steps run beside.
            _train(training, step, batches[0], ledger)
            for batch in batches:
                _train(training, step, batch, ledger)
                peaks.append(ledger.peak())
                ledger.start()
        if yet_to_step:
            raise ValueError(
                f"step never called {type(yet_to_step[0]).__name__}.step(). It must do one whole "
                "update, with all the micro-batches if gradients are accumulated."
            )
        checkpoint_size = _checkpoint_size(tensors_in(training.saved, _saved_parts))
        checkpoint_size += buffers.most_bytes(training.modules)
    caveats = simulation.caveats | set(_unsimulated_memory(training))
    worst = max(range(len(peaks)), key=lambda position: peaks[position].size)
    return Trial(peaks[worst], worst, checkpoint_size, tuple(sorted(caveats)))


def _call_build(build: Callable[[], Any]) -> tuple[Any, ...]:
    """Return what `build` returns, once that has been checked."""
    try:
        built = build()
    except RuntimeError as error:
        if "subclass Uninitialized" not in str(error):
            raise
        raise ValueError("will_it_fit cannot run lazy modules; give their sizes") from error
    if not isinstance(built, tuple) or len(built) not in (2, 3):
        raise TypeError(
            f"build must return (model, opt) or (model, opt, extra); found {type(built).__name__}"
        )
    names.trees(built[0])  # This raises for anything that is not a model.
    if len(built) == 3 and not isinstance(built[2], Mapping):
        raise TypeError(f"build's extra must be a dict; found {type(built[2]).__name__}")
    return built


def _sort_out(built: tuple[Any, ...]) -> _Training:
    """Find the modules and the optimizers in (model, opt) or (model, opt, extra)."""
    models = list(names.named(built[0], "model").values())
    given_optimizers = list(names.named(built[1], "opt").values())
    extra = list(built[2].values()) if len(built) == 3 else []
    modules = [value for value in models + extra if isinstance(value, nn.Module)]
    optimizers = [wrappers.inner_optimizer(optimizer) for optimizer in given_optimizers]
    optimizers += [value for value in extra if isinstance(value, Optimizer)]
    return _Training(built, models + given_optimizers + extra, modules, optimizers)


def _forget_weights(modules: list[nn.Module], simulation: Simulation) -> None:
    """Drop the values that were computed for small parameters, and refuse real ones.

    A small model would otherwise be trained for real, and branch as only its first steps do.
    """
    for module in modules:
        for parameter in module.parameters():
            if not isinstance(parameter, private.FakeTensor):
                raise ValueError(
                    "build must make a new model, and this one has real weights. Construct it "
                    "inside build and load nothing: use from_config in place of from_pretrained."
                )
            simulation.values.forget(parameter)


def _watch_steps(optimizers: list[Any], ledger: Ledger) -> list[Optimizer]:
    """Have gradients labelled at each step, before it can clear them.

    Return a list of the optimizers, from which each is removed when it steps.
    """
    yet_to_step = [optimizer for optimizer in optimizers if isinstance(optimizer, Optimizer)]

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        ledger.label(_gradients(parameters(optimizer)), "gradients")
        yet_to_step[:] = [other for other in yet_to_step if other is not optimizer]

    for optimizer in yet_to_step:
        optimizer.register_step_pre_hook(before_step)
    return yet_to_step


def _train(training: _Training, step: Callable[..., Any], batch: Any, ledger: Ledger) -> None:
    """Do one step, and label the storages that it leaves."""
    # The copy is fake, so it is counted, and the step may change it.
    step(*training.built, copy.deepcopy(batch))
    weights = _weights(training.modules)
    ledger.label(weights, "weights")
    ledger.label(_gradients(weights), "gradients")
    states = [optimizer.state_dict() for optimizer in training.optimizers]
    ledger.label(tensors_in(states), "optimizer")


def _weights(modules: list[nn.Module]) -> list[Tensor]:
    weights: list[Tensor] = []
    for module in modules:
        weights += module.parameters()
        weights += module.buffers()
    return weights


def _gradients(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]


def _unsimulated_memory(training: _Training) -> Iterator[str]:
    """Yield a caveat for each known use of memory that a short simulation does not show."""
    if any(isinstance(optimizer, LBFGS) for optimizer in training.optimizers):
        yield "The peak is too low: LBFGS keeps up to 2 x history_size copies of the weights."
    for module in training.modules:
        if any(map(_may_use_fused_attention, module.modules())):
            yield "The peak may be too low: torch's fused attention for inference is not followed."


def _may_use_fused_attention(layer: nn.Module) -> bool:
    """Return whether a layer has a path that torch takes only when nothing watches its calls."""
    return isinstance(layer, nn.MultiheadAttention) and layer.batch_first and not layer.training


def _saved_parts(value: Any) -> list[Any]:
    """Return what a container holds, or an object's state and any tensors that it trains."""
    if not hasattr(value, "state_dict"):
        return list(classes.held_by(value).values())
    if hasattr(value, "param_groups"):
        return [value.state_dict(), parameters(value)]
    return [value.state_dict()]


def _checkpoint_size(tensors: list[Tensor]) -> int:
    """Return the size of a checkpoint of these tensors.

    Ties count once, and the views of a storage count for no more than all of it.
    """
    view_sizes: dict[torch.UntypedStorage, dict[Any, int]] = {}
    for tensor in tensors:
        if tensor.numel():
            view = (byte_range(tensor), tensor.numel())
            view_sizes.setdefault(tensor.untyped_storage(), {})[view] = tensor.nbytes
    total = _FIXED_BYTES
    for storage, sizes in view_sizes.items():
        most = max(storage.nbytes(), *sizes.values())  # An expanded view exceeds its storage.
        size = min(sum(sizes.values()), most)
        padding = -size % ALIGNMENT
        total += size + padding + _RECORD_BYTES * len(sizes)
    return total
