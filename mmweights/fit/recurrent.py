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
    # A function mode would miss the layers that activation checkpointing runs again in backward.
    with ExitStack() as undo:
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu", "gru_cell"):
            real = getattr(private.layer_functions, name)
            setattr(private.layer_functions, name, partial(_run, real, caveats))
            undo.callback(setattr, private.layer_functions, name, real)
        layer: Any = nn.RNNBase
        undo.callback(setattr, layer, "flatten_parameters", layer.flatten_parameters)
        layer.flatten_parameters = lambda _: None
        yield


def has_fake_kernels(device: torch.device) -> bool:
    return device.type == "cpu"


def _run(real: Callable[..., Any], caveats: set[str], inputs: Tensor, *args: Any) -> Any:
    if has_fake_kernels(inputs.device):
        return real(inputs, *args)
    caveats.add(CAVEAT)
    is_cell = real.__name__.endswith("_cell")
    if not is_cell and isinstance(args[1], Tensor | tuple):
        args = args[1:]  # A packed sequence's batch sizes come before the hidden state.
    shapes = [state.shape for state in tensors_in(args[0])]
    if not is_cell:
        directions = shapes[0][0] // args[3]  # There is a state for each layer and direction.
        shapes.insert(0, torch.Size([*inputs.shape[:-1], directions * shapes[0][-1]]))
    tensors, kind = tensors_in((inputs, args)), inputs.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        lower = torch.get_autocast_dtype(kind)
        tensors = [t if t.dtype is torch.float64 else t.to(lower) for t in tensors]
    outputs = _Layer.apply(shapes, *tensors)  # type: ignore[no-untyped-call]
    return outputs[0] if is_cell else outputs


class _Layer(torch.autograd.Function):
    """Makes the outputs and the gradients, and keeps the inputs and the output in between."""

    @staticmethod
    def forward(ctx: Any, shapes: list[torch.Size], *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(tensors[0].new_empty(shape) for shape in shapes)
        ctx.save_for_backward(*tensors, outputs[0])
        return outputs

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.saved_tensors, ctx.needs_input_grad[1:])
        return None, *(tensor.new_empty(tensor.shape) if need else None for tensor, need in wanted)
