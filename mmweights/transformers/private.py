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
from transformers.trainer_utils import HubStrategy

from mmweights.errors import CheckpointError
from mmweights.format.side_files import TRAINER_STATE, best_step
from mmweights.loading import load_flat
from mmweights.ranks import shards
from mmweights.sources import model_folder
from mmweights.state import pretrained
from mmweights.state.names import Tree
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
    "_run_epoch": "model",
    "_finalize_training": "trial",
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


def install_overrides(trainer: Any, attachment: Attachment) -> None:
    """Give a Trainer a class that has the overrides between its own class and `Trainer`."""
    if not isinstance(trainer, _TrainerOverrides):
        old = type(trainer)
        bases = (_TrainerOverrides,) if old is Trainer else (old, _TrainerOverrides)
        trainer.__class__ = type(old.__name__, bases, {"__module__": old.__module__})
    trainer._mmweights = attachment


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

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if trial is not None:  # Each trial of a search begins afresh, in a folder of its own.
            resume_from_checkpoint = resume_from_checkpoint or False
        folder = self._mmweights.resume_from(resume_from_checkpoint, self.args)
        with self._mmweights.training():
            return super().train(folder, trial, *args, **kwargs)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """Train for an epoch, unless a run that had ended was resumed. The Trainer would go on."""
        has_stopped = self._mmweights.resumes and resuming.has_stopped_early(self)
        if has_stopped or self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Do what is due after a step or an epoch. After a signal, also save and exit."""
        attachment = self._mmweights
        signals = attachment.signals()
        is_called_again = self._epoch_is_ending()
        attachment.last_seen_step = self.state.global_step
        if any(signals) and self.control.should_evaluate and not attachment.has_saved(self.state):
            self._save_checkpoint(model, trial)  # The job may not outlast the evaluation.
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        attachment.warn_if_rewritten()
        if any(signals) and not is_called_again:
            if not attachment.has_saved(self.state):
                self._save_checkpoint(model, trial)
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            attachment.exit(signals)
        attachment.raise_failure()

    def _epoch_is_ending(self) -> bool:
        """Return whether an epoch's last step has just ended. Its evaluation is yet to come."""
        if self._mmweights.last_seen_step == self.state.global_step:
            return False
        is_cut_short = self.control.should_epoch_stop or self.control.should_training_stop
        return bool(is_cut_short or float(self.state.epoch).is_integer())

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        """End as the Trainer does. Under a limit of one, it would delete every other folder."""
        self._mmweights.wait()
        if self.args.save_total_limit != 1 or not self.state.best_model_checkpoint:
            return super()._finalize_training(trial, *args, **kwargs)
        try:
            self.args.save_total_limit = None
            result = super()._finalize_training(trial, *args, **kwargs)
        finally:
            self.args.save_total_limit = 1
        # With `resumes`, the last checkpoint is what tells the next start that the run has ended.
        if self.args.should_save and not self._mmweights.resumes:
            best = best_step(vars(self.state))
            folders.keep_only_the_best(Path(self._get_output_dir(trial)), best)
        return result

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        attachment = self._mmweights
        output_dir = self._get_output_dir(trial=trial)
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        self._note_best_folder(output_dir)
        with attachment.staging(Path(output_dir), self.state.global_step) as staged:
            self._write_side_files(staged)
            folder = attachment.save(self, Path(output_dir), staged, self._has_weights(staged))
        if self.args.push_to_hub:
            attachment.wait(for_mirror=False)
            self._push_from_checkpoint(str(folder))
        elif not self.is_in_train:
            attachment.wait()

    def _note_best_folder(self, output_dir: str) -> None:
        """Point the Trainer's state at the best step's folder, if that step is or was saved."""
        step = self.state.best_global_step
        folder = os.path.join(output_dir, f"{folders.PREFIX}-{step}")
        was_saved = os.path.exists(folder) and self._mmweights.is_of_this_run(step)
        if was_saved or step == self.state.global_step:
            self.state.best_model_checkpoint = folder

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Push as the Trainer does, but have a checkpoint replace the one at its place on the Hub.

        Data files have their checkpoint's id in their names, so they would pile up there.
        """
        strategy = self.args.hub_strategy
        places = {"checkpoint": "last-checkpoint", "all_checkpoints": Path(checkpoint_folder).name}
        if strategy not in places:
            super()._push_from_checkpoint(checkpoint_folder)
            return
        earlier_jobs = self._push_jobs()
        try:
            self.args.hub_strategy = HubStrategy.EVERY_SAVE
            super()._push_from_checkpoint(checkpoint_folder)
        finally:
            self.args.hub_strategy = strategy
        if self._push_jobs() == earlier_jobs:
            return  # This is another rank, or the last push is still going on.
        job = transformers.trainer.hf_api().upload_folder(
            repo_id=self.hub_model_id,
            folder_path=checkpoint_folder,
            path_in_repo=places[strategy],
            delete_patterns="*",
            commit_message=f"Training in progress, step {self.state.global_step}, checkpoint",
            token=self.args.hub_token,
            revision=self.args.hub_revision,
            run_as_future=True,
        )
        self.push_in_progress.jobs.append(job)

    def _push_jobs(self) -> list[Any]:
        pushes = getattr(self, "push_in_progress", None)
        return list(pushes.jobs) if pushes else []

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
            self.state.save_to_json(str(staged / TRAINER_STATE))

    def _has_weights(self, staged: Path) -> bool:
        """Return whether another library or a subclass has written the weights on any rank."""
        if not self._can_write_the_weights():
            return True
        (on_any_rank,) = all_ranks().any([model_folder.weights_in(staged) is not None])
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
        weights = model_folder.weights_in(Path(folder))
        if not (weights and self._can_write_the_weights()):
            return False
        load_flat(self.model, None, weights)
        return True

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self.state.save_steps is None:  # The state is one that `state_file.py` has made up.
            self.state.compute_steps(self.args, self.state.max_steps)
        if checkpoint and not self.state.best_model_checkpoint:  # The run may have been moved.
            best = Path(checkpoint).with_name(f"{folders.PREFIX}-{self.state.best_global_step}")
            self.state.best_model_checkpoint = str(best) if best.is_dir() else None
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
