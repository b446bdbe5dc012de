"""State that a resume can see and that no checkpoint holds. All that it can do is name it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mmweights.errors import some
from mmweights.format import contents
from mmweights.format.records import Contents
from mmweights.ranks import shards
from mmweights.state import wrappers
from mmweights.state.handlers import generators
from mmweights.state.handlers.optimizer_record import parameters
from mmweights.state.live import Live, optimizer_label
from mmweights.tensors import layout
from mmweights.transfer.devices import QueuedScalar

_SAMPLED = 8  # Gradients looked at, where they are zeroed and not dropped.


def ask_if_cleared(live: Live) -> Callable[[], bool]:
    """Return a function that tells whether the optimizers' gradients are now None or zero.

    Only that function waits for a GPU.
    """
    trained = (p for opt in live.optimizers.values() for p in parameters(opt))
    gradients = [p.grad for p in trained if p.is_leaf and p.grad is not None]
    sample = gradients[:: len(gradients) // _SAMPLED + 1]
    if any(not layout.is_copyable(g) or shards.why_unsaveable(g) for g in sample):
        return lambda: False
    parts = [shards.local_part(gradient)[0] for gradient in sample if not gradient.is_meta]
    answers = [QueuedScalar(_is_any_set(part)) for part in parts]
    return lambda: not any(map(float, answers))


def _is_any_set(tensor: Tensor) -> Tensor:
    answer = torch.empty((), dtype=torch.bool, device=tensor.device)
    return torch.any(tensor.detach(), out=answer)


def warnings(live: Live, saved: Contents, was_cleared: bool, with_rng: bool) -> Iterator[str]:
    # A loop that saves with gradients in place clears them before its next backward pass.
    # Before its first step, any loop has none.
    if live.optimizers and was_cleared and saved.step and not ask_if_cleared(live)():
        yield (
            "The parameters have gradients from before this load, and had none when they were "
            "saved. The next backward pass would add to them: call zero_grad() before the load."
        )
    if orphans := [n for n, opt in live.optimizers.items() if _lacks_scheduler(opt, live, saved)]:
        yield (
            f"A scheduler drives {some(map(optimizer_label, orphans))}, but was passed neither to "
            "the save nor to this load, so it starts afresh. Pass it to both in extra."
        )
    modules = live.names.modules() if with_rng and saved.rng else ()
    dropping = [(prefix, m) for prefix, m in modules if generators.uses_cudnn_dropout(m)]
    if layers := [prefix.rstrip(".") or type(m).__name__ for prefix, m in dropping]:
        yield (
            f"The resume is not exact: cuDNN keeps the dropout state of {some(layers)} to "
            "itself. Stack single layers with nn.Dropout between them instead."
        )


def _lacks_scheduler(optimizer: Any, live: Live, saved: Contents) -> bool:
    # Schedulers set this.
    if not any("initial_lr" in group for group in wrappers.groups_of(optimizer)):
        return False
    cores = wrappers.optimizers_in(optimizer)
    if any(_refers_to(value, cores, 3) for value in live.objects.values()):
        return False
    # Its state may be there for the caller to restore, or be named already as not passed.
    if saved.objects.keys() - live.objects.keys():
        return False
    wrapping = {key: record for key, record in saved.objects.items() if "schedulers" not in record}
    return not contents.has_key(
        {"plain": saved.extra, "objects": wrapping, "wrappers": saved.optimizers}, "last_epoch"
    )


def _refers_to(value: Any, optimizers: list[Any], depth: int) -> bool:
    if any(value is optimizer for optimizer in optimizers):
        return True
    if not depth or isinstance(value, nn.Module | Tensor):
        return False
    held = value[:8] if type(value) in (list, tuple) else getattr(value, "__dict__", {}).values()
    return any(_refers_to(item, optimizers, depth - 1) for item in held)
