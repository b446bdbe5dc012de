"""The Trainer's private methods that are overridden or called. It has no public hook for storage.

The overrides go beneath the user's class, so that a subclass's own still run around them.
"""

import copy
import inspect
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from mmweights.errors import CheckpointError, MirrorError
from mmweights.loading import load_flat
from mmweights.ranks import shards
from mmweights.ranks.channel import connect, everyone
from mmweights.sources import detect
from mmweights.state import pretrained
from mmweights.state.names import Tree
from mmweights.store.url import Location
from mmweights.transformers import folders
from mmweights.transformers.attachment import Attachment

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
    for name, first in _METHODS.items():
        method, expected = getattr(Trainer, name, None), ["self", *first.split()]
        if not method or [*inspect.signature(method).parameters][: len(expected)] != expected:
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


def put_beneath(trainer: Any, mirror: Location | None) -> None:
    if not isinstance(trainer, _Beneath):
        own = type(trainer)
        bases = (_Beneath,) if own is Trainer else (own, _Beneath)
        trainer.__class__ = type(own.__name__, bases, {"__module__": own.__module__})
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


class _Beneath(_Base):  # type: ignore[misc]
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
        ours = self._mmweights
        if any(stops := ours.stops()):
            self.control.should_evaluate &= self.control.should_save  # There is little time.
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        ours.warn_if_rewritten()
        if any(stops):
            if ours.saved_step != self.state.global_step:
                with suppress(MirrorError):  # That of an earlier upload.
                    self._save_checkpoint(model, trial)
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            ours.wait()
            ours.signals.exit(stops)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._mmweights.wait()  # It may delete all but the best.
        return super()._finalize_training(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        ours, state, run = self._mmweights, self.state, Path(self._get_output_dir(trial=trial))
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        best = run / f"{folders.PREFIX}-{state.best_global_step}"
        if state.best_global_step == state.global_step or best.exists():
            state.best_model_checkpoint = os.path.join(self._get_output_dir(trial=trial), best.name)
        with ours.staging(run, state.global_step) as staged:
            ours.without_weights = self._can_write_the_weights()
            args = self.args
            try:
                self.args = _without_tokens(args)  # The Trainer pickles them beside the model.
                self.save_model(str(staged), _internal_call=True)
            finally:
                self.args, ours.without_weights = args, False
            if not self.args.save_only_model:
                self._save_optimizer_and_scheduler(str(staged))
                self._save_scaler(str(staged))
                self._save_rng_state(str(staged))
            if self.is_world_process_zero():
                self._note_callbacks()
                state.save_to_json(str(staged / folders.STATE))
            theirs = not self._can_write_the_weights() or self._on_any_rank(detect.find(staged))
            folder = ours.save(self, run, staged, with_weights=theirs)
        if self.args.push_to_hub:
            ours.wait(for_mirror=False)
            self._push_from_checkpoint(str(folder))
        elif not self.is_in_train:
            ours.wait()

    def _on_any_rank(self, found: object) -> bool:
        channel = connect([], everyone())
        return channel.any_of([bool(found)])()[0] if channel else bool(found)

    def _can_write_the_weights(self) -> bool:
        """Adapters, quantized weights and gathered shards are left to their libraries."""
        model = Tree(self.model).root
        is_special = pretrained.is_adapted(model) or getattr(model, "hf_quantizer", None)
        return not (is_special or self.is_fsdp_enabled or shards.any_sharded([model]))

    def _note_callbacks(self) -> None:
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                saved, name = self.state.stateful_callbacks, type(callback).__name__
                if isinstance(saved.get(name), list):  # There are several of this class.
                    saved[name].append(callback.state())
                else:
                    saved[name] = callback.state()

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self._mmweights.without_weights or state_dict is not None:
            super()._save(output_dir, state_dict)
            return
        super()._save(output_dir, {})
        for empty in (
            Path(output_dir or "").glob("model.safetensors*") if self.args.should_save else ()
        ):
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
            self._mmweights.load(self, resume_from_checkpoint, whole=False)

    def _load_stock_weights(self, folder: str) -> bool:
        """The Trainer's own load does not undo the renaming of weights, and so loses experts."""
        if can := self._can_write_the_weights() and bool(detect.find(Path(folder))):
            load_flat(self.model, None, folder)
        return can

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and folders.is_ours(checkpoint):
            self._mmweights.load(self, checkpoint, whole=True)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not folders.is_ours(checkpoint):
            super()._load_rng_state(checkpoint)
        elif self._mmweights.restore_generators:
            self._mmweights.restore_generators()

    def _load_best_model(self) -> None:
        if folders.is_ours(best := self.state.best_model_checkpoint):
            self._mmweights.load(self, best, whole=False)
        elif not self._load_stock_weights(best):
            super()._load_best_model()
