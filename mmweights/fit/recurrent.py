"""Stand-ins for the recurrent layers of an accelerator, which cannot run on fake tensors.

Torch hands cuDNN the addresses of the weights and has no fake kernel for its backward pass, nor
for the fused GRU cell. It would also keep a fake dropout state for the real steps that follow.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmweights.fit import private
from mmweights.tensors.layout import tensors_in

CAVEAT = "The peak is too low: a fused RNN keeps a workspace of unknown size."


@contextmanager
def stand_ins(caveats: set[str]) -> Iterator[None]:
    """Replace torch's recurrent functions within the block. Using one adds to `caveats`."""
    # A function mode would miss the layers that activation checkpointing runs again in backward.
    with ExitStack() as undo:
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu", "gru_cell"):
            real = getattr(private.layer_functions, name)
            setattr(private.layer_functions, name, partial(_stand_in, real, caveats))
            undo.callback(setattr, private.layer_functions, name, real)
        layer: Any = nn.RNNBase
        undo.callback(setattr, layer, "flatten_parameters", layer.flatten_parameters)
        layer.flatten_parameters = lambda _: None
        yield


def has_fake_kernels(device: torch.device) -> bool:
    return device.type == "cpu"


def _stand_in(real: Callable[..., Any], caveats: set[str], inputs: Tensor, *args: Any) -> Any:
    """Return tensors of the shapes that a recurrent function would return."""
    if has_fake_kernels(inputs.device):
        return real(inputs, *args)
    caveats.add(CAVEAT)
    is_cell = real.__name__.endswith("_cell")
    if not is_cell and isinstance(args[1], Tensor | tuple):
        args = args[1:]  # A packed sequence's batch sizes come before the hidden state.
    # Now the arguments are the hidden state and the weights, and for a layer then has_biases and
    # num_layers. A cell returns its new state. A layer returns its output before that.
    shapes = [state.shape for state in tensors_in(args[0])]
    if not is_cell:
        shapes.insert(0, _output_shape(inputs, state_shape=shapes[0], layer_count=args[3]))
    tensors = _autocast(tensors_in((inputs, args)), inputs.device.type)
    outputs = _Layer.apply(shapes, *tensors)  # type: ignore[no-untyped-call]
    return outputs[0] if is_cell else outputs


def _output_shape(inputs: Tensor, state_shape: torch.Size, layer_count: int) -> torch.Size:
    directions = state_shape[0] // layer_count  # There is a state for each layer and direction.
    return torch.Size([*inputs.shape[:-1], directions * state_shape[-1]])


def _autocast(tensors: list[Tensor], device_type: str) -> list[Tensor]:
    """Return tensors as autocast would hand them to the real kernel."""
    is_available = torch.amp.is_autocast_available(device_type)
    if not (is_available and torch.is_autocast_enabled(device_type)):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return [tensor if tensor.dtype is torch.float64 else tensor.to(dtype) for tensor in tensors]


class _Layer(torch.autograd.Function):
    """A function that only allocates: outputs going forward, and gradients going backward.

    In between it keeps its inputs and its output alive.
    """

    @staticmethod
    def forward(ctx: Any, shapes: list[torch.Size], *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(tensors[0].new_empty(shape) for shape in shapes)
        ctx.save_for_backward(*tensors, outputs[0])
        return outputs

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:])
        gradients = [
            tensor.new_empty(tensor.shape) if needs_gradient else None
            for tensor, needs_gradient in inputs
        ]
        return None, *gradients  # The first is for `shapes`.
