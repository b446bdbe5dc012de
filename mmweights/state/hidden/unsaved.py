"""State that a resume can see and that no checkpoint holds. All that it can do is name it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from mmweights.errors import join_first_few
from mmweights.format import contents
from mmweights.format.records import Contents
from mmweights.state import generators, wrappers
from mmweights.state.live import Live, optimizer_label


def warnings(live: Live, saved: Contents, with_rng: bool) -> Iterator[str]:
    if orphans := [n for n, opt in live.optimizers.items() if _lacks_scheduler(opt, live, saved)]:
        yield (
            f"A scheduler drives {join_first_few(map(optimizer_label, orphans))}, but was passed "
            "neither to "
            "the save nor to this load, so it starts afresh. Pass it to both in extra."
        )
    modules = live.names.modules() if with_rng and saved.rng else ()
    dropping = [(prefix, m) for prefix, m in modules if generators.uses_cudnn_dropout(m)]
    if layers := [prefix.rstrip(".") or type(m).__name__ for prefix, m in dropping]:
        yield (
            f"The resume is not exact: cuDNN keeps the dropout state of {join_first_few(layers)} "
            "to "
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
