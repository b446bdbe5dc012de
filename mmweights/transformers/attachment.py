"""The saves of one Trainer, and its stop on a signal. This uses only its public attributes."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from mmweights import arguments
from mmweights.errors import CheckpointError, DamageError, warn
from mmweights.format import validate
from mmweights.format.side_files import best_step
from mmweights.group import ALONE, Group
from mmweights.loop.signals import Signals, wait_before_exit
from mmweights.loop.votes import Votes
from mmweights.ranks.gloo import connect
from mmweights.ranks.job import world_group
from mmweights.run import Run, opening_step
from mmweights.saved import Saved
from mmweights.saving import add_to_run, take_snapshot
from mmweights.state import pretrained
from mmweights.state.live import Live
from mmweights.store.checkpoint import directory_name
from mmweights.store.request import SaveRequest
from mmweights.store.url import Location
from mmweights.tensors.writer import Timing, WriteOptions
from mmweights.transformers import folders, resuming

_STAGING = "_mmweights-staging"  # A push to the Hub skips names that begin with an underscore.


class _Written(NamedTuple):
    """A checkpoint, and the stamp of its files just after its save."""

    run: Run
    name: str
    stamp: object


def all_ranks() -> Group:
    return connect(world_group())


class Attachment:
    """What mmweights keeps for one Trainer."""

    def __init__(self, mirror: Location | None, resumes: bool) -> None:
        self.resumes = resumes  # Whether `train` resumes if it can, when it is not told what to do.
        self.last_seen_step: int | None = None
        self.without_weights = False  # The Trainer is writing only what goes beside them.
        self.is_staging = False
        self.restore_generators: Callable[[], None] | None = None
        self._mirror = mirror
        self._signals = Signals()
        self._votes = Votes.of(ALONE)
        self._stop: list[bool] = []  # The ranks' vote, once it is for a stop.
        self._replaces_later_steps = False
        self._start: int | None = None  # The step at which `train` began.
        self._saved_steps: set[int] = set()  # Since then.
        self._saved_progress: tuple[int, int] | None = None
        self._runs: dict[Path, Run] = {}  # A search for hyperparameters has one for each trial.
        self._saved: Saved | None = None
        self._written: _Written | None = None

    def _run_at(self, directory: Path) -> Run:
        directory = directory.absolute()
        return self._runs.setdefault(directory, Run(directory, self._mirror))

    @contextmanager
    def training(self) -> Iterator[None]:
        """Catch signals for the length of a `train` call."""
        self._votes = Votes.of(all_ranks())
        self._signals = Signals()
        self._stop = []
        self._saved_steps = set()
        self._saved_progress = None
        self.last_seen_step = None
        self.restore_generators = None
        self._signals.catch()
        try:
            yield
            signals = self.signals(now=True)
            if any(signals):
                self._signals.exit(signals)
        finally:
            self._start = None
            self._signals.pass_on()

    def signals(self, now: bool = False) -> list[bool]:
        """Return, for each signal that ends a job, whether any rank has had it."""
        if not any(self._stop):
            self._stop = self._votes.cast(self._signals.flags(), now)
        return self._stop

    def has_saved(self, state: Any) -> bool:
        """Return whether the last save has this step, and all that has been logged for it."""
        return self._saved_progress == _progress(state)

    def is_of_this_run(self, step: int) -> bool:
        """Return False for a step whose folder, if there is one, an earlier run has left."""
        return self._start is None or step <= self._start or step in self._saved_steps

    def exit(self, signals: list[bool]) -> NoReturn:
        """Wait until the last save is safe, and pass the signals on."""
        for run in self._runs.values():
            is_here = self._saved and self._saved.path.parent == run.directory
            wait_before_exit(run, self._saved if is_here else None)
        self.wait()
        self._signals.exit(signals)

    def raise_failure(self) -> None:
        """Raise a failure in the background that nobody has heard of."""
        for run in self._runs.values():
            run.failures.report_oldest()

    def wait(self, for_mirror: bool = True) -> None:
        for run in self._runs.values():
            run.wait(mirror=for_mirror)
            run.give_back_spare()  # Or a push to the Hub would take it along.

    def resume_from(self, given: str | bool | None, args: Any) -> str | None:
        """Return the folder for `resume_from_checkpoint`, on this rank's disk and checked."""
        output_dir = Path(args.output_dir)
        run = Run(output_dir, self._mirror)
        group = all_ranks()
        with opening_step(group, "begin training"):
            run.wait_before_reading()
        if given is None and self.resumes:
            given = group.broadcast("look for a checkpoint", partial(resuming.has_checkpoints, run))
        self._replaces_later_steps = not isinstance(given, bool | None)
        if not given:
            self._begin_new_run(run, output_dir)
            return None
        if given is True:
            folder = resuming.newest_folder(run, group)
        else:
            folder = Path(given)
            group.broadcast("check a folder", partial(resuming.check_named_folder, run, folder))
        with group.step("prepare a folder"):
            self._start = resuming.prepare(folder, args.train_batch_size)
        if given is True:
            self._run_at(output_dir).catch_up(folder, group)
        return str(folder)

    def _begin_new_run(self, run: Run, output_dir: Path) -> None:
        if mirrored := run.newest_in_mirror():
            raise CheckpointError(
                f"{self._mirror} already holds step {mirrored[0].step}. Pass "
                "resume_from_checkpoint=True, or give a new run another mirror."
            )
        if earlier := folders.steps_on_disk(output_dir):
            self._replaces_later_steps = True
            warn(
                f"{output_dir} holds checkpoints up to step {max(earlier)}, which this run will "
                "replace."
            )
        self._start = 0

    @contextmanager
    def staging(self, output_dir: Path, step: int) -> Iterator[Path]:
        """Yield an empty folder for the files that the Trainer writes itself."""
        group = all_ranks()
        outer = output_dir / _STAGING
        with opening_step(group, "begin staging"):
            self._run_at(output_dir).join()
            if group.rank == 0:
                shutil.rmtree(outer, ignore_errors=True)
        folder = outer / directory_name(step, folders.PREFIX)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self.is_staging = True
            yield folder
        except BaseException:
            shutil.rmtree(outer, ignore_errors=True)
            raise
        finally:
            self.is_staging = False

    def save(self, trainer: Any, output_dir: Path, staged: Path, weights_are_staged: bool) -> Path:
        """Save the Trainer's state with the staged files, and return the checkpoint's folder.

        The folder is there on return, as callbacks expect. Its syncs go on in the background.
        """
        run = self._run_at(output_dir)
        group = all_ranks()
        with group.step("end staging"):  # Every rank has written what it is going to.
            request = self._request(trainer, output_dir)
            has_saved_while_training = self._start is not None and self._saved_steps
            if group.rank == 0 and not has_saved_while_training:
                folders.set_aside_stock_folders(output_dir, self._first_new_step(trainer.state))
        listed, unlisted = _staged_files(staged) if group.rank == 0 else ({}, {})
        options = WriteOptions(
            timing=Timing.VISIBLE_FIRST, safetensors=not weights_are_staged, added=listed
        )
        with arguments.collector_paused(), run.failures.reserved():
            with group.step("capture"):
                snapshot = take_snapshot(run, _live_state(trainer), options, group)
            self._saved = add_to_run(run, snapshot, request, options, group)
        folder = self._saved.path
        for name, data in unlisted.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        run.submit(_STAGING, partial(shutil.rmtree, staged.parent.absolute(), ignore_errors=True))
        self._saved_steps.add(self._saved.step)
        self._saved_progress = _progress(trainer.state)
        if group.rank == 0:
            self._written = _Written(run, folder.name, run.stamp(folder.name))
        return folder

    def _first_new_step(self, state: Any) -> int:
        step: int = state.global_step
        return step if self._start is None else min(self._start + 1, step)

    def _request(self, trainer: Any, output_dir: Path) -> SaveRequest:
        state = trainer.state
        best = best_step(vars(state))
        is_first_save = not self._saved_steps
        return SaveRequest(
            step=state.global_step,
            metric=_metric(trainer.args.metric_for_best_model, state),
            mode="max" if trainer.args.greater_is_better else "min",
            overwrite=self._replaces_later_steps or not self._mirror,  # As the Trainer does.
            goes_on_from=self._start if is_first_save else None,
            policy=folders.policy(
                output_dir, state.global_step, trainer.args.save_total_limit, best
            ),
            style=folders.STYLE,
        )

    def warn_if_rewritten(self) -> None:
        """Warn now if a callback has spoilt the last checkpoint, and not only at a resume."""
        written = self._written
        self._written = None
        if not written:
            return
        folder = written.run.directory / written.name
        if folders.is_ours(folder) and written.run.stamp(written.name) != written.stamp:
            try:
                folders.require_intact(folder)
            except DamageError as error:
                warn(
                    f"Something wrote over the files of {folder}, so a resume will pass it "
                    f"over. Have callbacks save into a folder within it: {error}"
                )


def _progress(state: Any) -> tuple[int, int]:
    return state.global_step, len(state.log_history)


def _metric(name: str | None, state: Any) -> float | None:
    """Return the value of `metric_for_best_model`, if the Trainer has evaluated this step."""
    if name is None:
        return None
    if state.best_global_step == state.global_step:
        return float(state.best_metric)
    key = name if name.startswith("eval_") else f"eval_{name}"
    for row in reversed(state.log_history):
        if row.get("step") != state.global_step:
            break
        if key in row:
            return float(row[key])
    return None


def _live_state(trainer: Any) -> Live:
    if trainer.args.save_only_model:
        live = Live.gather(trainer.model, None, None)
    else:
        live = Live.gather(trainer.model, trainer.optimizer, resuming.objects_of(trainer))
    live.without_base = pretrained.is_adapted(live.models[""].root)
    return live


def _staged_files(staged: Path) -> tuple[dict[str, Path], dict[str, bytes]]:
    """Return the files that a manifest can list, and the bytes of the empty or hidden ones."""
    listed = {}
    unlisted = {}
    for path in sorted(staged.rglob("*")):
        if path.is_file():
            name = path.relative_to(staged).as_posix()
            if path.stat().st_size and validate.is_alias(name):
                listed[name] = path
            else:
                unlisted[name] = path.read_bytes()
    return listed, unlisted
