"""Checkpointer: load_flat on entering, and save_flat when due or when the job is told to stop."""

import inspect
import time
from collections.abc import Mapping, MutableMapping
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, SupportsFloat

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.errors import ChangedError, UnreadableError, join_first_few, warn
from mmweights.format import contents
from mmweights.format.records import MANIFEST
from mmweights.group import Group
from mmweights.loading import Loaded, load_flat, load_start
from mmweights.loop.changes import Changes
from mmweights.loop.extra import PlainValues
from mmweights.loop.ranking import Ranking
from mmweights.loop.schedule import Schedule
from mmweights.loop.signals import Signals, wait_before_exit
from mmweights.loop.start import Start
from mmweights.loop.votes import Votes
from mmweights.ranks.gloo import connect
from mmweights.ranks.job import rank_and_world_size, world_group
from mmweights.run import Run, opening_step
from mmweights.saved import Saved
from mmweights.saving import save_flat, to_metric
from mmweights.state import capture
from mmweights.state.extra.refill import Refilled
from mmweights.state.live import Live, Models
from mmweights.state.names import Rename
from mmweights.store.reader import Reader
from mmweights.store.request import Rolling
from mmweights.tensors import folder


class _Due(NamedTuple):
    """What any rank has noticed after a step."""

    was_dropped: bool  # Weights changed under the last save.
    is_time_up: bool
    has_failure: bool  # Of a save or an upload in the background.
    is_better: bool  # The metric would be among the best.
    signals: list[bool]


class Checkpointer:
    """Resumes a run, saves it as it goes, and saves and exits on a signal.

    Args:
        model, opt, path, extra, mirror: As for save_flat and load_flat.
        every: Steps, a time, or "auto": as often as 1% of training time pays for, and at most once
            a minute.
        start_from: Anything that load_flat takes. It is loaded while the run is empty, and never
            written to. With optimizer state the run goes on from its step, and otherwise from 0.
        strict, rename: As for load_flat. `rename` applies to `start_from` alone.
        options: Other keywords of save_flat. `group` is all ranks by default. Without `keep`, the
            steps that the caller chose all stay. Of the saves that are made by the clock, on a
            signal or for a better metric, the newest three and the best stay.

    Attributes:
        step: Steps completed.
        extra: The plain values of `extra`, as they were saved. Changes to them are saved too.
    """

    def __init__(
        self,
        model: Models,
        opt: Any = None,
        path: StrPath = "checkpoints",
        *,
        extra: Mapping[str, Any] | None = None,
        every: int | timedelta | Literal["auto"] = "auto",
        mirror: StrPath | None = None,
        start_from: StrPath | None = None,
        strict: bool = True,
        rename: Mapping[str, str | None] | Rename | None = None,
        **options: Any,
    ) -> None:
        self._schedule = Schedule.of(every)
        self._settings = _with_defaults(options)
        self._strict = arguments.flag(strict, "strict")
        directory = arguments.to_path(path).absolute()  # In case of a chdir.
        self._run = Run(directory, arguments.to_mirror(mirror, directory))
        self._start = Start.of(start_from, rename, self._run, self._settings["io"])
        self._model = model
        self._opt = opt
        self._extra = extra if isinstance(extra, MutableMapping) else dict(extra or {})
        self._overlaps = options.pop("overlap", options.get("blocking") is not True)
        self._blocks = options.pop("blocking", False)
        self._options = options
        self.step = 0
        self.extra = PlainValues(self._extra)
        self._metric: float | None = None  # Of the present step.
        self._is_unsaved = False  # Whether no save of the present step has been begun.
        self._saved: Saved | None = None  # The last save.
        self._was_chosen = True  # Whether that was of a step that the caller chose.
        self._has_overlapped = False
        self._awaits_first_overlap = False
        self._ranking: Ranking | None = None
        self._block: ExitStack | None = None  # Undoes what entering did.

    def __enter__(self) -> "Checkpointer":
        group = connect(self._options.setdefault("group", world_group()))
        self._check_that_it_can_save(group)
        self._votes = Votes.of(group)
        self._resume(group)
        self._changes = Changes.of(self._live())
        self._schedule.start()
        self._signals = Signals()
        self._signals.catch()
        self._block = ExitStack()
        self._block.callback(self._signals.pass_on)  # Also after an error: it may requeue the job.
        self._block.enter_context(self._run.failures.reserved())
        return self

    def after_step(self, step: int, metric: SupportsFloat | None = None) -> Saved | None:
        """Call this on every rank when a step is complete. It may save, and it may exit.

        Return the save that it made, if any.
        If a save has failed in the background, this raises its error, once. The loop may go on.
        """
        self._require_open()
        before = self.step
        self._note_step(step, metric)
        self._schedule.note_step()
        keep_every = self._settings["keep_every"]
        is_milestone = bool(keep_every) and self.step % keep_every == 0 and self.step != before
        is_chosen = is_milestone or self._schedule.passed_a_multiple(before, self.step)
        due = self._agree_on_what_is_due(is_chosen)
        if due.has_failure:
            self._run.join()  # So that every rank has it, and raises it at this step.
        if any(due.signals):
            self._save_for_good(is_chosen)
            self._exit(due.signals, self._saved)
        saved = None
        if is_chosen or due.is_time_up or due.was_dropped or due.is_better:
            # An overlapped save may be dropped, and no later step could stand in for these.
            overlap = self._overlaps and not (is_milestone or due.is_better)
            saved = self._save(self._blocks, overlap, is_chosen)
        if due.has_failure:
            self._raise_failure()
        return saved

    def save(self, step: int | None = None, metric: SupportsFloat | None = None) -> Saved:
        """Save now. When this returns, the checkpoint is durable on the local disk."""
        self._require_open()
        self._note_step(self.step if step is None else step, metric)
        saved = self._save(blocking=True, overlap=False, is_chosen=True)
        self._raise_failure()
        return saved

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._block
        try:
            with self._block:
                if kind is None:
                    self._leave()
        finally:
            self._block = None

    def _live(self) -> Live:
        live = Live.gather(self._model, self._opt, self._extra)
        live.info = arguments.info(self._settings["info"])
        return live

    def _require_open(self) -> None:
        if not self._block:
            raise RuntimeError("use it in a with block: with Checkpointer(...) as run:")

    def _check_that_it_can_save(self, group: Group) -> None:
        """Raise now what the first save would raise only after a thousand steps."""
        settings = self._settings
        with opening_step(group, "try a save"):
            self._run.wait_before_reading()
            self._run.require_directory()
            snapshot = capture.try_out(self._live())
            if settings["safetensors"]:
                folder.plan(snapshot.contents, snapshot.table)
            if group.rank == 0:
                self._run.require_writable()
                if "mode" in self._options and not settings["overwrite"]:
                    self._run.require_mode(settings["mode"])

    def _resume(self, group: Group) -> None:
        self._metric = None
        self._is_unsaved = False
        if self._start and self._start.is_due(self._run, group):
            loaded = self._load_start(self._start)
        else:
            loaded = self._load_own_run(group)
        self.step = loaded.step
        if loaded.missing and not self._strict:  # The caller has no result to look this up in.
            warn(
                f"{loaded.path} has nothing that fits {join_first_few(loaded.missing)}. With "
                "strict=False, these start afresh."
            )

    def _load_start(self, start: Start) -> Loaded:
        return load_start(
            self._model,
            self._opt,
            start.source,
            Refilled(self._extra),
            strict=self._strict,
            rename=start.rename,
            group=self._options["group"],
            progress=self._settings["progress"],
        )

    def _load_own_run(self, group: Group) -> Loaded:
        shared = {k: self._options[k] for k in ("group", "io", "progress") if k in self._options}
        loaded = load_flat(
            self._model,
            self._opt,
            self._run.path,
            extra=Refilled(self._extra),
            strict=self._strict,
            missing_ok=True,
            mirror=self._run.mirror,
            **shared,
        )
        rank, _ = rank_and_world_size()
        if loaded.path and (group.size > 1 or rank == 0):
            self._run.catch_up(Path(loaded.path), group)
        return loaded

    def _note_step(self, step: int, metric: SupportsFloat | None) -> None:
        """Note that the present weights are those of this step."""
        step = arguments.whole_number(step, "step", 0)
        metric = to_metric(metric)
        self.step = step
        self._metric = None if metric is None else float(metric)
        self._is_unsaved = True
        self._changes.mark()

    def _agree_on_what_is_due(self, is_saving: bool) -> _Due:
        """Take a vote. It is read at once if the ranks are about to meet for a save anyway."""
        # The first overlapped save shows whether this loop allows them, so the next step awaits it.
        must_wait = self._awaits_first_overlap
        self._awaits_first_overlap = False
        own_flags = [
            self._was_dropped(must_wait),
            self._schedule.is_time_up(),
            bool(self._failures()),
            *self._signals.flags(),
        ]
        is_prompt = must_wait or is_saving
        flags, is_better = self._votes.cast_with_metric(own_flags, is_prompt, self._is_better())
        was_dropped, is_time_up, has_failure, *signals = flags
        return _Due(was_dropped, is_time_up, has_failure, is_better, signals)

    def _is_better(self) -> bool | None:
        """Return whether the metric would be among the best, or None if this step has none."""
        if self._metric is None:
            return None
        if not self._votes.is_first_rank:  # Only the first rank's metric is saved.
            return False
        if not self._ranking:  # Made only now, as it takes the headers of the whole run.
            mode = self._settings["mode"]
            count = self._settings["keep_best"]
            self._ranking = Ranking.of(self._run.known_checkpoints(), mode, count)
        return self._ranking.would_take(self._metric)

    def _save(self, blocking: bool, overlap: bool, is_chosen: bool) -> Saved:
        began = time.perf_counter()
        self._schedule.note_start_of_save()
        if self._was_dropped(wait=True):  # This one takes its place, and so its mark.
            is_chosen = is_chosen or self._was_chosen
            overlap = False
        self._votes.forget()
        options: dict[str, Any] = {"keep": Rolling(not is_chosen), **self._options}
        self._saved = save_flat(
            self._model,
            self._opt,
            self._run.path,
            step=self.step,
            metric=self._metric,
            extra=self._extra,
            mirror=self._run.mirror,
            blocking=blocking,
            overlap=overlap,
            **options,
        )
        self._saved._costs.began = began  # The wait for the last save has held the loop too.
        if self._ranking:
            self._ranking.add(self.step, self._metric)
        self._awaits_first_overlap = overlap and not self._has_overlapped
        self._has_overlapped |= overlap
        self._is_unsaved = False
        self._was_chosen = is_chosen or "keep" in self._options
        self._schedule.note_end_of_save()
        return self._saved

    def _error_of_last_save(self, wait: bool) -> BaseException | None:
        job = self._saved._job if self._saved else None
        if job and wait:
            job.join()
        return job.error if job else None

    def _was_dropped(self, wait: bool) -> bool:
        """Return whether weights changed under the last save. If so, later ones do not overlap."""
        error = self._error_of_last_save(wait)
        if not isinstance(error, ChangedError):
            return False
        self._error_of_last_save(wait=True)  # So that the run has noted the failure by now.
        self._run.failures.forget(error)
        if self._overlaps:
            self._overlaps = False
            warn(f"Saving again, and from now on without overlap: {error}")
        return True

    def _failures(self) -> list[BaseException]:
        """Return the failures in the background, but for a dropped save that will be repeated."""
        errors = self._run.failures.unreported()
        last_error = self._error_of_last_save(wait=False)
        if isinstance(last_error, ChangedError):
            return [error for error in errors if error is not last_error]
        return errors

    def _raise_failure(self) -> None:
        if errors := self._failures():
            self._ranking = None  # It may count the metric of a checkpoint that is not there.
            self._run.failures.report(errors[0])

    def _save_for_good(self, is_chosen: bool) -> None:
        """Put the present step on the disk, unless it is there."""
        is_lost = self._error_of_last_save(wait=True) is not None
        lacks_its_mark = is_chosen and not self._was_chosen
        if is_lost or self._is_unsaved or lacks_its_mark:
            self._save(blocking=True, overlap=False, is_chosen=is_chosen)

    def _exit(self, signals: list[bool], last_save: Saved | None) -> NoReturn:
        wait_before_exit(self._run, last_save)
        self._signals.exit(signals)

    def _leave(self) -> None:
        """Save the last step if the weights are still its own, and pass on any signal."""
        was_dropped = self._was_dropped(wait=True)
        own_flags = [self._changes.have_weights_changed(), self._has_extra_changed()]
        self._votes.forget()
        have_weights_changed, has_extra_changed = self._votes.cast(own_flags, now=True)
        if have_weights_changed:
            if was_dropped or self._is_unsaved:
                warn(
                    f"Step {self.step} was not saved on leaving, as the weights have changed since "
                    "it was reported. Call after_step or save before you break or change them."
                )
        else:
            self._is_unsaved |= has_extra_changed
            self._changes.leave_out_later_gradients()
            self._save_for_good(is_chosen=True)
        last_save = None if have_weights_changed else self._saved
        self._run.join_uploads()
        signals = self._votes.cast(self._signals.flags(), now=True)
        if any(signals):
            self._exit(signals, last_save)
        if last_save:
            last_save.wait()
        self._run.wait()

    def _has_extra_changed(self) -> bool:
        """Return whether `extra` has changed since this step was saved, as at an epoch's end."""
        if self._is_unsaved or not self._saved or not self._extra:
            return False
        try:
            with Reader.on_disk(self._saved.path / MANIFEST) as reader:
                saved = reader.manifest.contents
        except UnreadableError:
            return True
        own, _ = contents.for_rank(saved, *rank_and_world_size())
        return capture.has_moved_on(self._live(), own)


def _with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Check save_flat's keywords now, and not at the first save. Return all of them."""
    if given := options.keys() & {"step", "metric"}:
        raise TypeError(f"pass {given.pop()} to after_step")
    call = inspect.signature(save_flat).bind(None, **options)
    call.apply_defaults()
    settings = dict(call.arguments)
    rules = ("keep", "keep_best", "keep_every", "keep_optimizer")
    arguments.policy(*(settings[name] for name in rules))
    arguments.info(settings["info"])
    arguments.reporter(settings["progress"])
    for name in ("overwrite", "share", "safetensors"):
        arguments.flag(settings[name], name)
    arguments.require_background(options.get("overlap"), options.get("blocking"))
    arguments.one_of(settings["mode"], "mode", "min", "max")
    arguments.io_mode(settings["io"])
    return settings
