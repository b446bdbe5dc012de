"""What a stateful data loader needs, besides its state_dict, to resume exactly."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from mmweights.errors import warn
from mmweights.state import rng

# These draw an epoch's order when it starts, and keep no record of what they drew it from.
_FORGETFUL = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def _base(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)  # Accelerate's wrapper.


def is_stateless(value: Any) -> bool:
    """Accelerate's wrapper has a state_dict method even around a loader that has none."""
    return isinstance(value, DataLoader) and not hasattr(_base(value), "state_dict")


def capture(loader: Any, label: str) -> dict[str, Any]:
    sampler = getattr(_base(loader).batch_sampler, "sampler", _base(loader).sampler)
    if type(sampler) in _FORGETFUL:
        warn(
            f"{label} would resume in the middle of an epoch in another order: torch's "
            f"{type(sampler).__name__} has no state. Use StatefulDataLoader(shuffle=True), or a "
            "sampler with state_dict() and load_state_dict()."
        )
    left_out: dict[str, Any] = {}
    # Each epoch draws its workers' seed from this, which the sampler's state does not cover.
    if isinstance(generator := _base(loader).generator, torch.Generator):
        left_out["generator"] = rng.get_state(generator)
    if _base(loader) is not loader and hasattr(loader, "iteration"):
        # Accelerate calls an epoch finished at its last batch, but counts it only after that.
        on_last = loader.gradient_state.active_dataloader is loader and loader.end_of_dataloader
        left_out["epoch"] = loader.iteration + on_last
    return left_out


def finish(loader: Any, left_out: dict[str, Any]) -> None:
    """Call after load_state_dict, and before the global generators are put back."""
    base = _base(loader)
    if base is not loader and "epoch" in left_out:
        loader.set_epoch(left_out["epoch"])
    # A loader only notes its state, and draws a seed when it next starts, which the run that never
    # stopped did not do. Asking for its state starts it now.
    state = base.state_dict()
    if base is not loader:
        loader.dl_state_dict = state  # Or a save before the next batch would hold the first.
    if "generator" in left_out and base.generator is not None:
        rng.set_state(base.generator, left_out["generator"])
