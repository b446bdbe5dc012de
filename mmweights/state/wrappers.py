"""All that is known of the things that wrap models, optimizers, schedulers and data loaders.

That includes all of Accelerate's wrappers, which are told by their attributes and never imported.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mmweights.errors import CheckpointError
from mmweights.format import containers
from mmweights.state import private


class Wrapping(NamedTuple):
    """How a wrapper holds the real module."""

    attribute: str
    shows_in_keys: bool  # The keys of its state_dict have that attribute's name in them.


_MODULE_WRAPPERS = {  # By the full name of the class.
    "torch.nn.parallel.data_parallel.DataParallel": Wrapping("module", True),
    "torch.nn.parallel.distributed.DistributedDataParallel": Wrapping("module", True),
    "torch._dynamo.eval_frame.OptimizedModule": Wrapping("_orig_mod", True),
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": Wrapping(
        "_checkpoint_wrapped_module", False
    ),
    "lightning.fabric.wrappers._FabricModule": Wrapping("_original_module", False),
    "lightning_fabric.wrappers._FabricModule": Wrapping("_original_module", False),
}
DDP_PREFIX = "module."  # A user may name a submodule so too, and only the model can tell.
# No user's submodule has one of these names.
_UNMISTAKABLE_ATTRIBUTES = {
    "_forward_module",  # Fabric's. Format 2 has it in the names of an optimizer's parameters.
    *(attribute for attribute, _ in _MODULE_WRAPPERS.values() if attribute.startswith("_")),
}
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


# Models.


def module_attribute(kind: type) -> Wrapping | None:
    """Return how a class of module holds the real one, or None if it is no wrapper."""
    _refuse_unsupported(kind)
    for base in kind.__mro__:
        if wrapping := _MODULE_WRAPPERS.get(f"{base.__module__}.{base.__qualname__}"):
            return wrapping
    return None


def bare_name(name: str) -> str:
    """Return a weight's name without the wrappers that can be told with no model at hand."""
    return ".".join(part for part in name.split(".") if part not in _UNMISTAKABLE_ATTRIBUTES)


def may_hold_local_gradients(model: nn.Module) -> bool:
    """Return whether DDP's last forward pass was one that averages no gradients, as in no_sync."""
    return getattr(model, "require_forward_param_sync", True) is False


# Optimizers.


def inner_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside wrappers that only pass state through, such as Accelerate's.

    Raise if this is no optimizer at all, or one that is not supported.
    """
    _refuse_unsupported(type(optimizer))
    has_state = hasattr(optimizer, "state_dict") and hasattr(optimizer, "load_state_dict")
    is_another_argument = isinstance(optimizer, nn.Module | LRScheduler)
    if not has_state or (is_another_argument and not hasattr(optimizer, "param_groups")):
        raise TypeError(
            "opt must be an optimizer, or a dict or list of them; found "
            f"{type(optimizer).__name__}. The order of the arguments is model, opt, path."
        )
    wrapped = getattr(optimizer, "optimizer", None)
    return inner_optimizer(wrapped) if isinstance(wrapped, Optimizer) else optimizer


def optimizer_class_name(optimizer: Any) -> str:
    """Return the name of an optimizer's class. Accelerate's wrapper does not count as one."""
    return type(optimizer.optimizer if _is_accelerates(optimizer) else optimizer).__name__


def optimizers_in(outermost: Any) -> list[Any]:
    """Return an object and all within it that act as optimizers, outer ones first.

    A record numbers them by their positions here, so this order is part of the format.
    """
    found = [outermost]
    seen = {id(outermost)}
    for holder in found:  # This list grows as the loop runs.
        for candidate in _attributes_and_their_items(holder):
            if _is_like_optimizer(type(candidate)) and id(candidate) not in seen:
                seen.add(id(candidate))
                found.append(candidate)
    return found


def _attributes_and_their_items(holder: Any) -> Iterator[Any]:
    """Yield an object's attributes, and the items of those dicts and lists that have optimizers."""
    for name, attribute in getattr(holder, "__dict__", {}).items():
        # Only these three: to look into more would change the numbers that records hold.
        if isinstance(attribute, dict | list | tuple) and name != "state":
            items = containers.child_values(attribute)
            # By their types first, as this may be a replay buffer's million items.
            if any(map(_is_like_optimizer, set(map(type, items)))):
                yield from items
        yield attribute


def _is_like_optimizer(kind: type) -> bool:
    if issubclass(kind, Optimizer):
        return True
    has_methods = hasattr(kind, "step") and hasattr(kind, "load_state_dict")
    return has_methods and not issubclass(kind, nn.Module | LRScheduler)


def torch_optimizers(outermost: Any) -> list[Optimizer]:
    """Return those of `optimizers_in` that derive from torch's class. Any may be given state."""
    return [optimizer for optimizer in optimizers_in(outermost) if isinstance(optimizer, Optimizer)]


def leaf_optimizers(outermost: Any) -> list[Optimizer]:
    """Return those of `torch_optimizers` that have parameter groups of their own."""
    return [each for each in torch_optimizers(outermost) if "param_groups" in vars(each)]


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """Return an optimizer's parameter groups, or those of all the optimizers within it."""
    if hasattr(optimizer, "param_groups"):
        return optimizer.param_groups  # type: ignore[no-any-return]
    return [group for leaf in leaf_optimizers(optimizer) for group in leaf.param_groups]


def holds_optimizers(value: Any) -> bool:
    """Return whether an object has optimizers inside, and is not one or their scheduler."""
    if isinstance(value, LRScheduler | Optimizer | nn.Module):
        return False
    # Accelerate's wrapper of a scheduler holds optimizers only to watch them.
    if _is_accelerates(value) and hasattr(value, "scheduler"):
        return False
    return bool(leaf_optimizers(value))


def _is_accelerates(wrapper: Any) -> bool:
    return hasattr(wrapper, "gradient_state")


# Data loaders.


def inner_loader(loader: Any) -> Any:
    """Return the loader inside Accelerate's wrapper, or any other loader itself."""
    return getattr(loader, "base_dataloader", loader)


def loader_epoch(loader: Any) -> int | None:
    """Return the epoch that Accelerate's wrapper is to go on with, or None for other loaders."""
    if inner_loader(loader) is loader or not hasattr(loader, "iteration"):
        return None
    # Accelerate calls an epoch finished at its last batch, but counts it only after that.
    is_on_last_batch = (
        loader.gradient_state.active_dataloader is loader and loader.end_of_dataloader
    )
    epoch: int = loader.iteration
    return epoch + 1 if is_on_last_batch else epoch


def set_loader_epoch(loader: Any, epoch: int) -> None:
    """Give Accelerate's wrapper its `loader_epoch` back. Any other loader stays as it is."""
    if inner_loader(loader) is not loader:
        loader.set_epoch(epoch)


def refresh_loader_state(loader: Any) -> None:
    """Have Accelerate's wrapper report the state that the loader inside it has been given.

    It would otherwise report the first batch until it has had the next.
    """
    inner = inner_loader(loader)
    if inner is not loader:
        loader.dl_state_dict = private.unstarted_state(inner) or inner.state_dict()
