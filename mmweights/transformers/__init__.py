"""One line for Hugging Face's Trainer: attach(trainer)."""

from transformers import Trainer

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.transformers import private

__all__ = ["attach"]


def attach(trainer: Trainer, *, mirror: StrPath | None = None) -> None:
    """Have a Trainer save and resume through mmweights. Call this before `train`.

    Args:
        mirror: A bucket's URL or a directory that gets a copy of each checkpoint.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"expected a transformers.Trainer; found {type(trainer).__name__}")
    private.require_support(trainer)
    run = arguments.to_path(trainer.args.output_dir or "")
    private.install_overrides(trainer, arguments.to_mirror(mirror, run))
