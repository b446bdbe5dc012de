"""All that is known of the things that wrap models, optimizers and data loaders."""

from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mmweights.errors import CheckpointError

# Wrappers by class name, with the attribute that holds the real module and whether
# state_dict() shows that attribute in its keys.
_WRAPPERS = {
    "torch.nn.parallel.data_parallel.DataParallel": ("module", True),
    "torch.nn.parallel.distributed.DistributedDataParallel": ("module", True),
    "torch._dynamo.eval_frame.OptimizedModule": ("_orig_mod", True),
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": (
        "_checkpoint_wrapped_module",
        False,
    ),
}
DDP_PREFIX = "module."  # A user may name a submodule so too, and only the model can tell.
# These keep part of their state on other ranks, in forms that only they can put together.
_UNSUPPORTED = {
    "FullyShardedDataParallel": "FSDP1 (FullyShardedDataParallel); use fully_shard (FSDP2)",
    "ZeroRedundancyOptimizer": "ZeroRedundancyOptimizer; use fully_shard (FSDP2)",
    "OSS": "FairScale's ZeRO optimizer (OSS)",
    "DeepSpeedEngine": "DeepSpeed's ZeRO engine",
    "DeepSpeedZeroOptimizer": "DeepSpeed's ZeRO optimizer",
    "DeepSpeedZeroOptimizer_Stage3": "DeepSpeed's ZeRO optimizer",
}


def _refuse_unsupported(kind: type) -> None:
    for base in kind.__mro__:
        if base.__name__ in _UNSUPPORTED:
            raise CheckpointError(f"mmweights does not support {_UNSUPPORTED[base.__name__]}")


def module_attribute(kind: type) -> tuple[str, bool] | None:
    _refuse_unsupported(kind)
    names = (f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)
    return next(filter(None, map(_WRAPPERS.get, names)), None)


def bare_name(name: str) -> str:
    """A weight's name without the wrappers that can be told with no model at hand."""
    marks = {attribute for attribute, _ in _WRAPPERS.values() if attribute.startswith("_")}
    return ".".join(part for part in name.split(".") if part not in marks)


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer inside a wrapper that only passes state through, such as Accelerate's."""
    _refuse_unsupported(type(optimizer))
    stateful = hasattr(optimizer, "state_dict") and hasattr(optimizer, "load_state_dict")
    misplaced = isinstance(optimizer, nn.Module | LRScheduler)
    if not stateful or (misplaced and not hasattr(optimizer, "param_groups")):
        raise TypeError(
            "opt must be an optimizer, or a dict or list of them; found "
            f"{type(optimizer).__name__}. The order of the arguments is model, opt, path."
        )
    wrapped = getattr(optimizer, "optimizer", None)
    return inner_optimizer(wrapped) if isinstance(wrapped, Optimizer) else optimizer


def torch_optimizers(optimizer: Any) -> list[Optimizer]:
    """An optimizer and those inside it, to any of which it may pass the state."""
    return [item for item in optimizers_in(optimizer) if isinstance(item, Optimizer)]


def optimizers_in(optimizer: Any) -> list[Any]:
    """The same, with the wrappers that do not derive from Optimizer."""
    found, pending = dict[int, Any](), [optimizer]
    for item in pending:
        if (item is optimizer or _is_like_optimizer(type(item))) and id(item) not in found:
            found[id(item)] = item
            for name, held in getattr(item, "__dict__", {}).items():
                if isinstance(held, dict | list | tuple) and name != "state":
                    items = held.values() if isinstance(held, dict) else held
                    # By their types first, as this may be a replay buffer's million items.
                    if any(map(_is_like_optimizer, set(map(type, items)))):
                        pending += items
                pending.append(held)
    return list(found.values())


def _is_like_optimizer(kind: type) -> bool:
    if issubclass(kind, Optimizer):
        return True
    has_methods = hasattr(kind, "step") and hasattr(kind, "load_state_dict")
    return has_methods and not issubclass(kind, nn.Module | LRScheduler)


def wraps_scheduler(value: Any) -> bool:
    """Return whether this is Accelerate's wrapper, which holds optimizers only to watch them."""
    return hasattr(value, "gradient_state") and hasattr(value, "scheduler")


def may_hold_local_gradients(model: nn.Module) -> bool:
    """Return whether DDP's last forward pass was one that averages no gradients, as in no_sync."""
    return getattr(model, "require_forward_param_sync", True) is False


def leaf_optimizers(optimizer: Any) -> list[Optimizer]:
    """Those of them that have parameter groups of their own."""
    return [found for found in torch_optimizers(optimizer) if "param_groups" in vars(found)]


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    if hasattr(optimizer, "param_groups"):
        return optimizer.param_groups  # type: ignore[no-any-return]
    return [group for core in leaf_optimizers(optimizer) for group in core.param_groups]


def inner_loader(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)  # Accelerate's wrapper.
