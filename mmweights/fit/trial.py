"""Build a model and train it on fake tensors, for its peak memory and its checkpoint's size."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from mmweights.fit import private
from mmweights.fit.ledger import Kind, Ledger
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
    device: torch.device
    split: Counter[Kind]
    worst: int  # The position of the batch that needed most.
    checkpoint: int
    caveats: tuple[str, ...]

    @property
    def peak(self) -> int:
        return self.split.total()


def run(build: Callable[[], Any], step: Callable[..., Any], batches: Sequence[Any]) -> Trial:
    simulation = Simulation()
    ledger, peaks = simulation.ledger, []
    with torch.inference_mode(False), torch.enable_grad(), simulation.running():
        built = _built(build)
        models = [*names.named(built[0], "model").values()]
        opts = [*names.named(built[1], "opt").values()]
        extra = [*built[2].values()] if len(built) == 3 else []
        modules = [item for item in models + extra if isinstance(item, nn.Module)]
        stepping = [o for o in extra if isinstance(o, Optimizer)]
        stepping[:0] = map(wrappers.inner_optimizer, opts)
        _drop_values(modules, simulation)
        idle = _watch(stepping, ledger)

        def train(batch: Any) -> None:
            # The copy is fake, so it is counted, and the step may change it.
            step(*built, copy.deepcopy(batch))
            ledger.label(_weights(modules), "weights")
            ledger.label(_gradients(_weights(modules)), "gradients")
            ledger.label(tensors_in([o.state_dict() for o in stepping]), "optimizer")

        with private.usual_paths():
            ledger.start()
            train(batches[0])  # Makes the optimizer's state, which all later steps run beside.
            for batch in batches:
                train(batch)
                peaks.append(ledger.peak())
                ledger.start()
        if idle:
            raise ValueError(
                f"step never called {type(idle[0]).__name__}.step(). It must do one whole update, "
                "with all the micro-batches if gradients are accumulated."
            )
        checkpoint = _checkpoint_size(tensors_in([models, opts, extra], _saved_of))
        checkpoint += buffers.most_bytes(modules)
    caveats = tuple(sorted({*simulation.caveats, *_unseen(modules, stepping)}))
    worst = max(range(len(peaks)), key=lambda n: peaks[n][1].total())
    return Trial(*peaks[worst], worst, checkpoint, caveats)


def _unseen(modules: list[nn.Module], stepping: list[Any]) -> Iterator[str]:
    if any(isinstance(optimizer, LBFGS) for optimizer in stepping):
        yield "The peak is too low: LBFGS keeps up to 2 x history_size copies of the weights."
    # Torch takes that path only when nothing is watching its calls.
    layers = (layer for module in modules for layer in module.modules())
    if any(
        isinstance(m, nn.MultiheadAttention) and m.batch_first and not m.training for m in layers
    ):
        yield "The peak may be too low: torch's fused attention for inference is not followed."


def _built(build: Callable[[], Any]) -> tuple[Any, ...]:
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
    names.trees(built[0])
    if len(built) == 3 and not isinstance(built[2], Mapping):
        raise TypeError(f"build's extra must be a dict; found {type(built[2]).__name__}")
    return built


def _drop_values(modules: list[nn.Module], simulation: Simulation) -> None:
    """Or a small model would be trained for real, and branch as only its first steps do."""
    for parameter in (p for module in modules for p in module.parameters()):
        if not isinstance(parameter, private.FakeTensor):
            raise ValueError(
                "build must make a new model, and this one has real weights. Construct it inside "
                "build and load nothing: use from_config in place of from_pretrained."
            )
        simulation.values.forget(parameter)


def _watch(stepping: list[Any], ledger: Ledger) -> list[Optimizer]:
    """Label gradients before a step can clear them. Return the optimizers yet to step."""
    idle = [optimizer for optimizer in stepping if isinstance(optimizer, Optimizer)]

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        ledger.label(_gradients(parameters(optimizer)), "gradients")
        idle[:] = [other for other in idle if other is not optimizer]

    for optimizer in idle:
        optimizer.register_step_pre_hook(before_step)
    return idle


def _weights(modules: list[nn.Module]) -> list[Tensor]:
    return [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]


def _gradients(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]


def _saved_of(value: Any) -> list[Any]:
    """What a container holds, or an object's state and any tensors that it trains by itself."""
    if not hasattr(value, "state_dict"):
        return list(classes.held_by(value).values())
    return [value.state_dict(), parameters(value) if hasattr(value, "param_groups") else ()]


def _checkpoint_size(tensors: list[Tensor]) -> int:
    """Ties count once, and the views of a storage count for no more than all of it."""
    views: dict[torch.UntypedStorage, dict[Any, int]] = {}
    for tensor in tensors:
        if tensor.numel():
            view = byte_range(tensor), tensor.numel()
            views.setdefault(tensor.untyped_storage(), {})[view] = tensor.nbytes
    sizes = [
        min(sum(of.values()), max(storage.nbytes(), *of.values())) for storage, of in views.items()
    ]
    data = sum(size + -size % ALIGNMENT for size in sizes)
    return data + _FIXED_BYTES + _RECORD_BYTES * sum(map(len, views.values()))
