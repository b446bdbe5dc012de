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
from mmweights.group import ALONE, Group
from mmweights.loop.signals import Signals, wait_before_exit
from mmweights.loop.votes import Votes
from mmweights.ranks.gloo import connect
from mmweights.ranks.job import world_group
from mmweights.run import Run, opening_step
from mmweights.saving import Saved, add_to_run, take_snapshot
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

    def __init__(self, mirror: Location | None) -> None:
        self.saved_step: int | None = None
        self.without_weights = False  # The Trainer is writing only what goes beside them.
        self.is_staging = False
        self.restore_generators: Callable[[], None] | None = None
        self._mirror = mirror
        self._signals = Signals()
        self._votes = Votes.of(ALONE)
        self._replaces_later_steps = False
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
        self.saved_step = None
        self.restore_generators = None
        self._signals.catch()
        try:
            yield
            signals = self.signals(now=True)
            if any(signals):
                self._signals.exit(signals)
        finally:
            self._signals.pass_on()

    def signals(self, now: bool = False) -> list[bool]:
        """Return, for each signal that ends a job, whether any rank has had it."""
        return self._votes.cast(self._signals.flags(), now)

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

    def resume_from(self, given: str | bool | None, output_dir: Path) -> str | None:
        """Return the folder for `resume_from_checkpoint`, on this rank's disk and checked."""
        run = Run(output_dir, self._mirror)
        group = all_ranks()
        with opening_step(group, "begin training"):
            run.wait_before_reading()
        self._replaces_later_steps = not isinstance(given, bool | None)
        if given is True:
            folder = resuming.newest_folder(run, group)
            self._run_at(output_dir).catch_up(folder, group)
            return str(folder)
        if given:
            group.broadcast(
                "check a folder", partial(resuming.check_named_folder, run, Path(given))
            )
            return given
        if mirrored := run.newest_in_mirror():
            raise CheckpointError(
                f"{self._mirror} already holds step {mirrored[0].step}. Pass "
                "resume_from_checkpoint=True, or give a new run another mirror."
            )
        if earlier := folders.by_step(output_dir):
            self._replaces_later_steps = True
            warn(
                f"{output_dir} holds checkpoints up to step {max(earlier)}, which this run will "
                "replace."
            )
        return None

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
        self.saved_step = request.step
        if group.rank == 0:
            self._written = _Written(run, folder.name, run.stamp(folder.name))
        return folder

    def _request(self, trainer: Any, output_dir: Path) -> SaveRequest:
        step = trainer.state.global_step
        limit = trainer.args.save_total_limit
        return SaveRequest(
            step=step,
            overwrite=self._replaces_later_steps or not self._mirror,  # As the Trainer does.
            policy=folders.policy(output_dir, step, limit, trainer.state.best_global_step),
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
