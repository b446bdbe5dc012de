"""One line for Hugging Face's Trainer: attach(trainer)."""

from transformers import Trainer

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.transformers import private
from mmweights.transformers.attachment import Attachment

__all__ = ["attach"]


def attach(trainer: Trainer, *, mirror: StrPath | None = None, resume: bool = False) -> None:
    """Have a Trainer save and resume through mmweights. Call this before `train`.

    Args:
        mirror: A bucket's URL or a directory that gets a copy of each checkpoint.
        resume: Have `train()` go on from the newest intact checkpoint, or start if there is none.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"expected a transformers.Trainer; found {type(trainer).__name__}")
    private.require_support(trainer)
    run = arguments.to_path(trainer.args.output_dir or "")
    attachment = Attachment(arguments.to_mirror(mirror, run), arguments.flag(resume, "resume"))
    private.install_overrides(trainer, attachment)
