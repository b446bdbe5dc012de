"""The Trainer's private methods that are overridden or called. It has no public hook for storage.

The overrides go beneath the user's class, so that a subclass's own still run around them.
"""

import copy
import inspect
import os
from pathlib import Path
from typing import Any

import transformers
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from mmweights.errors import CheckpointError
from mmweights.loading import load_flat
from mmweights.ranks import shards
from mmweights.sources import detect
from mmweights.state import pretrained
from mmweights.state.names import Tree
from mmweights.store.url import Location
from mmweights.transformers import folders, resuming
from mmweights.transformers.attachment import Attachment, all_ranks

# Each method, with the parameters that it is expected to begin with.
_METHODS = {
    "train": "resume_from_checkpoint",
    "_save_checkpoint": "model trial",
    "_save": "output_dir state_dict",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_scaler": "output_dir",
    "_save_rng_state": "output_dir",
    "_push_from_checkpoint": "checkpoint_folder",
    "_get_output_dir": "trial",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_rng_state": "checkpoint",
    "_load_best_model": "",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial",
    "_finalize_training": "",
}
_TOKENS = ("hub_token", "push_to_hub_token", "token", "use_auth_token")
_Base: Any = Trainer


def require_support(trainer: Any) -> None:
    """Raise if this version of transformers, or this Trainer's set-up, cannot be attached to."""
    for name, parameters in _METHODS.items():
        method = getattr(Trainer, name, None)
        expected = ["self", *parameters.split()]
        found = list(inspect.signature(method).parameters) if method else []
        if found[: len(expected)] != expected:
            raise CheckpointError(
                f"mmweights cannot attach to transformers {transformers.__version__}: its Trainer "
                f"has no {name}({', '.join(expected)}). Version 5.27 is known to work."
            )
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    unsupported = {
        "DeepSpeed, which keeps the optimizer's state to itself": trainer.is_deepspeed_enabled,
        "FSDP1, whose flat shards have no names; set fsdp_version to 2": trainer.is_fsdp_enabled
        and getattr(plugin, "fsdp_version", 1) != 2,
        "XLA devices": trainer.args.device.type == "xla",
    }
    if reason := next((reason for reason, is_so in unsupported.items() if is_so), None):
        raise CheckpointError(f"mmweights does not support {reason}")


def install_overrides(trainer: Any, mirror: Location | None) -> None:
    """Give a Trainer a class that has the overrides between its own class and `Trainer`."""
    if not isinstance(trainer, _TrainerOverrides):
        old = type(trainer)
        bases = (_TrainerOverrides,) if old is Trainer else (old, _TrainerOverrides)
        trainer.__class__ = type(old.__name__, bases, {"__module__": old.__module__})
    trainer._mmweights = Attachment(mirror)


def _without_tokens(args: Any) -> Any:
    """Return a copy of the training arguments that holds no key to the Hub."""
    clean = copy.copy(args)
    for name, value in vars(args).items():
        if name in _TOKENS:
            setattr(clean, name, None)
        elif type(value) is dict:  # Such as TRL's model_init_kwargs.
            setattr(clean, name, {key: item for key, item in value.items() if key not in _TOKENS})
    return clean


class _TrainerOverrides(_Base):  # type: ignore[misc]
    """Sends a Trainer's saves and loads to its `Attachment`."""

    _mmweights: Attachment
    args: Any
    control: Any

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = self._mmweights.resume_from(resume_from_checkpoint, Path(self.args.output_dir))
        with self._mmweights.training():
            return super().train(folder, *args, **kwargs)

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        attachment = self._mmweights
        signals = attachment.signals()
        if any(signals):
            self.control.should_evaluate &= self.control.should_save  # There is little time.
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        attachment.warn_if_rewritten()
        if any(signals):
            if attachment.saved_step != self.state.global_step:
                self._save_checkpoint(model, trial)
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            attachment.exit(signals)
        attachment.raise_failure()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._mmweights.wait()  # It may delete all but the best.
        return super()._finalize_training(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        attachment = self._mmweights
        output_dir = self._get_output_dir(trial=trial)
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        best = os.path.join(output_dir, f"{folders.PREFIX}-{self.state.best_global_step}")
        if self.state.best_global_step == self.state.global_step or os.path.exists(best):
            self.state.best_model_checkpoint = best
        with attachment.staging(Path(output_dir), self.state.global_step) as staged:
            self._write_side_files(staged)
            folder = attachment.save(self, Path(output_dir), staged, self._has_weights(staged))
        if self.args.push_to_hub:
            attachment.wait(for_mirror=False)
            self._push_from_checkpoint(str(folder))
        elif not self.is_in_train:
            attachment.wait()

    def _write_side_files(self, staged: Path) -> None:
        """Have the Trainer, and a subclass's overrides, write all that mmweights does not."""
        args = self.args
        try:
            self._mmweights.without_weights = self._can_write_the_weights()
            self.args = _without_tokens(args)  # The Trainer pickles them beside the model.
            self.save_model(str(staged), _internal_call=True)
        finally:
            self.args = args
            self._mmweights.without_weights = False
        if not self.args.save_only_model:
            self._save_optimizer_and_scheduler(str(staged))
            self._save_scaler(str(staged))
            self._save_rng_state(str(staged))
        if self.is_world_process_zero():
            self._note_callbacks()
            self.state.save_to_json(str(staged / folders.STATE))

    def _has_weights(self, staged: Path) -> bool:
        """Return whether another library or a subclass has written the weights on any rank."""
        if not self._can_write_the_weights():
            return True
        (on_any_rank,) = all_ranks().any([detect.find(staged) is not None])
        return on_any_rank

    def _can_write_the_weights(self) -> bool:
        """Return False for adapters, quantized weights and shards, which their libraries write."""
        model = Tree(self.model).root
        is_special = pretrained.is_adapted(model) or getattr(model, "hf_quantizer", None)
        return not (is_special or self.is_fsdp_enabled or shards.any_sharded([model]))

    def _note_callbacks(self) -> None:
        """Put the state of each callback that has one into the Trainer's state."""
        saved = self.state.stateful_callbacks
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                if isinstance(saved.get(name), list):  # There are several of this class.
                    saved[name].append(callback.state())
                else:
                    saved[name] = callback.state()

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self._mmweights.without_weights or state_dict is not None:
            super()._save(output_dir, state_dict)
            return
        super()._save(output_dir, {})
        if self.args.should_save:
            for empty in Path(output_dir or "").glob("model.safetensors*"):
                empty.unlink()

    # A checkpoint of ours has these three in its own files. Any other caller needs the Trainer's.
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._mmweights.is_staging:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._mmweights.is_staging:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._mmweights.is_staging:
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not folders.is_ours(resume_from_checkpoint):
            if not self._load_stock_weights(resume_from_checkpoint):
                super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif not self.is_in_train:  # Otherwise they are loaded with the optimizer.
            resuming.load_weights(self, resume_from_checkpoint)

    def _load_stock_weights(self, folder: str) -> bool:
        """Load a stock folder's weights if mmweights can, and return whether it did.

        The Trainer's own load does not undo the renaming of weights, and so loses experts.
        """
        if not self._can_write_the_weights() or not detect.find(Path(folder)):
            return False
        load_flat(self.model, None, folder)
        return True

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and folders.is_ours(checkpoint):
            self._mmweights.restore_generators = resuming.load_training(self, checkpoint)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not folders.is_ours(checkpoint):
            super()._load_rng_state(checkpoint)
        elif self._mmweights.restore_generators:
            self._mmweights.restore_generators()

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if folders.is_ours(best):
            resuming.load_weights(self, best)
        elif not self._load_stock_weights(best):
            super()._load_best_model()
